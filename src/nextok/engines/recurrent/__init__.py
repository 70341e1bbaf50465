"""RNNs and LSTMs on the CPU, through the native module."""
