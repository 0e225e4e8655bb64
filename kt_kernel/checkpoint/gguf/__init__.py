"""GGUF files: their headers, and how llama.cpp names and arranges a model in them."""
