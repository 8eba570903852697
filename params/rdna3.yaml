# The report for rdna3. Any key of defaults.yaml can be set here.
format_version: 1
title: The accuracy of matrix multiplication on AMD's RDNA3 Radeons
formats: [float64, float32, bfloat16, float16]
