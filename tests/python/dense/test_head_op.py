import pytest
import torch
from dense_support import differentiate, layer_of, linear_inputs, linear_reference
from reference import assert_close, assert_same_bits

from kt_kernel import _core
from kt_kernel.ops.dense._head import IGNORED, score_labels

VOCABULARY = 4133


def problem(tokens, rank=0, vocabulary=VOCABULARY):
    torch.manual_seed(0)
    labels = torch.randint(vocabulary, (tokens,)).masked_fill(torch.rand(tokens) < 0.2, IGNORED)
    labels[:2] = torch.tensor([0, vocabulary - 1])
    return linear_inputs(tokens, 40, vocabulary, rank, has_bias=True), labels


def ours(inputs, labels, trained, softmax=(), **options):
    def run(x, **parameters):
        return score_labels(x, layer_of(**parameters, **options), labels, *softmax).log_probability

    return differentiate(run, inputs, trained)


def exact_logits(softmax, **inputs):
    scale, cap = softmax
    logits = scale * linear_reference(**inputs)
    return cap * logits.tanh() if cap else logits


def exact(inputs, labels, trained, softmax):
    def run(**tensors):
        return -torch.nn.functional.cross_entropy(exact_logits(softmax, **tensors), labels, reduction="none")

    return differentiate(run, inputs, trained, torch.float64)


@pytest.mark.parametrize("softmax", [(0.7, 0.0), (0.4, 3.0)], ids=["scaled", "capped"])
@pytest.mark.parametrize("trained", [["x"], ["x", "weight", "bias", "a", "b"]], ids=["frozen", "trained"])
def test_log_probabilities_and_gradients_match_float64(tier, softmax, trained):
    inputs, labels = problem(50, rank=4)
    assert_close(ours(inputs, labels, trained, softmax), exact(inputs, labels, trained, softmax), 0.008)


@pytest.mark.parametrize("trained", [["x"], ["a", "b"], ["x", "weight", "bias"]])
def test_several_blocks_of_tokens_add_up(trained):
    inputs, labels = problem(2900, rank=4, vocabulary=70)
    found = ours(inputs, labels, trained)
    assert_close(found, exact(inputs, labels, trained, (1, 0)), 0.008)
    assert_same_bits(found, ours(inputs, labels, trained, threads=3))


@pytest.mark.parametrize("softmax", [(2.0, 0.0), (0.4, 3.0)], ids=["scaled", "capped"])
def test_an_fp32_head_has_fp32_accuracy_in_every_score(tier, softmax):
    inputs, labels = problem(30)
    inputs = {name: tensor if tensor is None else tensor.float() for name, tensor in inputs.items()}
    trained = ["x", "weight", "bias"]
    assert_close(
        ours(inputs, labels, trained, softmax, dtype=torch.float32), exact(inputs, labels, trained, softmax), 3e-4
    )

    x, counted = inputs.pop("x"), labels != IGNORED
    scores = score_labels(x, layer_of(**inputs, dtype=torch.float32), labels, *softmax)
    logits = exact_logits(softmax, x=x, **inputs).double()
    torch.testing.assert_close(
        scores.entropy.double(), torch.special.entr(logits.softmax(-1)).sum(-1) * counted, atol=1e-3, rtol=0
    )
    torch.testing.assert_close(scores.mean_logit.double(), logits.mean(-1) * counted, atol=1e-4, rtol=0)
    assert torch.equal(scores.best, logits.argmax(-1) * counted)


def test_ignored_tokens_cost_nothing_and_a_frozen_head_takes_two_products():
    inputs, _ = problem(64, vocabulary=128)
    inputs = inputs | {"x": inputs["x"].repeat(1, 8), "weight": inputs["weight"].repeat(1, 8)}
    _core.start_profile()
    found = ours(inputs, torch.tensor([3, *[IGNORED] * 7] * 8), ["x"])  # too few for integers, which repeat some rows
    stages, _ = _core.stop_profile()
    assert sum(stage[2] for stage in stages.values()) == 2 * (2 * 8 * 320 * 128)
    assert found["x"].any(-1).tolist() == [True, *[False] * 7] * 8
    assert not ours(inputs, torch.full((64,), IGNORED), ["x"])["x"].any()


@pytest.mark.parametrize("label", [-1, VOCABULARY])
def test_a_label_outside_the_vocabulary_is_refused(label):
    inputs, _ = problem(3)
    with pytest.raises(ValueError, match=f"label {label} is outside the vocabulary of {VOCABULARY}"):
        ours(inputs, torch.tensor([1, label, 2]), ["x"])


@pytest.mark.parametrize("is_frozen", [True, False])
def test_the_op_passes_torchs_own_checks(is_frozen):
    inputs, labels = problem(9, vocabulary=20)
    inputs["weight"].requires_grad_(not is_frozen)
    x = inputs.pop("x").requires_grad_()
    torch.library.opcheck(torch.ops.kt_moe.head, (x, *layer_of(**inputs), labels, 1.0, 0.0, is_frozen))
