"""The families with an indexer, compressed keys or hyper-connections, in BF16 against stock transformers in FP32.

Every indexer here drops most keys. Rounding tips some near ties, so where results are compared closely, the stock model
is made to take our indexers' choices, and the choices are compared by themselves.
"""

import copy
import io

import peft
import pytest
import torch
import trl
from datasets import Dataset
from dense_support import BATCHES, BF16, TOKENS, model_of, normal, outcome, stages_of
from hf_support import randomise_adapters, relative_error, token_errors
from safetensors.torch import load_file
from test_packed_rows import LENGTHS, alone, examples_of, packed
from tiny_models import EXPERTS, SPARSE, tiny_model, tiny_tokenizer

import kt_kernel
from kt_kernel.checkpoint._open import open_checkpoint
from kt_kernel.config import LoadOptions
from kt_kernel.models import _dense_weights
from kt_kernel.models._saving import skeleton_of
from kt_kernel.models.dense._modules import KernelModule, stock_class

STREAMED = ["deepseek_v4", "qwen4_moe_text"]
slow = pytest.mark.slow
FAMILIES = [pytest.param(family, marks=[slow] * (family == "deepseek_v32")) for family in SPARSE]


def sparse_model(family, dtype=BF16, kernels=True):
    return model_of(family, dtype, kernels, **SPARSE[family])


def adapted(model):
    """LoRA on every linear layer of the decoder layers."""
    linear = [name for name, module in model.named_modules() if stock_class(module) is torch.nn.Linear]
    config = peft.LoraConfig(r=3, lora_alpha=1, target_modules=[name for name in linear if ".layers." in name])
    return randomise_adapters(peft.get_peft_model(model, config), only=".weight")


def indexers_of(model):
    return {name: module for name, module in model.named_modules() if name.endswith("indexer")}


def noting_choices(model, forced=None):
    """Each indexer's last choice, by its name. The layer goes on with the `forced` one."""
    choices = {}
    for name, indexer in indexers_of(model).items():

        def note(_, __, indices, name=name):
            choices[name] = indices
            return forced and forced[name]

        indexer.register_forward_hook(note)
    return choices


def as_flags(indices):
    return (indices[..., None] == torch.arange(TOKENS.shape[1])).any(2)


def adapter_gradients(model):
    return {name: one.grad for name, one in model.named_parameters() if one.grad is not None}


@pytest.mark.parametrize("batch", ["padded", pytest.param("plain", marks=slow), pytest.param("holes", marks=slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_choices_and_every_adapters_gradient_are_as_accurate_as_in_pytorch(family, batch):
    ours, stock, pytorch = (
        adapted(sparse_model(family, *how)) for how in ((BF16, True), (torch.float32, None), (BF16, False))
    )
    choices = noting_choices(ours)
    stocks_choices, _ = (noting_choices(model, choices) for model in (stock, pytorch))
    found, wanted, usual = (outcome(model, BATCHES[batch]) for model in (ours, stock, pytorch))
    for name in ("logits", "gradients"):
        assert relative_error(found[name], wanted[name]) < 1.5 * relative_error(usual[name], wanted[name])
    found, wanted, usual = map(adapter_gradients, (ours, stock, pytorch))
    assert found.keys() == wanted.keys()
    errors = [{name: relative_error(one[name], wanted[name]) for name in wanted} for one in (found, usual)]
    assert not {name: error for name, error in errors[0].items() if error > max(2 * errors[1][name], 0.1)}

    assert choices
    for name, indices in choices.items():
        chosen, best = as_flags(indices), as_flags(stocks_choices[name])
        assert torch.equal(chosen.sum(-1), best.sum(-1)) and chosen.sum(-1).max() < 30
        assert (chosen & best).sum() > 0.97 * best.sum()


@slow
@pytest.mark.parametrize("family", SPARSE)
def test_a_step_leaves_pytorch_no_large_product_and_no_score_of_a_key(family):
    model = adapted(sparse_model(family))
    with torch.profiler.profile(record_shapes=True) as profile:
        stages = stages_of(model, BATCHES["padded"])
    assert stages >= {"indexer", "attention.forward", "attention.backward", "rotary"}
    assert ("streams" in stages) == (family in STREAMED) and ("pooling" in stages) == (family == "deepseek_v4")
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm", "aten::bmm")]
    assert all(EXPERTS in event.input_shapes[1] for event in products)  # Some routers ask for FP32.
    over_keys = {"aten::topk", "aten::scatter_", "aten::relu", "aten::_softmax"}
    shapes = [event.input_shapes[0] for event in profile.events() if event.name in over_keys]
    assert not [shape for shape in shapes if TOKENS.shape[1] in shape[:-1] and shape[-1] > 20]


@slow
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", SPARSE)
def test_checkpointing_changes_no_bit(family, reentrant):
    model = adapted(sparse_model(family))
    model.enable_input_require_grads()
    wanted = outcome(model, BATCHES["padded"])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert torch.equal(outcome(model, BATCHES["padded"])["gradients"], wanted["gradients"])


@slow
@pytest.mark.parametrize("family", STREAMED)
def test_a_full_fine_tune_has_the_gradient_of_every_dense_weight(family):
    ours, stock = sparse_model(family), sparse_model(family, torch.float32, None)
    choices = noting_choices(ours)
    outcome(ours, BATCHES["padded"])
    noting_choices(stock, choices)
    outcome(stock, BATCHES["padded"])
    found, wanted = adapter_gradients(ours), adapter_gradients(stock)
    errors = {name: relative_error(found[name], grad) for name, grad in wanted.items() if ".experts." not in name}
    assert not {name: error for name, error in errors.items() if error > 0.25 and wanted[name].norm() > 1e-5}


@slow
@pytest.mark.parametrize("family", SPARSE)
def test_generation_with_a_cache_gives_the_tokens_that_stock_finds_best(family):
    options = {name: BATCHES["padded"][name][:, :70] for name in ("input_ids", "attention_mask")}
    options |= {"max_new_tokens": 12, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    ours, stock, choices = sparse_model(family), sparse_model(family, torch.float32, None), []
    for mine, theirs in zip(indexers_of(ours).values(), indexers_of(stock).values(), strict=True):
        mine.register_forward_hook(lambda _, __, indices: choices.append(indices))
        theirs.register_forward_hook(lambda *_: choices.pop(0))
    tokens = ours.generate(**options).sequences
    followed = stock.generate(**options, prefix_allowed_tokens_fn=lambda row, ids: [int(tokens[row, len(ids)])])
    logits = torch.stack(followed.logits, 1)
    assert (logits.amax(-1) - logits.gather(2, tokens[:, 70:, None])[..., 0]).max() < 0.05


@pytest.mark.parametrize("dtype", [BF16, pytest.param(torch.float32, marks=slow)], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_example_of_a_packed_row_has_the_logits_that_it_has_alone(family, dtype):
    model, examples = sparse_model(family, dtype), examples_of([*LENGTHS[1:], LENGTHS[0]])
    with torch.no_grad():
        errors = token_errors(model(**packed(examples, "positions")).logits.float(), alone(model, examples).float())
    assert errors.quantile(0.9) < 0.03 and errors[:20].max() < 0.05


@slow
@pytest.mark.parametrize("family", SPARSE)
def test_a_packed_step_of_trl_is_the_padded_step(family, tmp_path):
    def first_step(**options):
        options |= {"use_cpu": True, "bf16": True, "max_steps": 1, "logging_steps": 1, "save_strategy": "no"}
        arguments = trl.SFTConfig(tmp_path, report_to=[], disable_tqdm=True, router_aux_loss_coef=0.0, **options)
        data, model = Dataset.from_list(examples_of([9, 41, 3, 37])), adapted(sparse_model(family))
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tiny_tokenizer())
        trainer.train()
        return [trainer.state.log_history[0][name] for name in ("loss", "grad_norm")]

    found, wanted = first_step(packing=True, max_length=48), first_step()  # two rows, which TRL joins
    assert found[0] == pytest.approx(wanted[0], rel=0.002) and found[1] == pytest.approx(wanted[1], rel=0.03)


def test_compressed_keys_refuse_a_packed_row_where_the_compressor_is_stocks_or_rows_are_several():
    batch = packed(examples_of(LENGTHS), "positions")
    with pytest.raises(ValueError, match="its layers carry state along the row"):
        sparse_model("deepseek_v4", kernels=False)(**batch)
    with pytest.raises(ValueError, match="use a batch size of 1"):
        sparse_model("deepseek_v4")(**{name: one.repeat(2, 1) for name, one in batch.items()})


@slow
@pytest.mark.parametrize("family", SPARSE)
def test_attention_that_falls_back_to_pytorch_gets_the_same_keys(family):
    model = sparse_model(family)
    batch = {name: BATCHES["padded"][name] for name in ("input_ids", "attention_mask")}
    with torch.no_grad():
        wanted = model(**batch).logits[batch["attention_mask"].bool()]
        model.set_attn_implementation("eager")
        found = model(**batch, output_attentions=True)
    assert found.attentions[-1].shape[2] == TOKENS.shape[1]
    assert token_errors(found.logits[batch["attention_mask"].bool()].float(), wanted.float()).quantile(0.8) < 0.04


@slow
def test_a_model_with_an_indexer_and_streams_compiles():
    torch.compiler.reset()
    model = sparse_model("qwen4_moe_text").requires_grad_(False)
    found, wanted = (run(TOKENS, use_cache=False).logits for run in (torch.compile(model, backend="eager"), model))
    assert token_errors(found.float(), wanted.float()).quantile(0.8) < 0.05


@slow
@pytest.mark.parametrize("family", STREAMED)
def test_a_model_can_be_copied_pickled_and_run_in_inference_mode(family):
    model = sparse_model(family)
    torch.save(model, file := io.BytesIO())
    wanted = model(TOKENS).logits
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        with torch.inference_mode():
            assert torch.equal(twin(TOKENS).logits, wanted)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("deepseek_v4", "layers.0.attn_hc"),
        ("deepseek_v4", "hc_head"),
        ("deepseek_v4", "layers.0.self_attn.o_a_proj"),
        ("deepseek_v4", "layers.0.mlp.shared_experts"),
        ("qwen4_moe_text", "hyper_connection_mixer"),
    ],
)
def test_a_module_that_computes_something_else_is_not_recognised(family, name):
    ours = sparse_model(family).model.get_submodule(name)
    assert isinstance(ours, KernelModule)

    class Other(ours.stock_class):
        def forward(self, x):
            results = super().forward(x)
            return 1.1 * results if isinstance(results, torch.Tensor) else (results[0], results[1].mT, results[2])

    (other := copy.copy(ours)).__class__ = Other
    assert not ours.mixin.recognises(other)


@pytest.mark.parametrize("budget", [256, pytest.param(64, marks=slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_indexer_that_drops_no_key_leaves_its_layers_out_and_gives_the_same_lists(family, budget):
    name = "indexer_budget" if family.startswith("qwen4") else "index_topk"
    drops = budget * (4 if family == "deepseek_v4" else 1) < 159
    model = model_of(family, **SPARSE[family] | {name: budget}).requires_grad_(False)
    batch = {name: BATCHES["padded"][name].repeat(1, 2) for name in ("input_ids", "attention_mask")}
    choices, results = noting_choices(model), []
    for _ in range(2):
        with kt_kernel.profile() as profile:
            model(**batch, use_cache=False)
        results.append((dict(choices), profile.stages["linear.forward"].flops))
        for indexer in indexers_of(model).values():
            next(indexer.children()).register_forward_hook(lambda *_: None)
    (found, flops), (wanted, all_flops) = results
    assert found and all(torch.equal(found[name], wanted[name]) for name in wanted)
    assert (flops < all_flops) == (not drops)


@pytest.mark.parametrize("is_disabled", [False, True])
def test_the_layers_that_read_the_streams_are_joined_unless_one_has_a_hook(is_disabled):
    model = adapted(sparse_model("qwen4_moe_text"))
    module = model.base_model.model.model.layers[0].attn_hyper_connection
    if is_disabled:
        model.base_model.disable_adapter_layers()
    streams, results = normal(2, 9, module.hc_count * module.hidden_size), []
    for _ in range(2):
        with kt_kernel.profile() as profile:
            read, _, weights = module(streams)
        results.append((torch.cat([read, weights], -1), profile.stages["linear.forward"].calls))
        module.block_inject_weight.register_forward_hook(lambda *_: None)
    assert [calls for _, calls in results] == [2, 3] and relative_error(results[0][0], results[1][0]) < 0.005


def test_latent_keys_are_stocks_and_lie_in_the_order_of_the_tokens():
    layer = sparse_model("glm_moe_dsa").model.layers[0].self_attn
    inputs = normal(2, 1, 9, layer.kv_lora_rank), normal(2, 1, 9, layer.qk_rope_head_dim)
    found, wanted = layer.expand_kv(*inputs), layer.stock_class.expand_kv(layer, *inputs)
    assert all(map(torch.equal, found, wanted)) and found[0].transpose(1, 2).is_contiguous()


def test_hyper_connections_of_another_kind_stay_in_pytorch():
    model = model_of("hy_v4").model
    assert not [one for one in model.modules() if isinstance(one, KernelModule) and one.part == "hyper-connection"]


@slow
def test_a_table_of_ngrams_in_parts_stays_in_its_files(tmp_path, monkeypatch):
    settings = SPARSE["qwen4_moe_text"] | {"split_ngram_parts": 16, "num_experts_per_tok": EXPERTS}
    stock = tiny_model("qwen4_moe_text", dtype=BF16, **settings)
    stock.save_pretrained(tmp_path / "a", max_shard_size="4KB")
    name = "model.layers.0.ple.ple_embedding.ngram_embedding"
    table = stock.get_submodule(name).weight
    in_memory = kt_kernel.from_pretrained(tmp_path / "a", threads=1).requires_grad_(False)
    assert type(weight := in_memory.get_submodule(name).weight) is torch.nn.Parameter and torch.equal(weight, table)

    monkeypatch.setattr(_dense_weights, "_LEAST_BYTES_IN_FILE", 0)
    model = kt_kernel.from_pretrained(tmp_path / "a", threads=1).requires_grad_(False)
    assert torch.equal(model(TOKENS).logits, in_memory(TOKENS).logits)
    embedding = model.get_submodule(name)
    assert str(embedding.weight.source) == "in its file"
    assert torch.equal(embedding(torch.arange(len(table)).flip(0)), table.flip(0))
    counted = _dense_weights.dense_bytes(open_checkpoint(tmp_path / "a"), skeleton_of(model), LoadOptions(), BF16)
    assert counted[f"{name}.weight"] == 0

    model.save_pretrained(tmp_path / "b")
    saved = [key for file in (tmp_path / "b").glob("*.safetensors") for key in load_file(file)]
    assert sum(".ngram_embedding.shard_" in key for key in saved) == 16
    assert torch.equal(type(stock).from_pretrained(tmp_path / "b").get_submodule(name).weight, table)
