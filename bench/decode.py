"""Times greedy decoding under transformers' `generate`, in BF16, with the adapter that `kt-moe train` makes by default.

The contestants take turns, so that noise hits all alike. The prompts' own time is left out. Prints one line of JSON for
each contestant, and one with the ratios. Each figure is the median of the rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoTokenizer

import kt_kernel
from kt_kernel import _core
from kt_kernel.models._configs import experts_per_token
from kt_kernel.train._lora import add_adapters
from kt_kernel.train._settings import Settings

HERE = Path(__file__).parent
# They differ, so that the sequences of a batch choose different experts.
PROMPTS = [
    "The history of the printing press begins in the middle of the fifteenth century, when a goldsmith",
    "To bake a loaf of sourdough bread at home, first mix the flour with the water and then",
    "In Python, a generator is a function that returns an iterator, and it is most useful when",
    "A prime number is a whole number greater than one that cannot be divided by anything other than",
    "Once upon a time, in a small village at the foot of a high mountain, there lived",
    "The central bank raised interest rates again on Thursday, and said in its statement that inflation had",
    "Photosynthesis is the process by which green plants turn sunlight, water and carbon dioxide into sugar",
    "Dear customer, thank you for your letter of last week. We are very sorry to hear that",
]
PROMPT_TOKENS = 16


def adapted_model(name: str) -> PeftModel:
    with redirect_stdout(sys.stderr):
        model = add_adapters(kt_kernel.from_pretrained(name, dtype=torch.bfloat16), Settings())
    torch.manual_seed(0)
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(parameter, std=1e-3)
    return model.eval()


def bytes_per_token(model: PeftModel) -> float:
    """Of the base model's weights. An embedding is read whole only if it is also the output head."""
    total = 0.0
    for key, parameter in model.named_parameters(remove_duplicate=False):
        if "lora_" not in key and parameter.dim() == 3:
            total += 2 * parameter.numel() * experts_per_token(model.config) / len(parameter)
        elif "lora_" not in key and "embed_tokens" not in key:
            total += 2 * parameter.numel()
    return total


def seconds_per_step(model: PeftModel, has_adapter: bool, steps: int, prompts: torch.Tensor) -> float:
    times = []

    def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    with nullcontext() if has_adapter else model.disable_adapter():
        model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            min_new_tokens=steps + 1,
            max_new_tokens=steps + 1,
            logits_processor=[note_time],
        )
    return (times[-1] - times[0]) / steps


def llama_cpp(source: Path, gguf: Path, model: PeftModel, folder: Path, steps: int) -> Callable[[torch.Tensor], float]:
    """Starts llama.cpp with the model's adapter."""
    model.save_pretrained(folder / "adapter")
    kt_kernel.export_adapter(folder / "adapter", folder / "adapter.gguf", "gguf")
    library = source.resolve() / "build/bin"
    flags = f"-I{source}/include", f"-I{source}/ggml/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lllama"
    subprocess.run(["c++", "-O2", "-w", HERE / "llama_decode.cpp", *flags, "-o", folder / "decode"], check=True)
    command = folder / "decode", gguf, folder / "adapter.gguf", str(torch.get_num_threads())
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run(prompts: torch.Tensor) -> float:
        print(*prompts.shape, steps, *prompts.flatten().tolist(), file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return run


def race(contestants: dict[str, Callable[[], float]], token_bytes: float, rounds: int) -> None:
    bandwidths, seconds = [], {name: [] for name in contestants}
    order = deque(contestants.items())
    for _ in range(rounds):
        bandwidths.append(_core.measure_ceilings(0)["bytes"])
        order.rotate()  # That has just freed a gigabyte, so each round begins with another contestant.
        for name, run in order:
            time.sleep(0.1)  # for the threads of the last one to stop spinning
            seconds[name].append(run())
    for name, times in seconds.items():
        print(json.dumps({"contestant": name, "ms_per_step": round(1e3 * statistics.median(times), 1)}))

    def speed(name: str, others: list[float]) -> float:
        return round(statistics.median(other / own for own, other in zip(seconds[name], others, strict=True)), 2)

    ratios = {
        "isa": kt_kernel.isa(),
        "gigabytes_per_token": round(token_bytes / 1e9, 2),
        "gigabytes_per_second": round(statistics.median(bandwidths) / 1e9, 1),
        "fraction_of_bandwidth": speed("kt-moe, 1", [token_bytes / rate for rate in bandwidths]),
        "of_speed_without_adapter": speed("kt-moe, 1", seconds["kt-moe without the adapter, 1"]),
    }
    for name in seconds:
        if name.startswith("llama.cpp"):
            ratios[f"times {name}"] = speed(name.replace("llama.cpp", "kt-moe"), seconds[name])
    print(json.dumps(ratios), flush=True)


def contestants_of(model: PeftModel, arguments: argparse.Namespace, folder: Path) -> dict[str, Callable[[], float]]:
    """By their names, which end in the number of sequences."""
    tokens = AutoTokenizer.from_pretrained(arguments.model)(PROMPTS).input_ids
    prompts = torch.tensor([row[:PROMPT_TOKENS] for row in tokens])
    engines = {
        "kt-moe": partial(seconds_per_step, model, True, arguments.steps),
        "kt-moe without the adapter": partial(seconds_per_step, model, False, arguments.steps),
    }
    if arguments.llama_cpp:
        engines["llama.cpp"] = llama_cpp(*arguments.llama_cpp, model, folder, arguments.steps)
    return {f"{name}, {count}": partial(run, prompts[:count]) for count in (1, 8) for name, run in engines.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    add("--steps", type=int, default=64, help="tokens for each sequence (default: 64)")
    add("--rounds", type=int, default=5)
    add("--llama-cpp", nargs=2, type=Path, metavar=("SOURCE", "GGUF"), help="built in SOURCE/build; the model in BF16")
    add("--grpo", nargs="+", default=[], metavar="PYTHON", help="run bench/grpo_step.py with each of these, too")
    arguments = parser.parse_args()

    model = adapted_model(arguments.model)
    with tempfile.TemporaryDirectory() as folder:
        race(contestants_of(model, arguments, Path(folder)), bytes_per_token(model), arguments.rounds)
    for python in arguments.grpo:
        subprocess.run([python, HERE / "grpo_step.py", "--model", arguments.model], check=True)


if __name__ == "__main__":
    main()
