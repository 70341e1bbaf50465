"""The Triton kernels of a decoding step, each with the function that launches it."""
