"""The Triton kernels of a decode step, each with the function that launches it."""

# For every launch. From 3.9 on, Triton warns unless it is told whether to fuse matmul and add.
OPTIONS = {"enable_fp_fusion": True}
