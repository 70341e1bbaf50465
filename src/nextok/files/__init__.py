"""Users' files: bytes to records, and records to outputs."""
