"""Making models from text."""
