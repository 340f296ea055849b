"""The native module, devices, notes of which kernels ran, and every use of a private PyTorch name."""
