"""The loss without the logits, and the logits for whoever reads them all the same."""

import copy
import io

import pytest
import torch
from dense_support import BATCHES, BF16, TOKENS, adapted, model_of
from hf_support import relative_error

import kt_kernel

LABELS = BATCHES["padded"]["labels"]
HEADS = {
    "frozen": {},
    "adapted": {"target_modules": ["q_proj", "lm_head"]},
    "trained": {"modules_to_save": ["lm_head"]},
}
FAMILIES = {
    "qwen3_moe": {},
    "granitemoe": {"logits_scaling": 0.5, "tie_word_embeddings": True},
    "gemma4_text": {"final_logit_softcapping": 2.0},
}


def gradients(model, loss):
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])]
    )


def loss_of(logits):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), LABELS[:, 1:].flatten())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_is_that_of_the_logits_with_the_same_gradients_by_either_way(family, head):
    model = adapted(model_of(family, **FAMILIES[family]), **HEADS[head])
    wanted = loss_of(logits := model(TOKENS).logits)
    output = model(TOKENS, labels=LABELS)
    assert output.logits.contents.cached is None
    assert abs(output.loss / wanted - 1) < 1e-3
    exact = gradients(model, wanted)
    assert relative_error(gradients(model, output.loss), exact) < 0.02

    read = model(TOKENS, labels=LABELS).logits
    assert torch.equal(read, logits)
    assert relative_error(gradients(model, loss_of(read)), exact) < 0.005


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(300)},
        {"shift_labels": LABELS},
        {"ignore_index": 5},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_losss_options_mean_what_they_mean_to_stock(dtype, options):
    labels = LABELS.where(LABELS >= 0, options.get("ignore_index", -100))
    ours, stock = (model_of("qwen3_moe", dtype, kernels)(TOKENS, labels=labels, **options) for kernels in (True, False))
    assert abs(ours.loss / stock.loss - 1) < 2e-3


def test_a_trained_tied_embedding_gets_both_its_gradients():
    models = [model_of("qwen3_moe", torch.float32, kernels, tie_word_embeddings=True) for kernels in (True, False)]
    found, wanted = (torch.autograd.grad(m(TOKENS, labels=LABELS).loss, m.lm_head.weight)[0] for m in models)
    assert relative_error(found, wanted) < 0.005


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: torch.from_numpy(logits.detach().float().numpy()),
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: torch.from_dlpack(logits.detach()),
        lambda logits: copy.deepcopy(logits.detach()),
        lambda logits: torch.cat([logits[:1], logits[1:]]),
        saved_and_loaded,
    ],
)
def test_any_way_of_reading_gives_the_logits(read):
    model = model_of("qwen3_moe")
    assert torch.equal(read(model(TOKENS, labels=LABELS).logits).float(), model(TOKENS).logits.float())


def test_a_write_reaches_aliases_and_not_copies():
    model = model_of("qwen3_moe")
    with torch.no_grad():
        logits = model(TOKENS, labels=LABELS).logits
        alias, widened = logits.detach(), logits.float()
        logits[0] = 0
    assert not alias[0].any()
    assert torch.equal(widened, model(TOKENS).logits.float())


@pytest.mark.parametrize("head", HEADS)
def test_logits_read_after_the_optimizers_step_are_those_of_the_call(head):
    model = adapted(model_of("qwen3_moe"), **HEADS[head])
    wanted, output = model(TOKENS).logits, model(TOKENS, labels=LABELS)
    output.loss.backward()
    torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1, fused=True).step()
    assert torch.equal(output.logits, wanted)


def test_logits_whose_frozen_head_has_changed_are_refused():
    model = adapted(model_of("qwen3_moe"), **HEADS["adapted"])
    output = model(TOKENS, labels=LABELS)
    model.merge_adapter()
    with pytest.raises(RuntimeError, match="frozen weights have changed"):
        output.logits.sum()


def test_a_hook_on_the_head_or_another_loss_function_gets_plain_logits():
    hooked, other = model_of("qwen3_moe"), model_of("qwen3_moe")
    hooked.lm_head.register_forward_hook(lambda *_: None)
    other.loss_function = lambda logits, *_, **__: logits.sum()
    assert [type(model(TOKENS, labels=LABELS).logits) for model in (hooked, other)] == [torch.Tensor] * 2


def test_the_head_multiplies_only_the_tokens_that_carry_loss():
    model, flops = adapted(model_of("qwen3_moe", hidden_size=64, vocab_size=320)), []
    for labels in (TOKENS, TOKENS.masked_fill(torch.arange(TOKENS.shape[1]) <= 50, -100)):
        with kt_kernel.profile() as profile:
            model(TOKENS, labels=labels).loss.backward()
        flops.append(profile.flops)
    assert flops[0] - flops[1] == 2 * (2 * len(TOKENS) * 50 * 64 * 320)
