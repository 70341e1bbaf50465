"""Engines give the next token. `protocol` says how; each subpackage is one engine."""
