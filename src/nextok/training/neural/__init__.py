"""Training neural models with PyTorch. `settings`, `shapes` and `plan` do not import it."""
