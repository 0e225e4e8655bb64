import csv
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import trl
from safetensors.torch import load_file
from tiny_models import tiny_tokenizer

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
COMMAND = [sys.executable, "-m", "kt_kernel.cli", "train"]
DATED = "{{ strftime_now('%B %d, %Y') }}\n" + tiny_tokenizer().chat_template
# Time zones a day apart. It is about noon in both, so neither's date changes while the tests run.
_AHEAD = (12 - time.gmtime().tm_hour) % 24
EAST, WEST = f"EAST-{_AHEAD}:30", f"WEST+{23 - _AHEAD}:30"
SUMS = [{"prompt": f"{a} + {b} =", "completion": f" it is {a + b}"} for a in range(8) for b in range(5, 10)]
PAIRS = [{"prompt": one["prompt"], "chosen": one["completion"], "rejected": " no idea at all"} for one in SUMS]


def slow(*cases):
    """Cases for `parametrize`."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow) for case in cases]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(arguments, **more):
    call = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": arguments}}
    return assistant(None, tool_calls=[call], **more)


def chats(records):
    return [{"messages": [user(record["prompt"]), assistant(record["completion"])]} for record in records]


def losses(outcome):
    assert outcome.status == 0, outcome.err
    return [float(number) for number in re.findall(r"\d+\.\d+", outcome.line("held-out loss"))]


def adapter(folder):
    return load_file(Path(folder, "adapter", "adapter_model.safetensors"))


def assert_same_adapter(folder, other):
    assert any(tensor.any() for name, tensor in adapter(other).items() if "lora_B" in name)
    torch.testing.assert_close(adapter(folder), adapter(other), rtol=0, atol=0)


def loss_table(folder):
    return list(csv.DictReader(Path(folder, "loss.csv").read_text().splitlines()))


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def start(*arguments, **options):
    """The command in a process of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes, **options)


@torch.no_grad()
def peak_of(*arguments):
    """The most bytes that this `kt-moe` command takes, in a process of its own."""
    program = "from kt_kernel.cli import main; assert not main(); print(open('/proc/self/status').read())"
    output = subprocess.check_output([sys.executable, "-c", program, *map(str, arguments)], text=True)
    return 1024 * int(output.partition("VmHWM:")[2].split()[0])


def stock_log_probs(model, prompt, completion):
    """Of each token of the completion, and of the end token. The tiny tokenizer has a token for each character."""
    tokenizer = tiny_tokenizer()
    ids = torch.tensor(tokenizer.encode(prompt + completion + tokenizer.eos_token))
    return -torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[
        len(prompt) - 1 :
    ]


def stock_loss(model, records):
    return -torch.cat([stock_log_probs(model, one["prompt"], one["completion"]) for one in records]).mean().item()
