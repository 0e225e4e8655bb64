"""`kt-moe verify`: a model's logits on every tier, against stock transformers in FP32; or its experts on a device."""

from argparse import Namespace

from torch import Tensor
from transformers import PreTrainedConfig

import kt_kernel
from kt_kernel.base._printing import print_table, say
from kt_kernel.benchmark._device import CHECKED, describe, layer_errors, open_device
from kt_kernel.benchmark._verification import REFERENCE, STOCK_BF16, default_tolerance, differences, keep_layers
from kt_kernel.config import load_keywords
from kt_kernel.models._small_files import load_config, load_tokenizer

_DEVICE_TOLERANCE = 0.01


def _on_device(options: Namespace, config: PreTrainedConfig, prompt: Tensor) -> int:
    say("device", describe(device := open_device(options.device)))
    model = kt_kernel.from_pretrained(options.model, config=config, **load_keywords(options))
    rows, failed = [], 0
    for name, (cpu, found) in layer_errors(model, prompt, device).items():
        limits = (options.tolerance or max(_DEVICE_TOLERANCE, 2 * error) for error in cpu)
        agrees = all(error <= limit for error, limit in zip(found, limits, strict=True))
        failed += not agrees
        rows.append((name, *(f"{error:.2%}" for error in (*found, max(cpu))), "ok" if agrees else "MISMATCH"))
    print_table(("layer", *CHECKED, "CPU's worst", "verdict"), rows)
    say("result", f"mismatch in {failed} layers" if failed else f"every layer agrees with float64 on {device}")
    return 1 if failed else 0


def run(options: Namespace) -> int:
    config, tokenizer = load_config(options.model), load_tokenizer(options.model, trust=options.trust_remote_code)
    if options.layers:
        keep_layers(config, options.layers)
    prompt = tokenizer(options.prompt, return_tensors="pt")["input_ids"]
    say("model", options.model + (f", first {options.layers} layers" if options.layers else ""))
    say("prompt", f"{options.prompt!r} ({prompt.numel()} tokens)")
    if options.device:
        return _on_device(options, config, prompt)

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
