"""Hugging Face models on packed experts. The public names are exported by `kt_kernel`."""
