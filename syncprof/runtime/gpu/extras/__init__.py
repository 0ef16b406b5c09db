"""Optional measurements: GPU memory, NVTX ranges and torch's operators."""
