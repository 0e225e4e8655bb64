"""`kt-moe merge`: a checkpoint that needs no adapter."""

from argparse import Namespace
from pathlib import Path

import kt_kernel
from kt_kernel.cli._adapters import beside, locate
from kt_kernel.cli._report import say, size
from kt_kernel.hf._quiet import errors_only


@errors_only()
def run(options: Namespace) -> int:
    adapter, revision = locate(options.adapter, options.model)
    output = Path(options.output or beside(adapter, "-merged"))
    kt_kernel.merge_checkpoint(adapter, output, base=options.model, revision=revision)
    say("merged", f"{output} ({size(sum(file.stat().st_size for file in output.iterdir()))})")
    return 0
