"""Generate with and score autoregressive language models."""
