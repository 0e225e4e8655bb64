"""The sizes of the layers that `kt-moe bench` times."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.intermediate


NAMED = {
    shape.name: shape
    for shape in (
        Shape("granite-1b", 32, 8, 1024, 512),
        Shape("olmoe-7b", 64, 8, 2048, 1024),
        Shape("deepseek-v2-lite", 64, 6, 2048, 1408),
        Shape("qwen3-30b", 128, 8, 2048, 768),
        Shape("qwen3.5-35b", 256, 8, 2048, 512),
        Shape("mixtral-8x7b", 8, 2, 4096, 14336),
        Shape("glm-4.5-air", 128, 8, 4096, 1408),
        Shape("qwen3-235b", 128, 8, 4096, 1536),
        Shape("deepseek-v3", 256, 8, 7168, 2048),
        Shape("kimi-k2", 384, 8, 7168, 2048),
    )
}


def parse_shape(text: str) -> Shape:
    if text in NAMED:
        return NAMED[text]
    sizes = text.split(",")
    if len(sizes) != 4 or not all(size.strip().isdecimal() and int(size) for size in sizes):
        raise ValueError(f"{text!r} is neither EXPERTS,TOP_K,HIDDEN,INTERMEDIATE nor one of {', '.join(NAMED)}")
    shape = Shape(text, *map(int, sizes))
    if shape.top_k > shape.experts:
        raise ValueError(f"{text!r} sends each token to {shape.top_k} experts, but has only {shape.experts}")
    return shape
