# The chip of mi300.yaml, with the scaled matmul that PyTorch had for it in February 2024.
format_version: 1
name: mi300-rocm6.0
title: AMD Instinct MI300 with ROCm 6.0
architecture: CDNA3
aliases: [MI300X-ROCm6.0, mi300-rocm6]

units:
  - formats: [float16, bfloat16]
    instructions: [mfma]
    rule: align_floor
    block: 8
    alignment_bits: 24
    evidence: matches hardware
    source: recorded on MI300X by AMD, for rocjitsu
  - formats: [tf32]
    instructions: [mfma]
    rule: align_floor
    block: 4
    alignment_bits: 24
    evidence: matches hardware
    source: recorded on MI300X by AMD, for rocjitsu
  - formats: [float8_e4m3fnuz, float8_e5m2fnuz]
    instructions: [mfma]
    rule: align_floor_halves
    block: 16
    alignment_bits: 24
    evidence: matches hardware
    source: recorded on MI300X by AMD, for rocjitsu
    recorded_pairs: [[float8_e4m3fnuz, float8_e5m2fnuz], [float8_e5m2fnuz, float8_e4m3fnuz]]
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
  name: rocBLAS and hipBLASLt of ROCm 6.0
  order_sets: [tensile, tensile-gfx942]
  tf32_conversion: toward_zero
  tf32_evidence: published model
  tf32_source: the xf32 type of rocBLAS
  scaled_mm:
    amax: output
    biases:
      float16: [float16]
      float8_e4m3fnuz: [bfloat16, float16]
    calls:
      - recipes: [tensor]
        a: [float8_e4m3fnuz]
        b: [float8_e4m3fnuz]
        outputs: [float32, float16, float8_e4m3fnuz]
