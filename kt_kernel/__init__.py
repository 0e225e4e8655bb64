"""LoRA fine-tuning of Mixture-of-Experts models on CPUs."""

from kt_kernel._core import isa
from kt_kernel._profile import profile
from kt_kernel.experts import KTMoEWrapper

__all__ = ["KTMoEWrapper", "isa", "profile"]
