"""Choosing tokens: options, constraints, filters, searches and the one scheduler."""
