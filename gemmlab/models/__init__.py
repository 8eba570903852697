"""Send a PyTorch program's matrix products through the emulator."""
