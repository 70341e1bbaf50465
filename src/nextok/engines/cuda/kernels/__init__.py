"""The Triton kernels of a decoding step, each with the function that launches it."""

# For every launch. From 3.9 on, Triton warns unless it is told whether to fuse multiply and add.
OPTIONS = {"enable_fp_fusion": True}
