"""The command line. It imports nothing heavy, so help and mistakes are answered at once."""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from kt_kernel.base._arguments import add_options, count, filled, list_of, not_negative, one_of, path, positive, whole
from kt_kernel.benchmark._shapes import NAMED
from kt_kernel.checkpoint._hub_names import MODEL_HELP, model_name
from kt_kernel.cli._config import merged_with_file
from kt_kernel.config import WEIGHT_FORMATS, load_options
from kt_kernel.train._settings import OPTIONS

ENGINES = ("kt-moe", "pytorch", "peft")
_ADAPTER_HELP = "an adapter's folder, the folder of a run, or a name on the Hub"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, rest = super().parse_known_args(args, namespace)
        return merged_with_file(options, self) if "config" in options else options, rest


def _adapter(text: str) -> str:
    folder = path(text)
    if any(os.path.isfile(os.path.join(folder, name)) for name in ("adapter_config.json", "run.json")):
        return os.path.expanduser(text)
    if os.path.exists(folder):
        raise argparse.ArgumentTypeError(f"{text} is not an adapter's folder: it has no adapter_config.json")
    return model_name(text)


def _model_or_adapter(text: str) -> str:
    try:
        return _adapter(text)
    except argparse.ArgumentTypeError:
        return model_name(text)


def _borrow(parser: argparse.ArgumentParser, *names: str) -> None:
    """Adds options that mean what they mean to `train`."""
    add_options(parser, {name: replace(OPTIONS[name], group=None) for name in names})


def _train_options(parser: argparse.ArgumentParser) -> None:
    """An option that is not typed stays out of the result, since the file or the resumed run may supply it."""
    summary = "options in YAML, such as `rank: 8`; those typed here win"
    parser.add_argument("--config", type=path, default=argparse.SUPPRESS, metavar="FILE", help=summary)
    add_options(parser, OPTIONS, typed_only=True)


def _add_adapter(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("adapter", type=_adapter, metavar="ADAPTER", help=_ADAPTER_HELP)
    add("--model", type=model_name, help="the adapter's base (default: the one that it was trained on)")


def _export_options(parser: argparse.ArgumentParser) -> None:
    _add_adapter(parser)
    add = parser.add_argument
    add("--to", choices=("gguf", "vllm", "sglang"), required=True, help="gguf is for llama.cpp and Ollama")
    add("--output", type=path, metavar="PATH", help="(default: ADAPTER.gguf, ADAPTER-vllm or ADAPTER-sglang)")


def _merge_options(parser: argparse.ArgumentParser) -> None:
    _add_adapter(parser)
    parser.add_argument("--output", type=path, metavar="FOLDER", help="a new or empty one (default: ADAPTER-merged)")


def _chat_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=_model_or_adapter, metavar="MODEL", help=f"{MODEL_HELP}; or an adapter, on its own base")
    add("--adapter", type=_adapter, help=f"to put on MODEL: {_ADAPTER_HELP}")
    add("--prompt", type=filled, metavar="TEXT", help="answer this and end (default: answer each line of the input)")
    add("--system", type=filled, metavar="TEXT", help="a system prompt")
    add("--raw", action="store_true", help="continue the text as it is, without the chat template")
    add("--max-tokens", type=count, default=2048, metavar="N", help="in an answer (default: %(default)s)")
    add("--temperature", type=not_negative, metavar="X", help="0 takes the likeliest token (default: the model's)")
    add("--seed", type=whole, metavar="N", help="for the same answers again")
    _borrow(parser, "trust_remote_code", "dtype")
    add_options(parser, load_options())


def _eval_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("tuned", type=_model_or_adapter, metavar="RUN", help="the folder of a run, an adapter, or any model")
    add("--model", type=model_name, help="its base (default: the one that it was trained on)")
    add("--output", type=path, metavar="FILE", help="write every answer here, as JSON Lines")
    add("--max-tokens", type=count, default=256, metavar="N", help="in an answer (default: %(default)s)")
    add("--batch-size", type=count, default=16, metavar="N", help="most answers at once (default: %(default)s)")
    names = ("data", "dataset", "subset", "split", "columns", "encoding", "skip_bad_records", "dpo", "max_length")
    data = {name: replace(OPTIONS[name], group="data") for name in (*names, "max_pixels")}
    data["data"] = replace(data["data"], help="files like those of train; a record may lack its answer")
    data["dpo"] = replace(data["dpo"], help="the records are pairs, and the chosen answer is the right one")
    data["max_length"] = replace(data["max_length"], help="tokens in the loss (default: the run's, or 512)", default=0)
    add_options(parser, data, typed_only=True)
    _borrow(parser, "trust_remote_code", "dtype")
    add_options(parser, load_options(), typed_only=True)


def _inspect_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=model_name, metavar="MODEL", help=MODEL_HELP)
    _borrow(parser, "rank", "expert_rank", "batch_size", "accumulation", "max_length", "memory")


def _verify_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=model_name, metavar="MODEL", help=MODEL_HELP)
    add("--prompt", type=filled, default="The three largest planets of the solar system are Jupiter, Saturn and")
    add("--layers", type=count, metavar="N", help="keep the first N layers, for a model too large to hold in FP32")
    add("--tolerance", type=positive, metavar="X", help="relative error (default: twice stock BF16's, 0.02 to 0.1)")
    add("--device", type=filled, help="check the experts' outputs and gradients on this device instead: cuda, xpu, cpu")
    _borrow(parser, "trust_remote_code")
    add_options(parser, load_options())


def _bench_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shapes = f"EXPERTS,TOP_K,HIDDEN,INTERMEDIATE or one of {', '.join(NAMED)} (default: granite-1b)"
    add("shapes", nargs="*", default=["granite-1b"], metavar="SHAPE", help=shapes)
    add("--tokens", type=list_of(count), default=[512], metavar="N,N", help="in a batch (default: 512)")
    add("--engines", type=list_of(one_of(ENGINES)), default=ENGINES, metavar="A,B", help=f"of {', '.join(ENGINES)}")
    add("--threads", type=list_of(count), metavar="N,N", help="(default: half of the cores, and all)")
    add("--pools", type=list_of(count), metavar="N,N", help="(default: 1, and one for each NUMA node)")
    add("--weights", choices=WEIGHT_FORMATS, default="bf16", help="the format of kt-moe's experts (default: bf16)")
    _borrow(parser, "rank", "products", "dtype")
    add("--rounds", type=count, default=5, metavar="N", help="timings behind each median (default: 5)")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--model", type=model_name, help=f"time the whole step on this model: {MODEL_HELP}")
    either("--no-step", dest="step", action="store_false", help="time only the layer")
    either("--device", type=filled, help="time the layer on the CPU, on this device and split instead: cuda, xpu, cpu")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    add("--plot", type=Path, metavar="FILE", help="also draw them here: .png, .svg or .pdf")


def _cache_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--folder", type=path, help="one that was given as --packed-cache (default: ~/.cache/kt-moe/packed)")
    add("--remove", nargs="*", metavar="MODEL", help="the files of these models, or without a name all")


def _run_options(parser: argparse.ArgumentParser) -> None:
    add_options(parser, load_options("training", "enable"), typed_only=True)
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="COMMAND...", help="the program and its arguments")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="kt-moe", description="Fine-tuning of Mixture-of-Experts models on CPUs.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_own, summary in (
        ("train", _train_options, "fine-tune a model; with no options, a one-minute demo that downloads nothing"),
        ("eval", _eval_options, "score a tuned model beside its base, and write down their answers"),
        ("chat", _chat_options, "talk to a model, with or without an adapter"),
        ("export", _export_options, "write an adapter for llama.cpp, Ollama, vLLM or SGLang"),
        ("merge", _merge_options, "write a checkpoint with an adapter merged in; the model need not fit in RAM"),
        ("run", _run_options, "run another program, such as a training framework, with kt-moe's experts"),
        ("inspect", _inspect_options, "from a model's config: which modules kt-moe takes, and the RAM needed"),
        ("verify", _verify_options, "compare a model's logits on each tier with stock transformers"),
        ("doctor", lambda parser: _borrow(parser, "threads", "pools"), "describe this machine, with advice"),
        ("cache", _cache_options, "list the packed experts that lie on disk, or remove them"),
        ("bench", _bench_options, "time a layer beside PyTorch, PEFT and this machine's limit, then a whole step"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
        add_own(command)
    return parser
