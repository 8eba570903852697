format_version: 1
name: mi100
title: AMD Instinct MI100
architecture: CDNA1
aliases: [CDNA1, gfx908]

units:
  - formats: [float16]
    instructions: [mfma]
    rule: exact_sum
    block: 4
    evidence: published model
    source: Xie et al., arXiv:2511.10909
  - formats: [bfloat16]
    instructions: [mfma]
    rule: exact_sum
    block: 2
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
int8_instruction: mfma

library:
  name: rocBLAS
  order_sets: [tensile]
