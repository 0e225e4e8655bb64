"""Whole models in BF16 on our kernels, against stock transformers and PEFT in FP32.

So that rounding cannot tip a router, every token goes to every expert, or the routers repeat their choices.
"""

import copy
import inspect
import io
import weakref
from collections import Counter
from functools import partial

import peft
import pytest
import torch
import transformers
from dense_support import BATCHES, BF16, TOKENS, adapted, model_of, outcome, stages_of
from hf_support import relative_error, token_errors
from test_families import END_TO_END, FAMILIES, model_type, quick_only
from tiny_models import tiny_config
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

import kt_kernel

ALL_STAGES = {"linear.forward", "attention.forward", "attention.backward", "norm", "rotary", "loss"}
WINDOWED = {"gpt_oss": {"sliding_window": 9}, "mixtral": {"sliding_window": 70}}
QUICK = ["deepseek_v3", "gemma4", "gpt_oss", "granitemoe", "llama4", "qwen3_5_moe", "qwen3_moe"]


def errors_of(family, batch, **options):
    """Of the loss, the logits and the adapters' gradients: ours, and PyTorch's in the same dtype."""
    wanted = outcome(adapted(model_of(family, torch.float32, None, **options)), batch)
    found = [outcome(adapted(model_of(family, BF16, kernels, **options)), batch) for kernels in (True, False)]
    return [{name: relative_error(one[name], wanted[name]) for name in wanted} for one in found]


def assert_as_accurate_as_pytorch(ours, pytorch):
    assert ours["loss"] < max(0.003, 2 * pytorch["loss"])
    assert ours["logits"] < 1.5 * pytorch["logits"]
    assert ours["gradients"] < min(1.5 * pytorch["gradients"], 0.15)


@pytest.mark.parametrize("family", quick_only(QUICK, END_TO_END))
def test_a_family_is_as_accurate_as_in_pytorch(family):
    assert_as_accurate_as_pytorch(*errors_of(model_type(family), BATCHES["padded"]))


class SameChoices(TorchFunctionMode):
    """Routers and indexers choose what they chose in the first run, so that rounding cannot tip a near tie."""

    def __init__(self):
        super().__init__()
        self.choices, self.calls = {}, Counter()

    def __enter__(self):
        self.calls.clear()
        return super().__enter__()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not isinstance(result, torch.return_types.topk | torch.return_types.max):
            return result
        self.calls[kind := (function, args[0].shape)] += 1
        chosen = self.choices.setdefault((kind, self.calls[kind]), result.indices)
        return type(result)((args[0].gather(-1, chosen), chosen)) if chosen.dim() == args[0].dim() else result


# What a tiny model needs in order to run as a whole.
WHOLE = {
    "mimo_v2_flash": {"num_attention_heads": 4, "num_key_value_heads": 2},
    "phimoe": {"router_jitter_noise": 100.0},  # its router drops the scores below a threshold that depends on this
    "qwen3_omni_moe": {"vision_start_token_id": 0},
    "zaya": {"num_experts_per_tok": 1},
}
WHOLE_TEXT = {
    "glm4v_moe": ("glm4v_moe_text", {"hidden_size": 256}),
    "hy_v4_vl": ("hy_v4_vl_text", {"index_head_dim": 64}),
    "step3p7": ("step3p5", {"sliding_window": 9}),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(set(FAMILIES) - set(END_TO_END)))
def test_any_other_family_is_as_accurate_as_in_pytorch_on_every_token(family):
    @torch.no_grad()
    def outputs(dtype, kernels):
        model = model_of(model_type(family), dtype, kernels, **options)
        torch.manual_seed(0)  # A diffusion model draws its canvas.
        with same_choices:
            values = model(input_ids=TOKENS, attention_mask=mask, use_cache=False)[0].float()
        return values[mask.bool()] if values.shape[:2] == mask.shape else values

    options = WHOLE.get(family, {})
    if family in WHOLE_TEXT:
        options = {"text_config": tiny_config(WHOLE_TEXT[family][0], **WHOLE_TEXT[family][1]).to_dict()}
    same_choices, mask = SameChoices(), BATCHES["padded"]["attention_mask"]
    wanted = outputs(torch.float32, False)
    ours, pytorch = (token_errors(outputs(BF16, kernels), wanted) for kernels in (True, False))
    assert ours.mean() < 1.5 * pytorch.mean()
    assert ours.max() < 2 * pytorch.max()


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("family", WINDOWED)
def test_every_kind_of_mask_reaches_the_kernel_and_is_obeyed(family, batch):
    options = WINDOWED[family] | {"num_attention_heads": 4}
    if batch == "custom" and family == "gpt_oss":
        options |= {"layer_types": ["full_attention"] * 2}
    assert_as_accurate_as_pytorch(*errors_of(family, BATCHES[batch], **options))
    assert stages_of(adapted(model_of(family, **options)), BATCHES[batch]) >= ALL_STAGES


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe", "qwen3_5_moe_text", "qwen3_moe"])
def test_a_step_leaves_pytorch_no_bf16_product_and_makes_no_square_mask(family):
    model = adapted(model_of(family))
    with torch.profiler.profile(record_shapes=True) as profile:
        stages = stages_of(model, BATCHES["padded"])
    assert stages >= ALL_STAGES
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm", "aten::bmm")]
    assert not [event for event in products if "c10::BFloat16" in event.input_dtypes]
    square = [TOKENS.shape[1]] * 2
    made = [event for event in profile.events() if event.name in ("aten::bitwise_and", "aten::where", "aten::le")]
    assert not [event for event in made if any(shape[-2:] == square for shape in event.input_shapes)]


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "llama4_text"])
def test_no_mask_is_computed_wherever_a_family_makes_it(family):
    model, masks = model_of(family), []
    for layer in (module for module in model.modules() if type(module).__name__.endswith("Attention")):
        layer.register_forward_pre_hook(lambda _, __, named: masks.append(named["attention_mask"]), with_kwargs=True)
    model(**BATCHES["padded"], use_cache=False)
    assert masks and all(mask.contents.cached is None for mask in masks)


def test_the_option_turns_all_of_it_off_and_other_models_are_never_touched():
    stock = model_of("qwen3_moe", kernels=None)
    assert stages_of(adapted(model_of("qwen3_moe")), BATCHES["plain"]) >= ALL_STAGES
    assert not stages_of(adapted(model_of("qwen3_moe", kernels=False)), BATCHES["plain"]) & ALL_STAGES
    assert not stages_of(adapted(stock), BATCHES["plain"])
    with pytest.raises(ValueError, match="dense_kernels must be True or False"):
        kt_kernel.offload_experts(stock, dense_kernels="no")


def test_fp32_layers_keep_fp32_products_unless_under_autocast():
    model = adapted(model_of("qwen3_moe", torch.float32))
    assert stages_of(model, BATCHES["plain"]) & ALL_STAGES == {"norm", "rotary", "loss"}
    wanted = outcome(model, BATCHES["plain"])
    with torch.autocast("cpu", BF16):
        assert stages_of(model, BATCHES["plain"]) >= ALL_STAGES - {"rotary"}
        found = outcome(model, BATCHES["plain"])
    assert relative_error(found["gradients"], wanted["gradients"]) < 0.05


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_generation_with_a_cache_gives_the_tokens_that_stock_finds_best(family):
    prompt = {name: BATCHES["padded"][name][:1, :50] for name in ("input_ids", "attention_mask")}
    tokens = model_of(family).generate(**prompt, max_new_tokens=12, min_new_tokens=12, do_sample=False)
    mask = torch.nn.functional.pad(prompt["attention_mask"], (0, 12), value=1)
    with torch.no_grad():
        logits = model_of(family, torch.float32, None)(tokens, attention_mask=mask).logits[0, 49:-1]
    logits[:, 2] = -torch.inf  # the end, which `min_new_tokens` rules out
    assert (logits.max(-1).values - logits.gather(1, tokens[0, 50:, None])[:, 0]).max() < 0.05


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout_changes_no_bit(reentrant):
    model = adapted(model_of("gpt_oss"), lora_dropout=0.2)
    model.enable_input_require_grads()
    wanted = outcome(model, BATCHES["packed"])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert torch.equal(outcome(model, BATCHES["packed"])["gradients"], wanted["gradients"])


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_runs_its_own_weights_on_the_kernels(duplicate):
    model = model_of("qwen3_moe")
    twin, wanted = duplicate(model), model(TOKENS).logits
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() < 3:
                parameter.zero_()
    assert torch.equal(twin(TOKENS).logits, wanted)
    assert stages_of(adapted(twin), BATCHES["plain"]) >= ALL_STAGES


def test_modules_keep_their_names_kinds_hooks_and_tied_weights():
    model = model_of("qwen3_moe", kernels=None, tie_word_embeddings=True)
    kinds = {name: type(module) for name, module in model.named_modules() if ".experts" not in name}
    keys, signature, seen = list(model.state_dict()), inspect.signature(model.forward), []
    hook = model.model.norm.register_forward_hook(lambda *_: seen.append(True))
    assert kt_kernel.offload_experts(model, threads=1) is model
    for name, kind in kinds.items():
        assert isinstance(module := model.get_submodule(name), kind) and type(module).__name__ == kind.__name__
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (keys, signature)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model(TOKENS)
    hook.remove()
    model(TOKENS)
    assert seen == [True]


def test_modules_stay_the_same_objects_so_that_weak_references_to_them_live():
    model, seen = model_of("qwen3_moe", kernels=None), []
    before = {name: weakref.ref(module) for name, module in model.named_modules() if ".experts" not in name}
    model.lm_head.register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    kt_kernel.offload_experts(model, threads=1).load_state_dict(model.state_dict())
    assert all(model.get_submodule(name) is module() for name, module in before.items())
    assert seen == [model.lm_head]


def test_a_modules_class_builds_stock_modules_and_a_parametrization_can_still_be_removed():
    model = model_of("qwen3_moe", kernels=None)
    attention, kind = model.model.layers[0].self_attn, type(model.model.norm)
    parametrize.register_parametrization(attention.q_proj, "weight", torch.nn.Tanh())
    wanted = kt_kernel.offload_experts(model, threads=1)(TOKENS).logits
    parametrize.remove_parametrizations(attention.q_proj, "weight")
    assert torch.equal(model(TOKENS).logits, wanted)
    for layer, stock in ((type(attention.k_proj)(4, 4), torch.nn.Linear), (type(model.model.norm)(4), kind)):
        assert type(layer) is stock and layer(torch.ones(4)).shape == (4,)


def test_a_later_change_to_a_familys_rotary_function_is_obeyed(monkeypatch):
    ours, stock = model_of("qwen3_moe"), model_of("qwen3_moe", torch.float32, None)
    before = ours(TOKENS).logits
    monkeypatch.setattr(inspect.getmodule(stock), "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, -k))
    wanted = stock(TOKENS).logits
    assert relative_error(ours(TOKENS).logits, wanted) < 0.04 < relative_error(before, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("has_break", [False, True])
def test_a_model_compiles_and_attention_without_a_mask_stays_on_the_kernel(has_break):
    torch.compiler.reset()
    model = model_of("qwen3_moe", num_hidden_layers=1).requires_grad_(False)
    layer, x = model.model.layers[0].self_attn, model.model.embed_tokens(TOKENS)
    if has_break:
        layer.q_norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    compiled = partial(torch.compile, backend="eager", fullgraph=not has_break)
    assert relative_error(compiled(model)(TOKENS, use_cache=False).logits, model(TOKENS).logits) < 0.02
    inputs = x, model.model.rotary_emb(x, torch.arange(x.shape[1])[None]), None
    with kt_kernel.profile() as profile:
        found = compiled(layer)(*inputs)[0]
    assert {"linear.forward", "attention.forward", "norm"} <= set(profile.stages)
    assert relative_error(found, layer(*inputs)[0]) < 0.02


def test_attention_weights_and_attention_dropout_come_from_stock():
    assert len(model_of("gpt_oss")(TOKENS, output_attentions=True).attentions) == 2
    assert "attention.forward" not in stages_of(
        adapted(model_of("qwen3_moe", attention_dropout=0.1)), BATCHES["padded"]
    )


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}, {"use_rslora": True}], ids=str)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_lora_variants_follow_stock(settings):
    found, wanted = (
        outcome(adapted(model_of("qwen3_moe", dtype, kernels), **settings), BATCHES["plain"])
        for dtype, kernels in ((BF16, True), (torch.float32, None))
    )
    assert relative_error(found["gradients"], wanted["gradients"]) < 0.06


def test_adapters_can_be_disabled_stacked_merged_and_watched():
    base = model_of("qwen3_moe")(TOKENS).logits
    models = [
        adapted(model_of("qwen3_moe", dtype, kernels)) for dtype, kernels in ((BF16, True), (torch.float32, None))
    ]

    def assert_same():
        assert relative_error(*(model(TOKENS).logits for model in models)) < 0.04

    with models[0].disable_adapter():
        assert torch.equal(models[0](TOKENS).logits, base)
    for model in models:
        torch.manual_seed(0)
        model.add_adapter("second", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        model.base_model.set_adapter(["default", "second"])
    assert_same()
    for model in models:
        model.model.model.layers[0].self_attn.o_proj.lora_A["default"].register_forward_hook(lambda *io: -io[2])
    assert_same()
    for model in models:
        model.merge_adapter()
    assert_same()


def test_a_model_on_our_kernels_saves_a_stock_checkpoint(tmp_path):
    model_of("gpt_oss").save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert torch.equal(loaded(TOKENS).logits, model_of("gpt_oss", kernels=None)(TOKENS).logits)
