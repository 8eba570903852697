# rocBLAS and hipBLASLt, on any AMD GPU.
format_version: 1
orders:
  - name: staggered
    schedule: {stagger: 32}
    source: the parameters of ROCm/Tensile
  - name: 2 splits
    schedule: {splits: 2}
    source: the parameters of ROCm/Tensile
  - name: 4 splits
    schedule: {splits: 4}
    source: the parameters of ROCm/Tensile
  - name: 16 splits
    schedule: {splits: 16}
    source: the parameters of ROCm/Tensile
  - name: 4 interleaved splits
    schedule: {splits: 4, order: interleaved}
    source: the parameters of ROCm/Tensile
  - name: 16 interleaved splits
    schedule: {splits: 16, order: interleaved}
    source: the parameters of ROCm/Tensile
  - name: 2 local splits
    schedule: {splits: 2, tile: 32, order: interleaved}
    source: inferred from the parameters of ROCm/Tensile
  - name: 4 local splits
    schedule: {splits: 4, tile: 16, order: interleaved}
    source: inferred from the parameters of ROCm/Tensile
  - name: 4 splits, by atomics
    formats: [tf32, float32]
    schedule: {splits: 4, reduction: atomic, join: random, seed: 0}
    source: the parameters of ROCm/Tensile
