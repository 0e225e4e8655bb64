"""Fine-tuning of Mixture-of-Experts models on CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

from kt_kernel._core import isa, products
from kt_kernel.experts import KTMoEWrapper
from kt_kernel.launch._enable import enable
from kt_kernel.ops._adamw import AdamW
from kt_kernel.ops._profile import profile

if TYPE_CHECKING:
    from kt_kernel.export._adapter import export_adapter as export_adapter
    from kt_kernel.export._merge import merge_checkpoint as merge_checkpoint
    from kt_kernel.integrations._connecting import offload_experts as offload_experts
    from kt_kernel.integrations._peft_model import get_peft_model as get_peft_model
    from kt_kernel.integrations._peft_model import load_adapter as load_adapter
    from kt_kernel.integrations._pretrained import from_pretrained as from_pretrained
    from kt_kernel.models._residents import choose_gpu_experts as choose_gpu_experts
    from kt_kernel.models._training import choose_experts as choose_experts
    from kt_kernel.models._training import train_experts as train_experts
    from kt_kernel.models.gguf._tokenizer import load_gguf_tokenizer as load_gguf_tokenizer

# Imported on first use: they need transformers and PEFT, and the layer does not.
_HUGGING_FACE = {
    "choose_experts": "models._training",
    "choose_gpu_experts": "models._residents",
    "export_adapter": "export._adapter",
    "from_pretrained": "integrations._pretrained",
    "get_peft_model": "integrations._peft_model",
    "load_adapter": "integrations._peft_model",
    "load_gguf_tokenizer": "models.gguf._tokenizer",
    "merge_checkpoint": "export._merge",
    "offload_experts": "integrations._connecting",
    "train_experts": "models._training",
}
__all__ = ["AdamW", "KTMoEWrapper", "enable", "isa", "products", "profile", *_HUGGING_FACE]


def __getattr__(name: str) -> object:
    if name not in _HUGGING_FACE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"kt_kernel.{_HUGGING_FACE[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HUGGING_FACE})
