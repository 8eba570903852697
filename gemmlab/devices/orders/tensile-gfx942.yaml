# What Tensile's kernels for MI300 add: wide reads reorder k within an instruction's reach.
format_version: 1
orders:
  - name: wide reads, 16×16
    formats: [float16, bfloat16]
    schedule: {permutation: [0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27, 4, 5, 6, 7, 12, 13, 14, 15, 20, 21, 22, 23, 28, 29, 30, 31]}
    source: inferred from the parameters of ROCm/Tensile
  - name: wide reads, 32×32
    formats: [float16, bfloat16]
    schedule: {permutation: [0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15]}
    source: inferred from the parameters of ROCm/Tensile
  - name: wide reads, staggered
    formats: [float16, bfloat16]
    schedule: {stagger: 32, permutation: [0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27, 4, 5, 6, 7, 12, 13, 14, 15, 20, 21, 22, 23, 28, 29, 30, 31]}
    source: inferred from the parameters of ROCm/Tensile
  - name: wide reads, 16×16
    formats: [tf32]
    schedule: {permutation: [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]}
    source: inferred from the parameters of ROCm/Tensile
  - name: wide reads, 32×32
    formats: [tf32]
    schedule: {permutation: [0, 1, 4, 5, 2, 3, 6, 7]}
    source: inferred from the parameters of ROCm/Tensile
  - name: wide reads, 2 local splits
    formats: [tf32]
    schedule: {splits: 2, tile: 32, order: interleaved,
               permutation: [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]}
    source: fitted to two outputs of an MI300X in jeffdaily/tf32_analysis
  - name: stream-K
    schedule: {stream_k: 304}
    source: the parameters of ROCm/Tensile, with a worker for each of an MI300X's compute units
