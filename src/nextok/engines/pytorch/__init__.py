"""The models as PyTorch modules: the plain statement of the mathematics, and what is trained."""
