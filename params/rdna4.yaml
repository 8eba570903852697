# The report for rdna4. Any key of defaults.yaml can be set here.
format_version: 1
title: The accuracy of matrix multiplication on AMD's RDNA4 Radeons
formats: [float64, float32, bfloat16, float16, float8_e4m3fn, float8_e5m2]
