format_version: 1
name: t4
title: NVIDIA T4
architecture: Turing
aliases: [Turing, RTX 2080, RTX 2080 Ti, T4G, RTX 2060, RTX 2070, TITAN RTX, Quadro RTX 4000,
          Quadro RTX 5000, Quadro RTX 6000, Quadro RTX 8000, sm_75]

units:
  - formats: [float16]
    instructions: [mma.sync]
    rule: align_chop
    block: 8
    alignment_bits: 24
    floor_exponent: -132
    evidence: published model
    source: Xie et al., arXiv:2511.10909
  - formats: [float16]
    accumulator: float16
    instructions: [mma.sync]
    rule: align_chop
    block: 8
    alignment_bits: 24
    floor_exponent: -20
    evidence: published model
    source: Xie et al., arXiv:2511.10909
  - formats: [float32]
    instructions: [fma]
    rule: fma
    evidence: published model
    source: IEEE 754 fused multiply-add
  - formats: [float64]
    accumulator: float64
    instructions: [fma]
    rule: fma
    evidence: published model
    source: IEEE 754 fused multiply-add
int8_instruction: mma.sync

library:
  name: cuBLAS
  order_sets: [cutlass]
  float16_accumulation: true
