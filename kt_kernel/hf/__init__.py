"""Hugging Face models on packed experts. The public names are exported by `kt_kernel`.

Whoever holds such a model has imported this package, if only by unpickling it, and so has PEFT, Trainer and DDP ready.
"""

from kt_kernel.hf import _peft_seam, _trainer_seam  # noqa: F401
