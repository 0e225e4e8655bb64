"""Loading a model: our modules, and the rules that recognise those of transformers."""

from kt_kernel.integrations import _peft, _trainer  # noqa: F401
