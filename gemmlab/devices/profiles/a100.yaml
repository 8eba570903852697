format_version: 1
name: a100
title: NVIDIA A100
architecture: Ampere
aliases: [Ampere, A2, A10, A30, A40, A800, RTX 3090, RTX A6000, A10G, A16, RTX 2050,
          RTX 3050, RTX 3060,
          RTX 3070, RTX 3080, RTX A2000, RTX A4000, RTX A4500, RTX A5000, RTX A5500, sm_80, sm_86]

units:
  - formats: [float16, bfloat16]
    instructions: [mma.sync]
    rule: align_chop
    block: 8
    alignment_bits: 24
    floor_exponent: -132
    evidence: matches hardware
    source: recorded on A100 by Khattak and Mikaitis, arXiv:2512.07004
  - formats: [float16]
    accumulator: float16
    instructions: [mma.sync]
    rule: align_chop
    block: 8
    alignment_bits: 24
    floor_exponent: -20
    evidence: matches hardware
    source: recorded on A100 by Khattak and Mikaitis, arXiv:2512.07004
  - formats: [tf32]
    instructions: [mma.sync]
    rule: align_chop
    block: 4
    alignment_bits: 24
    floor_exponent: -132
    evidence: matches hardware
    source: recorded on A100 by Khattak and Mikaitis, arXiv:2512.07004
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
  dequant_kernel: PyTorch's _mixed_dtypes_linear, for symmetric weights with one scale a channel
  tf32_conversion: nearest_even
  tf32_evidence: published model
  tf32_source: the cuBLAS manual
  modes:
    - name: tf32_toward_zero
      formats: [float32, tf32]
      to: tf32
      rounding: toward_zero
      evidence: published model
      source: Triton's kernels, which pass float32 words to the unit
    - name: tf32_ties_away
      formats: [float32, tf32]
      to: tf32
      rounding: nearest_away
      evidence: published model
      source: cuBLAS on an RTX 3080 and 3090 with torch 1.8 and 1.10, in PyTorch issue 53635
