format_version: 1
name: rdna4
title: AMD Radeon RDNA4
architecture: RDNA4
aliases: [RX 9070 XT, RX 9060 XT, AI PRO R9700, Navi 48, Navi 44, gfx1201, gfx1200]

units:
  - formats: [float16, bfloat16]
    instructions: [wmma, dot2]
    rule: align_floor_groups
    block: 4
    evidence: matches hardware
    source: recorded on a Radeon AI Pro R9700 by AMD, for rocjitsu
  - formats: [float8_e4m3fn, float8_e5m2]
    instructions: [wmma]
    rule: align_floor_groups
    block: 8
    evidence: published model
    source: the rule that gives AMD's recordings of e4m3 times e5m2 on a Radeon AI Pro R9700
    recorded_pairs: [[float8_e4m3fn, float8_e5m2]]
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
int8_instruction: wmma

library:
  name: rocBLAS and hipBLASLt
  order_sets: [tensile]
  orders:
    - name: wave32 reads
      formats: [float16, bfloat16]
      schedule: {permutation: [0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15]}
      source: WMMA's lane layout; whether a library loads k this way is not known
  scaled_mm:  # assumed to take what it takes on MI300, in the OCP formats
    biases:
      bfloat16: [bfloat16]
      float16: [float16]
      float8_e4m3fn: [bfloat16, float16]
      float8_e5m2: [bfloat16, float16]
    calls:
      - recipes: [tensor]
        a: [float8_e4m3fn, float8_e5m2]
        b: [float8_e4m3fn, float8_e5m2]
        outputs: [float32, bfloat16, float16, float8_e4m3fn, float8_e5m2]
      - recipes: [row]
        a: [float8_e4m3fn, float8_e5m2]
        b: [float8_e4m3fn]
        outputs: [bfloat16]
