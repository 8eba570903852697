# cuBLAS's CUTLASS kernels: on GPUs before Hopper, and for unaligned shapes on any.
format_version: 1
orders:
  - name: remainder first
    formats: [float16, bfloat16, tf32, float32]
    schedule: {remainder: first}
    source: bitequiv in facebookexperimental/triton
  - name: 2 splits, remainder first
    formats: [float16, bfloat16, tf32, float32]
    schedule: {splits: 2, remainder: first}
    source: bitequiv in facebookexperimental/triton
  - name: 4 splits, remainder first
    formats: [float16, bfloat16, tf32, float32]
    schedule: {splits: 4, remainder: first}
    source: bitequiv in facebookexperimental/triton
  - name: 16 splits, remainder first
    formats: [float16, bfloat16, tf32, float32]
    schedule: {splits: 16, remainder: first}
    source: bitequiv in facebookexperimental/triton
  - name: sliced K
    formats: [float16, bfloat16, tf32, float32]
    schedule: {splits: 2, tile: 32, order: interleaved}
    source: arXiv:2606.00279
  - name: 3 splits, 16-bit partial sums
    formats: [float16, bfloat16]
    schedule: {splits: 3, remainder: first, reduction: output}
    source: cuBLAS logs in NaciCankaya/hardware_rounding_error_predictor
  - name: 5 splits, 16-bit partial sums
    formats: [float16, bfloat16]
    schedule: {splits: 5, remainder: first, reduction: output}
    source: cuBLAS logs in NaciCankaya/hardware_rounding_error_predictor
  - name: 2 splits, in place in 16 bits
    formats: [float16, bfloat16]
    schedule: {splits: 2, remainder: first, reduction: in_place}
    source: cuBLAS logs in NaciCankaya/hardware_rounding_error_predictor
  - name: 3 splits, in place in 16 bits
    formats: [float16, bfloat16]
    schedule: {splits: 3, remainder: first, reduction: in_place}
    source: cuBLAS logs in NaciCankaya/hardware_rounding_error_predictor
  - name: 4 splits, in place in 16 bits
    formats: [float16, bfloat16]
    schedule: {splits: 4, remainder: first, reduction: in_place}
    source: cuBLAS logs in NaciCankaya/hardware_rounding_error_predictor
