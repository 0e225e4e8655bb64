"""`kt-moe export`: an adapter in a server's layout, and the command that serves it."""

from argparse import Namespace
from pathlib import Path

import kt_kernel
from kt_kernel.cli._adapters import beside, locate, say_command
from kt_kernel.cli._report import say, size
from kt_kernel.formats.gguf._file import is_gguf
from kt_kernel.hf.export._base import Base


def run(options: Namespace) -> int:
    adapter, revision = locate(options.adapter, options.model)
    base = Base.of(adapter, options.model, revision)
    output = Path(options.output or beside(adapter, ".gguf" if options.to == "gguf" else f"-{options.to}"))
    rank = kt_kernel.export_adapter(adapter, output, options.to, base=base.name, revision=base.revision)
    say("base", base.name)
    files = [output] if output.is_file() else output.glob("adapter_*")
    say("exported", f"{output} ({size(sum(file.stat().st_size for file in files))})")
    if options.to == "gguf":
        model = base.name if is_gguf(base.name) else "BASE.gguf"
        say_command("llama.cpp", "llama-server", "--model", model, "--lora", output)
        say("Ollama", "takes it after ADAPTER in a Modelfile, but for few models. For the rest, use kt-moe merge")
        return 0
    say("rank", f"the server must allow {rank}")
    lora = "--enable-lora", "--max-lora-rank", rank
    if options.to == "vllm":
        say_command("vLLM", "vllm", "serve", base.name, *lora, "--lora-modules", f"tuned={output}")
    else:
        server = "python", "-m", "sglang.launch_server", "--model-path", base.name
        say_command("SGLang", *server, *lora, "--lora-paths", f"tuned={output}")
    return 0
