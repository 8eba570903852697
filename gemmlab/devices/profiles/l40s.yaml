format_version: 1
name: l40s
title: NVIDIA L40S
architecture: Ada Lovelace
aliases: [Ada, Ada Lovelace, L4, L40, RTX 4060, RTX 4070, RTX 4080, RTX 4090, RTX 6000 Ada, L20,
          RTX 4050, RTX 2000 Ada, RTX 4000 Ada, RTX 4500 Ada, RTX 5000 Ada, RTX 5880 Ada, sm_89]

units:
  - formats: [float16, bfloat16]
    instructions: [mma.sync]
    rule: align_chop
    block: 8
    alignment_bits: 24
    floor_exponent: -132
    evidence: matches hardware
    source: recorded on Ada by Khattak and Mikaitis, arXiv:2512.07004
  - formats: [float16]
    accumulator: float16
    instructions: [mma.sync]
    rule: align_chop
    block: 8
    alignment_bits: 24
    floor_exponent: -20
    evidence: matches hardware
    source: recorded on Ada by Khattak and Mikaitis, arXiv:2512.07004
  - formats: [tf32]
    instructions: [mma.sync]
    rule: align_chop
    block: 4
    alignment_bits: 24
    floor_exponent: -132
    evidence: matches hardware
    source: recorded on Ada by Khattak and Mikaitis, arXiv:2512.07004
  - formats: [float8_e4m3fn, float8_e5m2]
    instructions: [mma.sync]
    rule: align_chop
    block: 16
    alignment_bits: 13
    result_bits: 13
    floor_exponent: -132
    evidence: matches hardware
    source: recorded on Ada by Khattak and Mikaitis, arXiv:2512.07004, and in mixed pairs for mmaemu
    recorded_pairs: [[float8_e4m3fn, float8_e5m2], [float8_e5m2, float8_e4m3fn]]
  - formats: [float8_e4m3fn, float8_e5m2]
    accumulator: float16
    instructions: [mma.sync]
    rule: align_chop
    block: 16
    alignment_bits: 13
    floor_exponent: -20
    evidence: matches hardware
    source: recorded on Ada by Khattak and Mikaitis, arXiv:2512.07004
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
  order_sets: [cutlass, ada-fp8]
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
  scaled_mm:
    promote_every: 128
    epilogue_evidence: matches hardware
    epilogue_source: whole calls recorded on an RTX 4060 by Xun Ding, for mmaemu 0.1.0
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
      - recipes: [row]
        a: [float8_e4m3fn, float8_e5m2]
        b: [float8_e4m3fn]
        outputs: [float32, bfloat16, float16]
