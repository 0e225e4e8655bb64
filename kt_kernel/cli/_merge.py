"""`kt-moe merge`: a checkpoint that needs no adapter."""

from argparse import Namespace
from pathlib import Path

import kt_kernel
from kt_kernel.base._printing import say, size
from kt_kernel.models._quiet import errors_only
from kt_kernel.train._folder import beside, locate_adapter


@errors_only()
def run(options: Namespace) -> int:
    adapter, revision = locate_adapter(options.adapter, options.model)
    output = Path(options.output or beside(adapter, "-merged"))
    kt_kernel.merge_checkpoint(adapter, output, base=options.model, revision=revision)
    say("merged", f"{output} ({size(sum(file.stat().st_size for file in output.iterdir()))})")
    return 0
