"""The engine for this processor: LLVM micro-kernels inside loops that numba compiles."""
