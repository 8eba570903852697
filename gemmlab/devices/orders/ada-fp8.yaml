# cuBLASLt's FP8 kernels on Ada.
format_version: 1
orders:
  - name: 2 interleaved splits
    formats: [float8_e4m3fn, float8_e5m2]
    schedule: {splits: 2, order: interleaved}
    source: recorded on an RTX 4060 for mmaemu 0.1.0
  - name: 4 interleaved splits
    formats: [float8_e4m3fn, float8_e5m2]
    schedule: {splits: 4, order: interleaved}
    source: recorded on an RTX 4060 for mmaemu 0.1.0
  - name: 8 interleaved splits
    formats: [float8_e4m3fn, float8_e5m2]
    schedule: {splits: 8, order: interleaved}
    source: recorded on an RTX 4060 for mmaemu 0.1.0
  - name: 4 interleaved splits, in pairs
    formats: [float8_e4m3fn, float8_e5m2]
    schedule: {splits: 4, order: interleaved, reduction: pairwise}
    source: recorded on an RTX 4060 for mmaemu 0.1.0
  - name: 16 interleaved splits, in pairs
    formats: [float8_e4m3fn, float8_e5m2]
    schedule: {splits: 16, order: interleaved, reduction: pairwise}
    source: recorded on an RTX 4060 for mmaemu 0.1.0
  - name: 32 interleaved splits, in pairs
    formats: [float8_e4m3fn, float8_e5m2]
    schedule: {splits: 32, order: interleaved, reduction: pairwise}
    source: recorded on an RTX 4060 for mmaemu 0.1.0
