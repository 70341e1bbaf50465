"""Neural models on the CPU, through the native module."""
