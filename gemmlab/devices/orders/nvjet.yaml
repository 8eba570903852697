# cuBLASLt's own kernels, on Hopper and Blackwell.
format_version: 1
orders:
  - name: 2 splits
    formats: [float16, bfloat16]
    schedule: {splits: 2}
    source: bitequiv in facebookexperimental/triton
  - name: 3 splits
    formats: [float16, bfloat16]
    schedule: {splits: 3}
    source: cuBLAS logs in NaciCankaya/hardware_rounding_error_predictor
  - name: 9 splits
    formats: [float16, bfloat16]
    schedule: {splits: 9}
    source: cuBLAS logs in NaciCankaya/hardware_rounding_error_predictor
  - name: 45 splits
    formats: [float16, bfloat16]
    schedule: {splits: 45}
    source: cuBLAS logs in NaciCankaya/hardware_rounding_error_predictor
  - name: 2 splits of 128-wide tiles
    formats: [float8_e4m3fn, float8_e5m2]
    schedule: {splits: 2, tile: 128}
    source: recorded on an H100 PCIe for mmaemu 0.1.0
  - name: 3 splits of 128-wide tiles
    formats: [float8_e4m3fn, float8_e5m2]
    schedule: {splits: 3, tile: 128}
    source: recorded on an H100 PCIe for mmaemu 0.1.0
  - name: 4 splits of 128-wide tiles
    formats: [float8_e4m3fn, float8_e5m2]
    schedule: {splits: 4, tile: 128}
    source: recorded on an H100 PCIe for mmaemu 0.1.0
  - name: 6 splits of 128-wide tiles
    formats: [float8_e4m3fn, float8_e5m2]
    schedule: {splits: 6, tile: 128}
    source: recorded on an H100 PCIe for mmaemu 0.1.0
