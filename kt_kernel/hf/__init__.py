"""Hugging Face models on packed experts. The public names are exported by `kt_kernel`.

Nothing is imported here: `KTMoEWrapper` reads checkpoints through `_checkpoint`, without transformers.
"""
