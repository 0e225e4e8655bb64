"""The options of `from_pretrained` and `offload_experts`, and the one place that builds packed experts from them."""

from dataclasses import dataclass

from kt_kernel import _core
from kt_kernel._packed import PackedExperts, Placement
from kt_kernel.hf._layout import Layout

_WEIGHTS = ("auto", "bf16", "fp8", "int8", "int4", "mxfp4")


@dataclass(frozen=True)
class Options:
    weights: str = "auto"
    threads: int | None = None
    pools: int | None = None
    gpu_experts: int = 0

    def __post_init__(self) -> None:
        if self.weights not in _WEIGHTS:
            raise ValueError(f"weights must be one of {', '.join(_WEIGHTS)}, not {self.weights!r}")
        for name in ("threads", "pools", "gpu_experts"):
            count = getattr(self, name)
            if count is not None and (type(count) is not int or count < 0):
                raise ValueError(f"{name} must be a whole number that is not negative, not {count!r}")
        if self.weights not in ("auto", "bf16"):
            raise NotImplementedError(f"weights={self.weights!r} is not supported yet")
        if self.gpu_experts:
            raise NotImplementedError("gpu_experts is not supported yet")

    def packed_bytes(self, layout: Layout) -> int:
        """Host memory for one layer, without padding."""
        return 2 * layout.num_weights

    def allocate(self, layout: Layout) -> PackedExperts:
        return PackedExperts(
            layout.num_experts,
            layout.hidden_size,
            layout.intermediate_size,
            epilogue=layout.epilogue,
            has_bias=layout.has_bias,
            placement=Placement(self.threads or 0, self.pools or 0),
        )


def require_memory(needed: int, what: str) -> None:
    available = _core.available_memory()
    if needed > available:
        raise MemoryError(f"{what} needs {needed / 1e9:.3g} GB of memory, and {available / 1e9:.3g} GB is available")
