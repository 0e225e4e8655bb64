"""The command line. It imports nothing heavy, so help and mistakes are answered at once."""

import argparse
import csv
import math
import os
import re
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

from kt_kernel import _core
from kt_kernel.benchmark._shapes import NAMED
from kt_kernel.checkpoint._hub_names import gguf_by_name
from kt_kernel.cli._config import merged_with_file
from kt_kernel.data._records import FIELDS
from kt_kernel.ops._formats import DENSE_WEIGHTS, FORMATS, PRODUCTS
from kt_kernel.train._settings import METHODS, Settings

ENGINES = ("kt-moe", "pytorch", "peft")
_DTYPES = ("auto", "float32", "bfloat16")
_MODEL_HELP = "a checkpoint folder, a GGUF file, or the name of either on the Hugging Face Hub"
_ADAPTER_HELP = "an adapter's folder, the folder of a run, or a name on the Hub"
_DENSE_WEIGHTS_HELP = "a format for the dense linear layers; auto keeps their dtype"
_NO_DENSE_HELP = "leave all but the experts to PyTorch"
_KEEP_HELP = "under gradient checkpointing, keep the experts' results, and compute them once"
_PRODUCTS_HELP = "int8 multiplies int8, int4 and mxfp4 weights in 8 bits: less exact, for CPUs with VNNI or AMX"
_TRUST_HELP = "run the tokenizer code that comes with the model, as Kimi's needs"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, rest = super().parse_known_args(args, namespace)
        return merged_with_file(options, self) if "config" in options else options, rest


def _number(kind: type, wanted: str, allowed: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or not allowed(value):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return parse


_count = _number(int, "a whole number above 0", lambda value: value > 0)
_seed = _number(int, "a whole number from 0 to 2^32 - 1", lambda value: 0 <= value < 2**32)
_length = _number(int, "a whole number above 1", lambda value: value > 1)
_rank = _number(int, f"a rank from 1 to {_core.MAX_RANK}", lambda value: 0 < value <= _core.MAX_RANK)
_positive = _number(float, "a number above 0", lambda value: value > 0)
_not_negative = _number(float, "a number from 0 up", lambda value: value >= 0)
_fraction = _number(float, "a fraction from 0 to below 1", lambda value: 0 <= value < 1)
_share = _number(float, "a share above 0, up to 1", lambda value: 0 < value <= 1)


def _one_of(names: Sequence[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
        return text

    return parse


def _filled(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the value is empty")
    return text


def _list_of(item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: list(dict.fromkeys(item(part.strip()) for part in text.split(",")))


def _numbers(text: str) -> list[int]:
    """As in 0,4-7."""
    spans = [re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", part) for part in text.split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else () for span in spans]
    if not all(ranges):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers and rising ranges, such as 0,4-7")
    return sorted(set().union(*ranges))


def _path(text: str) -> str:
    """Absolute, so that a run can be resumed from any folder."""
    return os.path.abspath(os.path.expanduser(_filled(text)))


def _model(text: str) -> str:
    path = _path(text)
    if os.path.isfile(os.path.join(path, "config.json")) or os.path.isfile(path):
        return path
    if os.path.exists(path):
        files = sorted(name for name in os.listdir(path) if name.lower().endswith(".gguf"))
        advice = f"; name a GGUF file itself, such as {os.path.join(text, files[0])}" if files else ""
        raise argparse.ArgumentTypeError(f"{text} is not a checkpoint folder: it has no config.json{advice}")
    if gguf_by_name(text):
        return text
    if text.lower().endswith(".gguf"):
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    if text.startswith(("/", ".", "~")) or text.count("/") > 1:
        raise argparse.ArgumentTypeError(f"there is no folder {text}")
    return text


def _adapter(text: str) -> str:
    path = _path(text)
    if any(os.path.isfile(os.path.join(path, name)) for name in ("adapter_config.json", "run.json")):
        return os.path.expanduser(text)
    if os.path.exists(path):
        raise argparse.ArgumentTypeError(f"{text} is not an adapter's folder: it has no adapter_config.json")
    return _model(text)


def _model_or_adapter(text: str) -> str:
    try:
        return _adapter(text)
    except argparse.ArgumentTypeError:
        return _model(text)


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a text encoding") from None
    return text


def _dataset(text: str) -> str:
    return _path(text) if os.path.isdir(_path(text)) else text


def _date(text: str) -> str:
    try:
        return date.fromisoformat(text).isoformat()
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date such as 2026-01-31") from None


def _columns(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in next(csv.reader([_filled(text)], skipinitialspace=True))]
    columns = {_one_of(FIELDS)(field.strip()): column.strip() for field, _, column in pairs}
    if len(columns) < len(pairs) or not all(columns.values()):
        raise argparse.ArgumentTypeError(f"{text!r} does not give each field once, as FIELD=COLUMN")
    return columns


def _add_placement(add: Callable[..., Any]) -> None:
    add("--threads", type=_count, metavar="N", help="threads in all (default: one for each usable core)")
    add("--pools", type=_count, metavar="N", help="tensor-parallel pools (default: one for each NUMA node)")


def _adder(group: Any) -> Callable[..., None]:
    """For `train`. An option that is not typed stays out of the result: `Settings` or the resumed run supplies it."""

    def add(name: str, **keywords: Any) -> None:
        if default := getattr(Settings, name[2:].replace("-", "_"), None):
            keywords["help"] += f" (default: {default})"
        group.add_argument(name, default=argparse.SUPPRESS, **keywords)

    return add


def _train_options(parser: argparse.ArgumentParser) -> None:
    files = {"type": _path, "nargs": "+", "action": "extend", "metavar": "FILE"}
    add = _adder(parser)
    add("--config", type=_path, metavar="FILE", help="options in YAML, such as `rank: 8`; those typed here win")
    add("--dry-run", action="store_true", help="show an example, the counts, the memory and the time; keep nothing")

    add = _adder(group := parser.add_argument_group("model and data"))
    add("--model", type=_model, help=f"{_MODEL_HELP} (default: a small demo model with random weights)")
    add("--trust-remote-code", action="store_true", help=_TRUST_HELP)
    add("--data", **files, help="JSON, JSON Lines, CSV, Parquet, Arrow or plain text (default: made-up demo text)")
    add("--dataset", type=_dataset, metavar="NAME", help="on the Hugging Face Hub, or a folder that `datasets` loads")
    add("--subset", type=_filled, metavar="NAME", help="of --dataset, if it has several")
    add("--split", type=_filled, metavar="NAME", help="of --dataset, or a slice such as train[:1000]")
    add("--columns", type=_columns, metavar="F=C,F=C", help="a field's column, as in prompt=Title,ignore=Score")
    either = _adder(group.add_mutually_exclusive_group())
    either("--eval-data", **files, help="held-out records")
    either("--eval-split", type=_filled, metavar="NAME", help="or this split of --dataset")
    either("--eval-fraction", type=_fraction, metavar="X", help="or this share of the data, up to 256 examples")
    add("--encoding", type=_encoding, help="of the data files (default: UTF-8, -16 or -32, as found)")
    add("--skip-bad-records", action="store_true", help="count them and go on, where the default is to stop")
    add("--chat-template", type=_path, metavar="FILE", help="a Jinja template, in place of the tokenizer's")
    add("--date", type=_date, metavar="YYYY-MM-DD", help="for a template that prints one (default: the first day's)")
    add("--max-length", type=_length, metavar="N", help="tokens in an example")

    add = _adder(parser.add_argument_group("what is learned"))
    add("--assistant-only", action=argparse.BooleanOptionalAction, help="of a chat, learn the assistant's turns alone")
    add("--packing", action="store_true", help="fill rows of --max-length with examples, which do not see each other")
    add("--dpo", action="store_true", help="learn from chosen and rejected answers, with the base as the reference")
    add("--beta", type=_positive, metavar="X", help="how closely DPO keeps to the base")

    add = _adder(group := parser.add_argument_group("results"))
    either = _adder(group.add_mutually_exclusive_group())
    either("--output", type=_filled, metavar="FOLDER", help="for a new run (default: output/run-N)")
    either("--resume", type=_filled, metavar="FOLDER", help="continue that run, with its settings")
    add("--save-steps", type=_count, metavar="N", help="steps between checkpoints")
    add("--report-to", type=_list_of(_filled), metavar="A,B", help="tensorboard, wandb, mlflow or another tracker")

    add = _adder(group := parser.add_argument_group("what is trained"))
    add("--method", choices=METHODS, help="adapters; all weights; the experts' weights; or those and dense adapters")
    add("--layers", type=_numbers, metavar="N,N-N", help="only the experts of these layers, from 0")
    either = _adder(group.add_mutually_exclusive_group())
    either("--experts", type=_numbers, metavar="N,N-N", help="only these experts of each layer")
    either("--expert-share", type=_share, metavar="X", help="or the busiest, which get this share of the data's tokens")
    add("--update-in-backward", action="store_true", help="hold no gradients; rules out accumulation and clipping")

    add = _adder(parser.add_argument_group("LoRA"))
    add("--rank", type=_rank, metavar="N", help="of every adapter")
    add("--alpha", type=_positive, metavar="X", help="scales the adapters by alpha / rank (default: twice the rank)")
    add("--dropout", type=_fraction, metavar="X", help="on the adapters' inputs (default: 0)")
    add("--target-modules", type=_list_of(_filled), metavar="A,B", help="names, and all-linear (the default)")
    add("--exclude-modules", type=_list_of(_filled), metavar="A,B", help="names to leave out of those")
    add("--rslora", action="store_true", help="scale by alpha / sqrt(rank)")
    add("--skip-lora", action="store_true", help="freeze the experts' adapters and train the others")

    add = _adder(group := parser.add_argument_group("optimiser"))
    either = _adder(group.add_mutually_exclusive_group())
    either("--epochs", type=_positive, metavar="X", help="passes over the data")
    either("--steps", type=_count, metavar="N", help="or a number of optimiser steps")
    add("--batch-size", type=_count, metavar="N", help="examples in a forward pass")
    add("--accumulation", type=_count, metavar="N", help="batches in a step")
    add(
        "--learning-rate",
        type=_positive,
        metavar="X",
        help="AdamW's peak rate; with --dpo 2e-05, and with a --method other than lora 1e-05",
    )
    add("--schedule", choices=("cosine", "linear", "constant"), help="of the rate, after the warm-up")
    add("--warmup", type=_fraction, metavar="X", help="share of the steps")
    add("--weight-decay", type=_not_negative, metavar="X", help="(default: 0)")
    add("--max-grad-norm", type=_not_negative, metavar="X", help="0 turns clipping off")
    add("--gradient-checkpointing", action="store_true", help="recompute activations, to save memory")
    add("--keep-experts", action="store_true", help=_KEEP_HELP)
    add("--seed", type=_seed, metavar="N", help="(default: 0)")

    add = _adder(parser.add_argument_group("machine"))
    add("--weights", choices=("auto", *FORMATS), help="the experts' format; auto keeps the checkpoint's")
    add("--products", choices=PRODUCTS, help=_PRODUCTS_HELP)
    add("--dtype", choices=_DTYPES, help="of the dense layers; auto takes the faster on this CPU")
    add("--dense-weights", choices=DENSE_WEIGHTS, help=_DENSE_WEIGHTS_HELP)
    add("--no-dense-kernels", action="store_true", help=_NO_DENSE_HELP)
    _add_placement(add)
    add("--device", choices=("cpu", "cuda"), help="of the dense layers")
    add("--gpu-experts", type=_seed, metavar="N", help="of each layer that run on the GPU too: the busiest")
    add("--expert-parallel", action="store_true", help="under torchrun, each process holds its share of the experts")
    add("--packed-cache", type=_filled, metavar="FOLDER", help="for packed experts, which processes and runs share")


def _add_adapter(add: Callable[..., Any]) -> None:
    add("adapter", type=_adapter, metavar="ADAPTER", help=_ADAPTER_HELP)
    add("--model", type=_model, help="the adapter's base (default: the one that it was trained on)")


def _export_options(parser: argparse.ArgumentParser) -> None:
    _add_adapter(add := parser.add_argument)
    add("--to", choices=("gguf", "vllm", "sglang"), required=True, help="gguf is for llama.cpp and Ollama")
    add("--output", type=_path, metavar="PATH", help="(default: ADAPTER.gguf, ADAPTER-vllm or ADAPTER-sglang)")


def _merge_options(parser: argparse.ArgumentParser) -> None:
    _add_adapter(add := parser.add_argument)
    add("--output", type=_path, metavar="FOLDER", help="a new or empty one (default: ADAPTER-merged)")


def _chat_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=_model_or_adapter, metavar="MODEL", help=f"{_MODEL_HELP}; or an adapter, on its own base")
    add("--adapter", type=_adapter, help=f"to put on MODEL: {_ADAPTER_HELP}")
    add("--prompt", type=_filled, metavar="TEXT", help="answer this and end (default: answer each line of the input)")
    add("--system", type=_filled, metavar="TEXT", help="a system prompt")
    add("--raw", action="store_true", help="continue the text as it is, without the chat template")
    add("--max-tokens", type=_count, default=2048, metavar="N", help="in an answer (default: %(default)s)")
    add("--temperature", type=_not_negative, metavar="X", help="0 takes the likeliest token (default: the model's)")
    add("--seed", type=_seed, metavar="N", help="for the same answers again")
    add("--trust-remote-code", action="store_true", help=_TRUST_HELP)
    add("--weights", choices=("auto", *FORMATS), default="auto", help="the experts' format")
    add("--dtype", choices=_DTYPES, default="auto", help="of the dense layers; auto takes the faster on this CPU")
    _add_placement(add)


def _inspect_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=_model, metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("--rank", type=_rank, default=Settings.rank, metavar="N", help="for the adapters' memory")


def _verify_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=_model, metavar="MODEL", help=_MODEL_HELP)
    add("--prompt", type=_filled, default="The three largest planets of the solar system are Jupiter, Saturn and")
    add("--layers", type=_count, metavar="N", help="keep the first N layers, for a model too large to hold in FP32")
    add("--trust-remote-code", action="store_true", help=_TRUST_HELP)
    add("--weights", choices=("auto", *FORMATS), default="auto", help="the experts' format")
    add("--tolerance", type=_positive, metavar="X", help="relative error (default: twice stock BF16's, 0.02 to 0.1)")
    _add_placement(add)


def _bench_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shapes = f"EXPERTS,TOP_K,HIDDEN,INTERMEDIATE or one of {', '.join(NAMED)} (default: granite-1b)"
    add("shapes", nargs="*", default=["granite-1b"], metavar="SHAPE", help=shapes)
    add("--tokens", type=_list_of(_count), default=[512], metavar="N,N", help="in a batch (default: 512)")
    add("--rank", type=_rank, default=Settings.rank, metavar="N", help="of the adapters (default: %(default)s)")
    add("--engines", type=_list_of(_one_of(ENGINES)), default=ENGINES, metavar="A,B", help=f"of {', '.join(ENGINES)}")
    add("--threads", type=_list_of(_count), metavar="N,N", help="(default: half of the cores, and all)")
    add("--pools", type=_list_of(_count), metavar="N,N", help="(default: 1, and one for each NUMA node)")
    add("--weights", choices=FORMATS, default="bf16", help="the format of kt-moe's experts (default: bf16)")
    add("--products", choices=PRODUCTS, default="auto", help=_PRODUCTS_HELP)
    add("--dtype", choices=_DTYPES, default="auto", help="of the peers and the dense layers; auto takes the faster")
    add("--rounds", type=_count, default=5, metavar="N", help="timings behind each median (default: 5)")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--model", type=_model, help=f"time the whole step on this model: {_MODEL_HELP}")
    either("--no-step", dest="step", action="store_false", help="time only the layer")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    add("--plot", type=Path, metavar="FILE", help="also draw them here: .png, .svg or .pdf")


def _cache_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--folder", type=_path, help="one that was given as --packed-cache (default: ~/.cache/kt-moe/packed)")
    add("--remove", nargs="*", metavar="MODEL", help="the files of these models, or without a name all")


def _run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", choices=["auto", *FORMATS], help="the experts' format in memory (default: the checkpoint's)")
    add("--products", choices=PRODUCTS, help=_PRODUCTS_HELP)
    _add_placement(add)
    add("--gpu-experts", type=_seed, metavar="N", help="of each layer that run on the GPU too")
    add("--expert-parallel", action="store_true", help="each process holds its share of the experts")
    add("--packed-cache", type=_path, metavar="FOLDER", help="for packed experts, which processes and runs share")
    add("--no-adapt-experts", dest="adapt_experts", action="store_false", help="keep LoRA's module targets off them")
    add("--dense-weights", choices=DENSE_WEIGHTS, help=_DENSE_WEIGHTS_HELP)
    add("--no-dense-kernels", dest="dense_kernels", action="store_false", help=_NO_DENSE_HELP)
    add("--keep-experts", action="store_true", help=_KEEP_HELP)
    add("program", nargs=argparse.REMAINDER, metavar="COMMAND...", help="the program and its own arguments")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="kt-moe", description="Fine-tuning of Mixture-of-Experts models on CPUs.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_options, summary in (
        ("train", _train_options, "fine-tune a model; with no options, a one-minute demo that downloads nothing"),
        ("chat", _chat_options, "talk to a model, with or without an adapter"),
        ("export", _export_options, "write an adapter for llama.cpp, Ollama, vLLM or SGLang"),
        ("merge", _merge_options, "write a checkpoint with an adapter merged in; the model need not fit in RAM"),
        ("run", _run_options, "run another program, such as a training framework, with kt-moe's experts"),
        ("inspect", _inspect_options, "from a model's config: which modules kt-moe takes, and the RAM needed"),
        ("verify", _verify_options, "compare a model's logits on each tier with stock transformers"),
        ("doctor", lambda parser: _add_placement(parser.add_argument), "describe this machine, with advice"),
        ("cache", _cache_options, "list the packed experts that lie on disk, or remove them"),
        ("bench", _bench_options, "time a layer beside PyTorch, PEFT and this machine's limit, then a whole step"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
        add_options(command)
    return parser
