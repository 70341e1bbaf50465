"""Neural models on an NVIDIA GPU, through PyTorch and Triton."""
