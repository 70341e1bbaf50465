"""Text as tokens: tokenizers, chat templates and prompts."""
