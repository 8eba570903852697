format_version: 1
name: mi250
title: AMD Instinct MI250
architecture: CDNA2
aliases: [CDNA2, MI200, MI210, MI250X, gfx90a]

units:
  - formats: [float16, bfloat16]
    instructions: [mfma]
    rule: pairwise_flush
    block: 4
    evidence: published model
    source: Xie et al., arXiv:2511.10909
  - formats: [bfloat16]
    instructions: [mfma.legacy]
    rule: pairwise_flush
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
  modes:
    - name: alternate
      formats: [float16]
      to: bfloat16
      rounding: toward_zero
      in_torch_backward: true
      evidence: published model
      source: PyTorch's notes on numerical accuracy, and the bfloat16 type of rocBLAS
    - name: alternate_rnz
      formats: [float16]
      to: bfloat16
      rounding: nearest_toward_zero
      evidence: published model
      source: the bfloat16 type of rocBLAS
