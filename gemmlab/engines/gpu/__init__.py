"""Run chains on an NVIDIA or AMD GPU, in Triton kernels that are printed from the rules."""
