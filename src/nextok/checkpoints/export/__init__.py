"""A decoder as a GGUF file that llama.cpp runs the same way, or a refusal with the reason."""
