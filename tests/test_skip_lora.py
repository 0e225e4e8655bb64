"""The three backward rules of KTMoEWrapper against float64 autograd. Runs under pytest, or as a script."""

import argparse
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent / "python"))

from reference import CONTRACT, Case, relative_errors

RULES = {
    "exact": {},  # The true gradient is the default.
    "contract": {"exact_backward": False},
    "skip": {"method": "AMXBF16_SFT_SkipLoRA"},
}


def errors_of(rule, tp_count, judged_as=None):
    case = Case(experts=8, hidden=256, intermediate=512, tokens=32, rank=8)
    wrapper = case.wrapper(threadpool_count=tp_count, **RULES[rule])
    output = wrapper.forward(*case.batch)
    grad_input, grads = wrapper.backward(case.grad_output)
    assert len(grads) == 6
    return relative_errors(({"output": output, "grad_input": grad_input, **grads}, case.oracle(judged_as or rule)))


@pytest.mark.parametrize("tp_count", [1, 2, 4])
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_matches_its_reference(rule, tp_count):
    assert all(error <= CONTRACT for error in errors_of(rule, tp_count).values())


@pytest.mark.parametrize(("rule", "other"), [("exact", "contract"), ("contract", "skip"), ("skip", "exact")])
def test_the_tolerance_tells_the_rules_apart(rule, other):
    assert errors_of(rule, 1, judged_as=other)["grad_input"] > 20 * CONTRACT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp-count", type=int, default=1, help="pools")
    parser.add_argument("--threshold", type=float, default=CONTRACT, help="largest relative L2 error")
    args = parser.parse_args()
    verdicts = []
    for rule in RULES:
        for name, error in errors_of(rule, args.tp_count).items():
            verdicts.append(error <= args.threshold)
            print(f"{'ok' if verdicts[-1] else 'FAILED':<7}{rule:<10}{name:<18}{error:.2e}")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
