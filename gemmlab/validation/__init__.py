"""Hold the emulator against hardware: captures, published values, recordings and probes.

`record`, `designs` and `recording` import nothing but torch and NumPy.
"""
