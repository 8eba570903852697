format_version: 1
name: mi300
title: AMD Instinct MI300
architecture: CDNA3
aliases: [CDNA3, MI300A, MI300X, MI325X, MI308X, gfx940, gfx941, gfx942]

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
  name: rocBLAS and hipBLASLt
  order_sets: [tensile, tensile-gfx942]
  tf32_conversion: toward_zero
  tf32_evidence: published model
  tf32_source: the xf32 type of rocBLAS
  scaled_mm:
    biases:
      bfloat16: [bfloat16]
      float16: [float16]
      float8_e4m3fnuz: [bfloat16, float16]
      float8_e5m2fnuz: [bfloat16, float16]
    calls:
      - recipes: [tensor]
        a: [float8_e4m3fnuz, float8_e5m2fnuz]
        b: [float8_e4m3fnuz, float8_e5m2fnuz]
        outputs: [float32, bfloat16, float16, float8_e4m3fnuz, float8_e5m2fnuz]
      - recipes: [row]
        a: [float8_e4m3fnuz, float8_e5m2fnuz]
        b: [float8_e4m3fnuz]
        outputs: [bfloat16]
