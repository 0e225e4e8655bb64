"""llama.cpp's own programs and converters, for slow tests. `scripts/setup-llama-cpp` installs them on first use.

The converter knows a BPE tokenizer by its fingerprint, so a tiny model needs a real one, such as Granite's.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from filelock import FileLock
from huggingface_hub import snapshot_download

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def _call(*command, **environment):
    done = subprocess.run(
        list(map(str, command)), env=os.environ | environment, stdin=subprocess.DEVNULL, capture_output=True
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stderr.decode(errors='replace')[-4000:]}"
    return done.stdout.decode(errors="replace")


@functools.cache
def home():
    return Path(_call(Path(__file__).parents[2] / "scripts/setup-llama-cpp", PYTHON=sys.executable).strip())


def program(name):
    return home() / "programs/bin" / name


def run(name, *arguments):
    """What a program such as `llama-completion` prints."""
    return _call(program(name), *arguments)


def run_converter(script, *arguments):
    return _call(sys.executable, home() / "source" / script, *arguments, PYTHONPATH=str(home() / "packages"))


def convert(folder, file, outtype="bf16", *options):
    run_converter("convert_hf_to_gguf.py", folder, "--outfile", file, "--outtype", outtype, *options)
    return file


_CONVERT_EACH = """
import json, runpy, sys
script, jobs, pre_tokenizer = sys.argv[1:]
if pre_tokenizer:
    import conversion.base
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: pre_tokenizer
for folder, options in json.loads(jobs).items():
    sys.argv = [script, folder, "--outfile", folder + ".gguf", *options]
    runpy.run_path(script, run_name="__main__")
"""


def convert_each(options_of_folder, pre_tokenizer=""):
    """To FOLDER.gguf, in one process, since starting takes longer than a tiny model does.

    The converter cannot know a tiny tokenizer by its fingerprint, and must be told its kind.
    """
    path = os.pathsep.join(str(home() / part) for part in ("source", "packages"))
    jobs = json.dumps({str(folder): options for folder, options in options_of_folder.items()})
    script = home() / "source/convert_hf_to_gguf.py"
    _call(sys.executable, "-c", _CONVERT_EACH, script, jobs, pre_tokenizer, PYTHONPATH=path)


def last_logits(model, prompt, folder, *options):
    """llama.cpp's tokens for `prompt`, and its logits after them, with an FP32 cache."""
    exact = "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--ctx-size", 256, "--threads", 1
    run("llama-debug", "-m", model, "-p", prompt, "--save-logits", "--logits-output-dir", folder, *exact, *options)
    stem = Path(folder, f"llamacpp-{Path(model).stem}")
    return np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)


def quantise(source, file, kind, *options):
    run("llama-quantize", *options, source, file, kind)
    return file


def granite(kind="Q4_K_M"):
    """The real model as a GGUF file, in "BF16" or any type of `llama-quantize`. It is made once, and kept."""
    file = home() / f"granite-{kind}.gguf"
    draft = file.with_suffix(".draft")
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            if kind == "BF16":
                convert(snapshot_download(GRANITE, allow_patterns=["*.json", "*.txt", "*.safetensors"]), draft)
            else:
                quantise(granite("BF16"), draft, kind)
            draft.rename(file)
    return file
