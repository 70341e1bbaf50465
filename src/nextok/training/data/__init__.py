"""From the files that a user names to token ids on disk."""
