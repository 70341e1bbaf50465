"""Hugging Face checkpoints: finding them, reading their files, and translating them to the spec."""
