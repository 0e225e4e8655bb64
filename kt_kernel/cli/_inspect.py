"""`kt-moe inspect`: what a model needs, from its config or its GGUF header alone."""

from argparse import Namespace

from kt_kernel import _core
from kt_kernel.base._printing import print_table, say, size
from kt_kernel.models._quiet import errors_only
from kt_kernel.models._recognition import meta_model
from kt_kernel.models._small_files import load_config
from kt_kernel.train._inspection import Estimate, module_rows


@errors_only()
def run(options: Namespace) -> int:
    model = meta_model(load_config(options.model), trust_remote_code=False)
    total = model.num_parameters()
    say("model", f"{options.model} ({type(model).__name__}, {total:,} parameters)")
    modules = [(*row, f"{parameters:,}") for *row, parameters in module_rows(model)]
    print_table(("module", "runs in", "count", "parameters"), modules, text_columns=2)

    need, free = Estimate(options.model, model, options.rank), _core.available_memory()
    say("kt-moe takes", f"{1 - need.sizing.dense_parameters / total:.1%} of the parameters")
    say("dense layers", f"{size(need.dense)} in {need.dtype_reason}")
    values = f"{need.adapter_values:,} values at rank {options.rank}"
    say("adapters", f"{size(need.adapters)} for {values}, with gradients and AdamW's state")
    say("free memory", size(free))
    if types := need.expert_types():
        say("expert types", ", ".join(f"{count} in {kind}" for kind, count in types.most_common()))

    rows: list[tuple[str, ...]] = []
    for name, experts in need.experts().items():
        to_train = experts + need.dense + need.adapters
        rows.append((name, *map(size, (experts, experts + need.dense, to_train)), "yes" if to_train <= free else "no"))
    print_table(("weights", "experts", "to load", "to train", "fits"), rows)

    rows = []
    for method, which, usual, lean in need.methods():
        fits = "yes" if usual.memory <= free else "in backward" if lean.memory <= free else "no"
        sizes = map(size, (usual.memory, lean.memory, usual.checkpoint))
        rows.append((method, which, f"{usual.trained:,}", *sizes, fits))
    header = ("method", "experts", "trained", "to train", "in backward", "a checkpoint", "fits")
    print_table(header, rows, text_columns=2)
    print("Activations come on top; they grow with the tokens in a batch.")
    return 0
