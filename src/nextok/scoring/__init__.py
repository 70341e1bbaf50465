"""The log-probability of given text."""
