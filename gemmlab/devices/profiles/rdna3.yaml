format_version: 1
name: rdna3
title: AMD Radeon RDNA3
architecture: RDNA3
aliases: [RX 7900 XTX, RX 7800 XT, RX 7700 XT, RX 7600, PRO W7900, PRO W7800, PRO W7700, PRO W7600,
          PRO W7500, Navi 31, Navi 32, Navi 33, gfx1100, gfx1101, gfx1102, gfx1103,
          760M, 780M]

units:
  - formats: [float16, bfloat16]
    instructions: [wmma, dot2]
    rule: align_complement
    block: 2
    evidence: matches hardware
    source: recorded on a Radeon Pro W7900 by AMD, for rocjitsu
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
