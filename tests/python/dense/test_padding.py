"""Positions on which no loss depends are not computed. The reference is the stock model in FP32."""

import pytest
import torch
import torch.nn.functional as F
from dense_support import BF16, adapted, model_of
from hf_support import relative_error
from tiny_models import SCANNED
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from trl.trainer import add_fused_lm_head

import kt_kernel
from kt_kernel.models._padding import ORIGINS
from kt_kernel.ops._selection import Selection

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # transformers 5.6 has no other name
TOKENS = torch.randint(3, 259, (3, 160), generator=torch.Generator().manual_seed(1))
PLACES = torch.arange(160)
RIGHT = torch.tensor([[160], [30], [9]]) > PLACES
LEFT = RIGHT.flip(1)


def batch(mask, labelled=None):
    """Under left padding the last pad has a label to predict."""
    labels = TOKENS.masked_fill(~(mask if labelled is None else labelled), -100)
    return {"input_ids": TOKENS, "attention_mask": mask.long(), "labels": labels, "use_cache": False}


def pair(family="qwen3_moe", **options):
    ours, stock = model_of(family, BF16, **options), model_of(family, torch.float32, None, **options)
    return adapted(ours), adapted(stock)


def step(model, loss_of):
    """The loss, the gradients, and the kernels' stages."""
    model.zero_grad()
    with kt_kernel.profile() as profile:
        (loss := loss_of(model.train())).backward()
    return loss, torch.cat([one.grad.flatten() for one in model.parameters() if one.requires_grad]), profile.stages


def assert_as_stock(ours, stock, loss_of):
    (loss, grads, stages), (stock_loss, stock_grads, _) = step(ours, loss_of), step(stock, loss_of)
    assert relative_error(loss, stock_loss) < 0.002
    assert relative_error(grads, stock_grads) < 0.04
    return stages


def rows_of_experts(model):
    """Gains the number of tokens of each call of the experts' kernels."""
    rows = []
    for experts in (module for module in model.modules() if hasattr(module, "stacks")):
        experts._compute = lambda x, *rest, compute=experts._compute: rows.append(len(x)) or compute(x, *rest)
    return rows


@pytest.mark.parametrize("mask", [RIGHT, LEFT], ids=["right", "left"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text"])
def test_padding_goes_through_no_expert_linear_layer_or_attention(family, mask):
    ours, stock = pair(family)
    rows = rows_of_experts(ours)
    stages = assert_as_stock(ours, stock, lambda model: model(**batch(mask)).loss)
    assert rows == [199 + 2 * (mask is LEFT)] * 2
    *_, whole = step(ours, lambda model: model(**batch(mask), output_hidden_states=True).loss)
    assert rows[2:] == [480] * 2
    # Padding on the left sees no key anyway.
    for stage in ["linear.backward"] + ["attention.forward", "attention.backward"] * (mask is RIGHT):
        assert stages[stage].flops < 0.8 * whole[stage].flops


@pytest.mark.parametrize("mask", [RIGHT, LEFT], ids=["right", "left"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_padded_positions_that_have_labels_are_computed(mask, implementation):
    ours, stock = pair()
    for model in (ours, stock):
        model.set_attn_implementation(implementation)
    assert_as_stock(ours, stock, lambda model: model(**batch(mask, (PLACES % 9 == 0).expand(3, -1))).loss)


@pytest.mark.parametrize("family", SCANNED)
def test_kda_and_mamba_skip_the_padding_on_both_sides_also_under_checkpointing(family):
    ours, stock = pair(family)
    ours.gradient_checkpointing_enable()
    rows, mask = rows_of_experts(ours), torch.stack([RIGHT[1], LEFT[1], (PLACES < 70) & (PLACES % 20 < 15)])
    assert "scan.backward" in assert_as_stock(ours, stock, lambda model: model(**batch(mask)).loss)
    assert set(rows) == {30 + 31 + 58}


@pytest.mark.skipif(not SCANNED, reason="older versions of Mamba-2 run stock")
def test_a_bias_on_mambas_input_carries_the_padding_into_the_tokens_after_it():
    ours, stock = pair("nemotron_h", use_bias=True)
    for model in (ours, stock):
        model.get_decoder().layers[0].mixer.in_proj.bias.data.fill_(2)
    rows = rows_of_experts(ours)
    assert_as_stock(ours, stock, lambda model: model(**batch(LEFT)).loss)
    assert rows == [480, 480]


def test_a_convolution_still_gets_the_padding_before_a_row_but_not_after_it():
    ours = model_of("lfm2_moe")
    rows = rows_of_experts(ours)
    for mask in (LEFT, RIGHT):
        ours(**batch(mask))
    assert rows == [480, 480, 199, 199]


def test_doras_identity_matrix_is_not_taken_for_a_batch_of_as_many_positions():
    model = kt_kernel.offload_experts(adapted(model_of("qwen3_moe", kernels=None), use_dora=True), threads=1)
    length = model.config.hidden_size // 2
    mask = PLACES[:length] < torch.tensor([[length // 2], [2]])
    inputs = {"input_ids": TOKENS[:2, :length], "attention_mask": mask.long(), "use_cache": False}
    queries, layer = [], model.get_base_model().model.layers[0]
    layer.self_attn.q_proj.register_forward_hook(lambda _, __, output: queries.append(output[mask]))
    for computes_all in (False, True):
        model(**inputs, output_hidden_states=computes_all)
    assert relative_error(*queries) < 0.005


def own_loss(model, inputs):
    labels = inputs.pop("labels")
    return F.cross_entropy(model(**inputs).logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def test_a_loss_outside_the_model_may_read_the_last_pad_but_no_other():
    ours, stock = pair()
    rows = rows_of_experts(ours)
    assert_as_stock(ours, stock, lambda model: own_loss(model, batch(LEFT)))
    assert rows == [201, 201]
    everything = batch(RIGHT, torch.ones_like(RIGHT))
    with pytest.raises(RuntimeError, match="the loss depends on padded positions"):
        own_loss(ours, dict(everything)).backward()
    assert_as_stock(ours, stock, lambda model: own_loss(model, everything | {"output_hidden_states": True}))


def test_the_routers_balancing_loss_is_stocks():
    ours, stock = pair(router_aux_loss_coef=1.0)
    assert_as_stock(ours, stock, lambda model: model(**batch(LEFT), output_router_logits=True).loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_repeat_leaves_out_the_padding_of_its_own_batch(reentrant):
    model = adapted(model_of("deepseek_v3"))
    model.enable_input_require_grads()

    def loss_of(model):
        return model(**batch(LEFT)).loss + model(**batch(RIGHT)).loss

    _, expected, _ = step(model, loss_of)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    _, grads, stages = step(model, loss_of)
    assert torch.equal(grads, expected)
    assert stages["forward.down"].calls == (8 if reentrant else 4)


def with_trls_head(family="qwen3_moe", **options):
    ours, stock = pair(family, **options)
    for model in (ours, stock):
        add_fused_lm_head(model.get_base_model())
    return ours, stock


@pytest.mark.parametrize("balances", [False, True])
def test_under_trls_head_the_last_layer_computes_only_the_positions_with_labels(balances):
    ours, stock = with_trls_head(router_aux_loss_coef=1.0)
    rows, inputs = rows_of_experts(ours), batch(RIGHT, RIGHT & (PLACES % 8 == 0))
    assert_as_stock(ours, stock, lambda model: model(**inputs, fused_lm_head=True, output_router_logits=balances).loss)
    assert rows == [199 if balances else 152 + 24 + 8, 19 + 3 + 1]


def test_a_last_layer_inside_a_wrapper_still_computes_the_keys_of_positions_without_labels():
    ours, stock = with_trls_head()
    layers = ours.get_base_model().model.layers
    layers[-1] = checkpoint_wrapper(layers[-1])
    inputs = batch(RIGHT, RIGHT & (PLACES % 8 == 0))
    assert_as_stock(ours, stock, lambda model: model(**inputs, fused_lm_head=True).loss)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_a_beginning_that_two_rows_share_is_computed_once(family):
    ours, stock = with_trls_head(family)
    rows, origins, tokens = rows_of_experts(ours), torch.arange(480).view(3, 160), TOKENS.clone()
    origins[1, :20], tokens[1, :20] = origins[0, :20], tokens[0, :20]
    inputs = batch(RIGHT, RIGHT & (PLACES >= 20)) | {"input_ids": tokens, "fused_lm_head": True}
    assert_as_stock(ours, stock, lambda model: model(**inputs, **{ORIGINS: origins} if model is ours else {}).loss)
    assert rows == [159 + 9, 140 + 9]


def with_one_prompt(length):
    """The first and the last row share `length` tokens, and the middle one half as many."""
    tokens = TOKENS.clone()
    tokens[2, :length], tokens[1, : length // 2] = tokens[0, :length], tokens[0, : length // 2]
    return tokens


def test_under_trls_head_the_answers_to_one_prompt_share_it_unless_there_is_dropout():
    ours, stock = with_trls_head()
    inputs = batch(PLACES.expand(3, -1) >= 0, (PLACES >= 100).expand(3, -1))
    rows, inputs = rows_of_experts(ours), inputs | {"input_ids": with_one_prompt(100), "fused_lm_head": True}
    assert_as_stock(ours, stock, lambda model: model(**inputs).loss)
    assert rows == [3 * 159 - 150, 3 * 60 - 1]
    ours.get_decoder().layers[0].self_attn.q_proj.lora_dropout["default"] = torch.nn.Dropout(0.1)
    step(ours, lambda model: model(**inputs).loss)
    assert rows[2:] == [3 * 159, 3 * 60]


def test_generate_computes_a_shared_prompt_once_and_fills_the_cache_of_every_row():
    (ours, stock), mask = pair(), (torch.tensor([[4], [0], [4]]) <= PLACES).long()
    rows, options = rows_of_experts(ours), {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    found = ours.eval().generate(input_ids=with_one_prompt(160), attention_mask=mask, max_new_tokens=3, **options)
    assert rows[:2] == [320] * 2
    with torch.no_grad():
        mask = F.pad(mask, (0, 2), value=1)
        expected = stock.eval()(found.sequences[:, :-1], mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert relative_error(torch.stack(found.logits, 1), expected[:, -3:]) < 0.03


def test_a_selection_moves_rows_and_their_gradients_as_indexing_does():
    needed = torch.tensor([[0, 1, 0, 1, 0], [1, 1, 1, 0, 1]]).bool()
    selection = Selection(needed, torch.tensor([[0, 1, 2, 3, 4], [0, 1, 7, 8, 9]]))
    x = torch.randn(10, 2, dtype=torch.float64, requires_grad=True)
    expected = x[[0, 1, 0, 3, 0, 0, 1, 7, 0, 9]].sin() * torch.tensor([1, 1, 0, 1, 0, 1, 1, 1, 0, 1])[:, None]
    assert selection.count == 5 and torch.equal(selection.apply(torch.sin, x), expected)
    assert torch.autograd.gradcheck(lambda x: selection.apply(torch.sin, x), x)
