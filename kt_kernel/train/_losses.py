"""loss.csv and loss.png, from the history that each checkpoint carries."""

import csv

import numpy as np
from matplotlib.figure import Figure

from kt_kernel.base._files import staged_file
from kt_kernel.train._folder import Run


def write_losses(run: Run, history: list[dict[str, float]], loss_after: float | None = None) -> None:
    rows = [entry | {"tokens": entry["num_input_tokens_seen"]} for entry in history if "loss" in entry]
    if run.loss_before is not None:
        rows.insert(0, {"step": 0, "held_out_loss": run.loss_before})
    if loss_after is not None:
        rows[-1]["held_out_loss"] = loss_after
    columns = ["step", "epoch", "tokens", "learning_rate", "grad_norm", "loss", "held_out_loss"]
    with staged_file(run.folder / "loss.csv") as draft, draft.open("w", newline="") as file:
        table = csv.DictWriter(file, columns + ["margin"] * run.settings.dpo, extrasaction="ignore")
        table.writeheader()
        table.writerows(rows)
    with staged_file(run.folder / "loss.png") as draft:
        _draw(rows).savefig(draft)


def _draw(rows: list[dict[str, float]]) -> Figure:
    def series(name: str) -> np.ndarray:
        return np.array([(row["step"], row[name]) for row in rows if name in row]).reshape(-1, 2).T

    figure = Figure(figsize=(8, 4.5))
    axes = figure.subplots()
    steps, losses = series("loss")
    axes.plot(steps, losses, ".-" if len(steps) < 50 else "-", color="#8fb7da", linewidth=1, label="each step")
    if (width := len(steps) // 25) > 1:
        means = (np.convolve(values, np.ones(width) / width, "valid") for values in (steps, losses))
        axes.plot(*means, color="#1f6fb4", label=f"mean of {width} steps")
    if (held_out := series("held_out_loss")).size:
        axes.plot(*held_out, "o", color="#e08a1e", label="held out")
    axes.set(xlabel="step", ylabel="loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    return figure
