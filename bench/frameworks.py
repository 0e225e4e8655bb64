"""Tokens a second inside LLaMA-Factory, ms-swift and Axolotl, with and without kt-moe. The tests use these drivers.

    python bench/frameworks.py [llamafactory] [swift] [axolotl]

Each runs its file of examples/frameworks from its own command line, in the environment of scripts/setup-framework.
Both runs continue from one adapter that covers the experts, since not every framework would adapt those by itself.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml
from random_checkpoint import write_checkpoint
from transformers import AutoTokenizer

from kt_kernel.base._machine import choose_dtype

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples" / "frameworks"
TOKENS = 512  # in a step
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_QUIET = {"AXOLOTL_DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}


class Run(NamedTuple):
    log: str
    checkpoint: Path  # the last

    @property
    def losses(self) -> list[float]:
        history = json.loads((self.checkpoint / "trainer_state.json").read_text())["log_history"]
        return [entry["loss"] for entry in history if "loss" in entry]

    @property
    def seconds(self) -> float:
        return float(re.search(r"'train_runtime': '?([\d.]+)", self.log)[1])


class Framework:
    """`settings` are in the framework's own words, and replace those of its example."""

    name: str
    adapter_setting: str  # names an adapter to go on training
    comparable: ClassVar[dict[str, Any]] = {"lora_dropout": 0.0}  # what it also runs without us

    def __init__(self, model: str | Path, work: Path) -> None:
        subprocess.run([ROOT / "scripts" / "setup-framework", self.name], check=True)
        self.model, self.work, self.bin = str(model), work, ROOT / "build" / "frameworks" / self.name / "bin"

    def call(self, *command: Any, **variables: str) -> str:
        path = f"{self.bin}{os.pathsep}{os.environ['PATH']}"
        caches = {"HF_DATASETS_CACHE": str(self.work / "datasets"), "XDG_CACHE_HOME": str(self.work / "cache")}
        caches["HF_HOME"] = os.environ.get("HF_HOME") or str(Path.home() / ".cache" / "huggingface")
        environment = os.environ | _QUIET | caches | variables | {"PATH": path}
        result = subprocess.run(
            list(map(str, command)), cwd=self.work, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        log = result.stdout.decode(errors="replace")
        if result.returncode:
            raise RuntimeError(f"{command} ended with {result.returncode}:\n{log[-6000:]}")
        return log

    def config(self, name: str, settings: dict[str, Any], example: str | None = None) -> Path:
        base = yaml.safe_load((EXAMPLES / example).read_text()) if example else {}
        (file := self.work / f"{name}.yaml").write_text(yaml.safe_dump(base | settings))
        return file

    def train(self, name: str, steps: int, ours: bool = True, data: Path = EXAMPLES, **settings: Any) -> Run:
        """`data` is a folder with a chats.jsonl."""
        output = self.work / name
        settings = {"output_dir": str(output), "max_steps": steps, "save_steps": steps, "seed": 1} | settings
        return Run(self.start(name, ours, data, settings), output / f"checkpoint-{steps}")

    def with_and_without_us(self, name: str, adapter: Path, steps: int, **settings: Any) -> list[Run]:
        settings |= self.comparable | {self.adapter_setting: str(adapter)}
        return [self.train(f"{name}-{who}", steps, who == "ours", **settings) for who in ("ours", "stock")]

    def start(self, name: str, ours: bool, data: Path, settings: dict[str, Any]) -> str:
        raise NotImplementedError

    def merge(self, adapter: Path) -> Path:
        raise NotImplementedError


class LlamaFactory(Framework):
    name, adapter_setting = "llamafactory", "adapter_name_or_path"

    def start(self, name: str, ours: bool, data: Path, settings: dict[str, Any]) -> str:
        processes = settings.pop("processes", 1)
        variables = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": str(processes)} if processes > 1 else {}
        settings = {"model_name_or_path": self.model, "dataset_dir": str(data)} | settings
        config = self.config(name, settings, "llamafactory.yaml")
        return self.call(*["kt-moe", "run"] * ours, "llamafactory-cli", "train", config, **variables)

    def merge(self, adapter: Path) -> Path:
        settings = {"model_name_or_path": self.model, "adapter_name_or_path": str(adapter), "template": "qwen3_nothink"}
        config = self.config("export", settings | {"export_dir": str(merged := self.work / "merged")})
        self.call("kt-moe", "run", "llamafactory-cli", "export", config)
        return merged


class Swift(Framework):
    name, adapter_setting = "swift", "adapters"

    def start(self, name: str, ours: bool, data: Path, settings: dict[str, Any]) -> str:
        settings = {"model": self.model, "dataset": data / "chats.jsonl", "add_version": "false"} | settings
        settings["truncation_strategy"] = "right"
        if not ours:  # Without BF16 instructions, PyTorch's BF16 would take minutes for a step.
            settings["torch_dtype"] = str(choose_dtype("auto", has_dense_kernels=False)[0]).removeprefix("torch.")
        flags = [word for key, value in settings.items() for word in (f"--{key}", value)]
        (nothing := self.work / "no_plugin.py").touch()
        return self.call(EXAMPLES / "ms-swift.sh", *flags, *["--external_plugins", nothing] * (not ours))

    def merge(self, adapter: Path) -> Path:
        merged = self.work / "merged"
        self.call(
            "swift", "export", "--adapters", adapter, "--merge_lora", "true", "--use_hf", "true", "--output_dir", merged
        )
        return merged


class Axolotl(Framework):
    name, adapter_setting = "axolotl", "lora_model_dir"
    comparable: ClassVar = Framework.comparable | {"bf16": False, "fp16": False}  # by itself it has no BF16 on a CPU

    def _config(self, name: str, data: Path, settings: dict[str, Any]) -> Path:
        datasets = [{"path": str(data / "chats.jsonl"), "type": "chat_template"}]
        settings = {"base_model": self.model, "datasets": datasets, "dataset_num_proc": 1} | settings
        settings["excess_length_strategy"] = "truncate"
        return self.config(name, settings, "axolotl.yaml")

    def start(self, name: str, ours: bool, data: Path, settings: dict[str, Any]) -> str:
        return self.call("axolotl", "train", self._config(name, data, settings | {"kt_moe": ours}))

    def merge(self, adapter: Path) -> Path:
        config = self._config("merge", EXAMPLES, {"output_dir": str(self.work), "lora_model_dir": str(adapter)})
        self.call("axolotl", "merge-lora", config)
        return self.work / "merged"


FRAMEWORKS = {framework.name: framework for framework in (LlamaFactory, Swift, Axolotl)}


def compare(framework: Framework, steps: int, **settings: Any) -> list[Run]:
    """With and without us, on one chat that is cut to TOKENS."""
    words = random.Random(0).choices((ROOT / "LICENSE").read_text().split(), k=2 * TOKENS)
    turns = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": " ".join(words)}]
    (framework.work / "chats.jsonl").write_text(steps * f"{json.dumps({'messages': turns})}\n")
    shutil.copy(EXAMPLES / "dataset_info.json", framework.work)
    settings |= framework.comparable | {"data": framework.work}
    start = framework.train("start", 1, **settings).checkpoint
    return framework.with_and_without_us("compared", start, steps, **settings)


def describe(name: str, runs: list[Run]) -> str:
    ours, stock = (len(run.losses) * TOKENS / run.seconds for run in runs)
    return f"{name}: {ours:.0f} tokens/s with kt-moe, {stock:.0f} without ({ours / stock:.1f} times)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(FRAMEWORKS), metavar="FRAMEWORK")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as work:
            model, settings = GRANITE, {}
            if name == "llamafactory":  # its transformers lays Granite's experts out otherwise
                model, settings = Path(work, "model"), {"template": "default"}
                write_checkpoint(model, num_hidden_layers=2, vocab_size=49160)
                AutoTokenizer.from_pretrained(GRANITE).save_pretrained(model)
            print(describe(name, compare(FRAMEWORKS[name](model, Path(work)), options.steps, **settings)), flush=True)


if __name__ == "__main__":
    main()
