"""The chart of `kt-moe bench`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from kt_kernel.base._files import staged_file

_COLOURS = {"kt-moe": "#1f6fb4", "pytorch": "#e08a1e", "peft": "#8a8a8a"}


def _label(row: dict[str, Any]) -> str:
    counts = {"thread": row["threads"], "pool": row["pools"]}
    return ", ".join([row["engine"], *(f"{n} {unit}{'s' * (n > 1)}" for unit, n in counts.items() if n)])


def draw(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    """A panel for each shape and batch, and a bar for each row."""
    panels: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        panels.setdefault(f"{row['shape']}, {row['tokens']} tokens", []).append(row)
    figure = Figure(figsize=(8, 0.9 + 0.5 * len(panels) + 0.28 * len(rows)), layout="constrained")
    figure.suptitle(title)
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (name, shown) in zip(column, panels.items(), strict=True):
        fractions = [row["fraction_of_limit"] for row in shown]
        bars = axes.barh(list(map(_label, shown)), fractions, color=[_COLOURS[row["engine"]] for row in shown])
        axes.bar_label(bars, [f"{1e3 * row['seconds']:,.1f} ms" for row in shown], padding=3)
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
        axes.set_title(name, loc="left", fontsize="medium")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    column[-1].set_xlim(0, 1.15 * max(1, *(row["fraction_of_limit"] for row in rows)))
    column[-1].set_xlabel("fraction of the machine's limit, forward and backward")
    with staged_file(path) as draft:
        figure.savefig(draft, dpi=150)
