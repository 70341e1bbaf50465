"""GGUF, the format of llama.cpp: a model, its settings and its tokenizer in one file."""
