format_version: 1
name: zen5
title: AMD Zen 5
architecture: Zen 5
aliases: [znver5, EPYC 9005, Ryzen 9000]

units:
  - formats: [bfloat16]
    instructions: [vdpbf16ps]
    rule: fma_pair_flush
    block: 2
    evidence: matches hardware
    source: recorded on an AMD EPYC of family 26, for gemmlab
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

library:
  name: oneDNN, through PyTorch
  orders:
    - name: promoted every 512
      formats: [bfloat16]
      schedule: {promote_every: 512}
      source: torch 2.13 on an EPYC of family 26, at K = 1024
    - name: promoted every 1024
      formats: [bfloat16]
      schedule: {promote_every: 1024}
      source: torch 2.13 on an EPYC of family 26, at K = 4096
