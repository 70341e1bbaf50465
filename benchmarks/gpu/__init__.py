"""The cases that need an NVIDIA GPU. They use no network, and no peer that must be compiled."""
