format_version: 1
name: v100
title: NVIDIA V100
architecture: Volta
aliases: [Volta, V100S, TITAN V, Quadro GV100, sm_70]

units:
  - formats: [float16]
    instructions: [mma.sync]
    rule: align_chop
    block: 4
    alignment_bits: 23
    floor_exponent: -131
    evidence: matches hardware
    source: recorded on V100 by Khattak and Mikaitis, arXiv:2512.07004
  - formats: [float16]
    accumulator: float16
    instructions: [mma.sync]
    rule: align_chop
    block: 4
    alignment_bits: 23
    floor_exponent: -19
    evidence: matches hardware
    source: recorded on V100 by Khattak and Mikaitis, arXiv:2512.07004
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
int8_instruction: dp4a

library:
  name: cuBLAS
  order_sets: [cutlass]
  float16_accumulation: true
