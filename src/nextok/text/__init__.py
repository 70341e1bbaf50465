"""Text in and out: files, tokenizers and chat templates."""
