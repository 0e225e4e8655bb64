"""`kt-moe export`: an adapter in a server's layout, and the command that serves it."""

from argparse import Namespace
from pathlib import Path

import kt_kernel
from kt_kernel.base._printing import say, size
from kt_kernel.export._base import Base
from kt_kernel.export._servers import family_obstacle
from kt_kernel.models._quiet import errors_only
from kt_kernel.train._folder import export_place, locate_adapter
from kt_kernel.train._next_steps import say_command


@errors_only()
def run(options: Namespace) -> int:
    adapter, revision = locate_adapter(options.adapter, options.model)
    base = Base.of(adapter, options.model, revision)
    output = Path(options.output or export_place(adapter, options.to))
    rank = kt_kernel.export_adapter(adapter, output, options.to, base=base.name, revision=base.revision)
    say("base", base.name)
    files = [output] if output.is_file() else output.glob("adapter_*")
    say("exported", f"{output} ({size(sum(file.stat().st_size for file in files))})")
    if options.to == "gguf":
        model = base.name if base.checkpoint.gguf else "BASE.gguf"
        say_command("llama.cpp", "llama-server", "--model", model, "--lora", output)
        say("Ollama", "takes it after ADAPTER in a Modelfile, but for few models. For the rest, use kt-moe merge")
        return 0
    say("rank", f"the server must allow {rank}")
    lora = ["--enable-lora", "--max-lora-rank", str(rank)]
    served = [base.name, *(("--revision", base.revision) if base.revision else ())]
    if options.to == "vllm":
        say_command("vLLM", "vllm", "serve", *served, *lora, "--lora-modules", f"tuned={output}")
        if reason := family_obstacle("vllm", base.model.config.model_type):
            say("", f"This needs a later vLLM: {reason}")
        return 0
    # SGLang would make a shared expert one more routed expert, for which the adapter has no tensors.
    if any(".shared_expert" in name for name, _ in base.model.named_modules()):
        lora.append("--disable-shared-experts-fusion")
    server = "python", "-m", "sglang.launch_server", "--model-path"
    say_command("SGLang", *server, *served, *lora, "--lora-paths", f"tuned={output}")
    return 0
