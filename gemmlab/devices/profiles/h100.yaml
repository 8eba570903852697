format_version: 1
name: h100
title: NVIDIA H100
architecture: Hopper
aliases: [Hopper, H200, H800, GH200, H100 PCIe, H100 SXM, H20, H100 NVL, sm_90]

units:
  - formats: [float16, bfloat16]
    instructions: [wgmma, mma.sync]
    rule: align_chop
    block: 16
    alignment_bits: 25
    floor_exponent: -133
    evidence: matches hardware
    source: recorded on H100 by Khattak and Mikaitis, arXiv:2512.07004
  - formats: [float16]
    accumulator: float16
    instructions: [wgmma, mma.sync]
    rule: align_chop
    block: 16
    alignment_bits: 25
    floor_exponent: -21
    evidence: matches hardware
    source: recorded on H100 by Khattak and Mikaitis, arXiv:2512.07004
  - formats: [tf32]
    instructions: [wgmma, mma.sync]
    rule: align_chop
    block: 8
    alignment_bits: 25
    floor_exponent: -133
    evidence: matches hardware
    source: recorded on H100 by Khattak and Mikaitis, arXiv:2512.07004
  - formats: [float8_e4m3fn, float8_e5m2]
    instructions: [wgmma]
    rule: align_chop
    block: 32
    alignment_bits: 13
    result_bits: 13
    floor_exponent: -133
    evidence: matches hardware
    source: recorded on H100 by Khattak and Mikaitis, arXiv:2512.07004
  - formats: [float8_e4m3fn, float8_e5m2]
    accumulator: float16
    instructions: [wgmma]
    rule: align_chop
    block: 32
    alignment_bits: 13
    floor_exponent: -21
    evidence: published model
    source: Xie et al., arXiv:2511.10909
  - formats: [float8_e4m3fn, float8_e5m2]
    instructions: [mma.sync]
    rule: align_chop_then_add
    block: 32
    alignment_bits: 25
    floor_exponent: -133
    evidence: published model
    source: Khattak and Mikaitis, arXiv:2512.07004
  - formats: [float8_e4m3fn, float8_e5m2]
    accumulator: float16
    instructions: [mma.sync]
    rule: align_chop_then_add
    block: 32
    alignment_bits: 25
    floor_exponent: -21
    evidence: matches hardware
    source: recorded on H100 by Khattak and Mikaitis, arXiv:2512.07004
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
int8_instruction: wgmma

library:
  name: cuBLAS
  order_sets: [nvjet, cutlass]
  float16_accumulation: true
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
  scaled_mm:
    promote_every: 128
    epilogue_evidence: published model
    epilogue_source: mmaemu 0.1.0, from its recordings on an H100 PCIe
    biases:
      bfloat16: [bfloat16]
      float16: [float16]
      float8_e4m3fn: [bfloat16, float16]
      float8_e5m2: [bfloat16, float16]
    calls:
      - recipes: [tensor]
        a: [float8_e4m3fn]
        b: [float8_e4m3fn]
        outputs: [float32, bfloat16, float16, float8_e4m3fn]
      - recipes: [tensor]
        a: [float8_e4m3fn]
        b: [float8_e5m2]
        outputs: [float32, bfloat16, float16, float8_e4m3fn, float8_e5m2]
      - recipes: [tensor]
        a: [float8_e5m2]
        b: [float8_e4m3fn]
        outputs: [float32, bfloat16, float16, float8_e4m3fn, float8_e5m2]
      - recipes: [row, 1x128, 128x128]
        a: [float8_e4m3fn, float8_e5m2]
        b: [float8_e4m3fn]
        outputs: [float32, bfloat16, float16]
      - recipes: [row, 1x128, 128x128]
        a: [float8_e4m3fn]
        b: [float8_e5m2]
        outputs: [float32, bfloat16, float16]
