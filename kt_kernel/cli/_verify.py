"""`kt-moe verify`: a model's logits on every tier, against stock transformers in FP32."""

from argparse import Namespace

from kt_kernel.base._printing import print_table, say
from kt_kernel.benchmark._verification import REFERENCE, STOCK_BF16, default_tolerance, differences, keep_layers
from kt_kernel.config import load_keywords
from kt_kernel.models._small_files import load_config, load_tokenizer


def run(options: Namespace) -> int:
    config, tokenizer = load_config(options.model), load_tokenizer(options.model, trust=options.trust_remote_code)
    if options.layers:
        keep_layers(config, options.layers)
    prompt = tokenizer(options.prompt, return_tensors="pt")["input_ids"]
    say("model", options.model + (f", first {options.layers} layers" if options.layers else ""))
    say("prompt", f"{options.prompt!r} ({prompt.numel()} tokens)")

    results = differences(options.model, config, prompt, load_keywords(options))
    tolerance = options.tolerance or default_tolerance([found.relative for found in results[STOCK_BF16].values()])
    rows, failed = [], []
    for engine, steps in results.items():
        for step, found in steps.items():
            verdict = "" if engine in (REFERENCE, STOCK_BF16) else found.verdict(tolerance)
            failed += [engine] * (verdict == "MISMATCH")
            errors = f"{found.largest:.4f}", f"{found.relative:.2%}", found.not_finite
            rows.append((engine, step, *errors, f"{found.token} {tokenizer.decode([found.token])!r}", verdict))
    print_table(("engine", "step", "max diff", "relative", "NaN/Inf", "next token", "verdict"), rows, text_columns=2)
    outcome = f"mismatch on {', '.join(dict.fromkeys(failed))}" if failed else "every tier agrees with stock FP32"
    say("result", f"{outcome} (tolerance {tolerance:.2%})")
    return 1 if failed else 0
