"""The sizes of a transformers experts module, and where each projection lies in its stacked parameters."""

from dataclasses import dataclass, field

from kt_kernel.ops._formats import LayerFormat, WeightFormat
from kt_kernel.ops._packed import Activation, Projection


def rows_of(projection: Projection, intermediate_size: int, interleaved: bool) -> slice:
    """The gate's or the up projection's share of the 2I outputs of a fused matrix."""
    first = projection == "gate"
    if interleaved:
        return slice(0 if first else 1, None, 2)
    return slice(0, intermediate_size) if first else slice(intermediate_size, None)


@dataclass(frozen=True)
class Layout:
    num_experts: int
    hidden_size: int
    intermediate_size: int
    activation: Activation
    has_bias: bool = False
    transposed: bool = False  # parameters are [E, in, out]
    interleaved: bool = False  # gate and up rows alternate
    scales_input: bool = False  # Llama-4: the routing weight multiplies an expert's input
    stored_format: LayerFormat = field(default_factory=WeightFormat)  # the checkpoint's

    @property
    def parameters(self) -> dict[str, tuple[Projection, ...]]:
        """The stacked weights in transformers' order, and the projections that each holds."""
        if self.activation.has_gate:
            return {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
        return {"up_proj": ("up",), "down_proj": ("down",)}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every parameter of the stock module, biases included."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name in self.parameters:
            outputs, inputs = self.matrix_shape(name)
            shapes[name] = (self.num_experts, *((inputs, outputs) if self.transposed else (outputs, inputs)))
            if self.has_bias:
                shapes[f"{name}_bias"] = (self.num_experts, outputs)
        return shapes

    @property
    def num_weights(self) -> int:
        """Elements of all the matrices of all the experts."""
        return self.num_experts * self.hidden_size * self.intermediate_size * (3 if self.activation.has_gate else 2)

    def matrix_shape(self, parameter: str) -> tuple[int, int]:
        """(out, in) of one expert's part of `parameter`."""
        if parameter == "down_proj":
            return self.hidden_size, self.intermediate_size
        return len(self.parameters[parameter]) * self.intermediate_size, self.hidden_size

    def projection_shape(self, projection: Projection) -> tuple[int, int]:
        """(out, in) of one expert's matrix."""
        shape = self.intermediate_size, self.hidden_size
        return shape[::-1] if projection == "down" else shape

    def parts(self, parameter: str) -> dict[Projection, slice]:
        """The output rows of `parameter` that belong to each of its projections."""
        projections = self.parameters[parameter]
        if len(projections) == 1:
            return {projections[0]: slice(None)}
        return {part: rows_of(part, self.intermediate_size, self.interleaved) for part in projections}
