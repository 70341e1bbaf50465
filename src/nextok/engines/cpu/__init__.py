"""Transformers on the CPU, through the native module."""
