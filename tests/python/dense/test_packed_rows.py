"""Examples that share a row stay apart in models with recurrent layers. The reference runs each example alone."""

from itertools import product

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from dense_support import TOKENS, model_of
from hf_support import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import SCANNED, tiny_config, tiny_model, tiny_tokenizer

import kt_kernel

DELTA = ["qwen3_next", "qwen3_5_moe_text"]
# The tiny Granite has a state that is too narrow for the scan.
CARRYING = ["granitemoehybrid", "jamba", "lfm2_moe", "minimax", "zaya", "inkling_text"]
RECURRENT_PARTS = "linear_attn", "layers.0.self_attn", "layers.0.mixer", "mamba"
LENGTHS = [70, 1, 2, 17]
ALL_MARKS = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
MARKS = {
    "positions": ["position_ids"],
    "seq_idx": ["seq_idx"],
    "offsets": ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"],
    "all": ["position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"],
}


def examples_of(lengths, row=0):
    return [{"input_ids": ids.tolist()} for ids in TOKENS[row, : sum(lengths)].split(lengths)]


def packed(examples, marks):
    batch = ALL_MARKS(examples)
    return {name: batch[name] for name in ("input_ids", *MARKS[marks])}


def alone(model, examples):
    return torch.cat([model(torch.tensor([example["input_ids"]])).logits for example in examples], 1)


def gradients(model, logits):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    dense = [one for name, one in model.named_parameters() if any(part in name for part in RECURRENT_PARTS)]
    return torch.cat([one.flatten() for one in torch.autograd.grad((logits * weights).sum(), dense)])


@pytest.mark.parametrize(("family", "marks"), [*product(DELTA, MARKS), *product(SCANNED, ["positions"])])
def test_each_example_has_the_logits_and_gradients_that_stock_gives_it_alone(family, marks):
    ours, stock = (model_of(family, torch.float32, kernels) for kernels in (True, None))
    found, expected = ours(**packed(examples_of(LENGTHS), marks)).logits, alone(stock, examples_of(LENGTHS))
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.02
    assert relative_error(gradients(ours, found), gradients(stock, expected)) < 0.02


@settings(max_examples=10)
@given(st.lists(st.sets(st.integers(1, 39), max_size=4), min_size=2, max_size=2), st.booleans())
def test_rows_of_a_batch_may_be_cut_anywhere_also_where_the_layer_runs_stock(cuts, is_hooked):
    model = model_of("qwen3_next", torch.float32)
    if is_hooked:
        model.model.layers[0].linear_attn.norm.register_forward_hook(lambda *_: None)
    rows = [examples_of(torch.tensor([0, *sorted(at), 40]).diff().tolist(), row) for row, at in enumerate(cuts)]
    positions = torch.cat([packed(row, "positions")["position_ids"] for row in rows])
    with torch.no_grad():
        found = model(TOKENS[:, :40], torch.ones(2, 40, dtype=torch.long), positions).logits
        assert relative_error(found, torch.cat([alone(model, row) for row in rows])) < 0.003


def test_the_positions_of_padding_do_not_pass_for_examples():
    mask = torch.stack([torch.arange(90) >= 21, torch.arange(90) < 75]).long()
    batch = {
        "input_ids": TOKENS,
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).masked_fill(mask == 0, 1),
    }
    ours, stock = (model_of("qwen3_next", torch.float32, kernels)(**batch) for kernels in (True, None))
    assert relative_error(ours.logits[mask == 1], stock.logits[mask == 1]) < 0.01
    assert ours.past_key_values is not None


@pytest.mark.parametrize("marks", ["positions", "all"])
@pytest.mark.parametrize("family", ["qwen3_next", *CARRYING])
def test_layers_that_would_carry_state_along_the_row_refuse_it(family, marks):
    model = kt_kernel.offload_experts(tiny_model(family), threads=1, dense_kernels=family != "qwen3_next")
    with pytest.raises(ValueError, match="cannot keep the examples of a packed row apart"):
        model(**packed(examples_of(LENGTHS), marks))
    assert model(**packed(examples_of([30]), "positions"), use_cache=False).logits.shape[:2] == (1, 30)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa", "lara_mini"])
def test_other_layers_that_ignore_the_positions_get_marks_that_they_follow(family):
    model, examples = model_of(family, torch.float32), examples_of(LENGTHS)
    with torch.no_grad():
        assert relative_error(model(**packed(examples, "positions")).logits, alone(model, examples)) < 0.003


@pytest.mark.skipif(not SCANNED, reason="older versions of transformers lack them")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bailing_hybrid", {"head_dim": 16}),
        # With few heads, many of the indexer's scores would tie at zero.
        (
            "glm5_next_text",
            {"layer_types": ["linear_attention", "indexed_attention"], "index_topk": 16, "index_n_heads": 32},
        ),
    ],
)
def test_the_other_families_with_kda_keep_packed_examples_apart(family, options):
    model, examples = model_of(family, torch.float32, **options), examples_of([37, 1, 2, 50])
    with torch.no_grad():
        apart = torch.cat([model(torch.tensor([one["input_ids"]]), use_cache=False)[0] for one in examples], 1)
        assert relative_error(model(**packed(examples, "positions"))[0], apart) < 0.003


@pytest.mark.parametrize("marks", ["positions", "all"])
@pytest.mark.parametrize("family", ["ernie4_5_vl_moe", "glm4v_moe", "qwen3_vl_moe", "qwen3_5_moe"])
def test_models_that_take_pictures_keep_packed_texts_apart(family, marks):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2], "partial_rotary_factor": 0.5}
    text = tiny_config(f"{family}_text", **{"rope_parameters": rope} if family == "glm4v_moe" else {})
    model = kt_kernel.offload_experts(tiny_model(family, text_config=text.to_dict()), threads=1)
    with torch.no_grad():
        found = model(**packed(examples := examples_of(LENGTHS), marks), use_cache=False).logits
        assert relative_error(found, alone(model, examples)) < 0.003


def test_what_would_let_attention_join_the_examples_is_refused():
    model, batch = model_of("qwen3_next"), packed(examples_of(LENGTHS), "all")
    with pytest.raises(ValueError, match="under a padding mask"):
        model(**batch, attention_mask=(torch.arange(90) < 88).long()[None])
    with pytest.raises(ValueError, match="with a cache"):
        model(**batch, cache=transformers.DynamicCache(config=model.config))


@pytest.mark.parametrize("way", [{"packing": True}, {"padding_free": True, "max_length": None}], ids=str)
@pytest.mark.parametrize(
    "family", [DELTA[1], *(pytest.param(one, marks=pytest.mark.slow) for one in (DELTA[0], *SCANNED))]
)
def test_a_packed_step_of_trl_is_stocks_padded_step(family, way, tmp_path):
    def first_step(kernels, **options):
        options |= {"use_cpu": True, "bf16": False, "max_steps": 1, "logging_steps": 1, "save_strategy": "no"}
        arguments = trl.SFTConfig(tmp_path, report_to=[], disable_tqdm=True, router_aux_loss_coef=0.0, **options)
        data, model = Dataset.from_list(examples_of([9, 4, 6, 3, 8, 5])), model_of(family, torch.float32, kernels)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tiny_tokenizer())
        trainer.train()
        return [trainer.state.log_history[0][name] for name in ("loss", "grad_norm")]

    assert first_step(True, **way) == pytest.approx(first_step(None), rel=0.002)
