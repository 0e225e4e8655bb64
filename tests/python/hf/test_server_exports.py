"""The layouts for vLLM and SGLang, and what no server can hold. test_llama_cpp.py has GGUF adapters really loaded.

Neither server runs here. The reference reads an export as their loaders do, by its names, `r` and `lora_alpha` alone,
and adds each product to the published checkpoint's tensor of that name.
"""

import json
import re

import gguf
import pytest
import torch
from hf_support import adapted, assert_same_logits, edit_tensors, logits, lora_config, randomise_adapters
from published import write_published
from safetensors.torch import load_file
from tiny_models import EXPERTS, write_complete_checkpoint
from transformers import AutoModelForCausalLM

import kt_kernel

DELTA_NET = ["in_proj_qkv", "out_proj"]


def read(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    assert not any(config[key] for key in ("use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save"))
    tensors = load_file(folder / "adapter_model.safetensors")
    products = {}
    for key in tensors:
        module, factor = re.fullmatch(r"base_model\.model\.(.*)\.lora_([AB])\.weight", key).groups()
        a, b = (tensors[key.replace(f"lora_{factor}", f"lora_{letter}")] for letter in "AB")
        if re.search(r"experts(\.base_layer)?$", module):
            a, b = a.view(EXPERTS, config["r"], -1), b.view(-1, config["r"], EXPERTS).permute(2, 0, 1)
        assert a.shape[-2] == config["r"]
        products[module] = config["lora_alpha"] / config["r"] * b @ a
    return config, products


def add_to_expert(weights, module, expert, leaf, product):
    """In a checkpoint that stores its experts one by one, as Granite does, or as gpt-oss does."""
    if (name := f"{module}.{expert}.{leaf}.weight") in weights:
        weights[name] += product
    elif "block_sparse_moe" in module:
        stack = weights[
            module.replace("experts", "output_linear" if leaf == "down_proj" else "input_linear") + ".weight"
        ]
        (stack[expert] if leaf == "down_proj" else stack[expert].chunk(2)[leaf == "up_proj"]).add_(product)
    elif leaf == "down_proj":
        weights[f"{module}.down_proj"][expert] += product.T
    else:
        weights[f"{module}.gate_up_proj"][expert, :, int(leaf == "up_proj") :: 2] += product.T


def served_logits(checkpoint, products):
    def add(weights):
        for module, product in products.items():
            if match := re.fullmatch(r"(.*experts)\.(\d+)\.(\w+)", module):
                add_to_expert(weights, match[1], int(match[2]), match[3], product)
            elif match := re.fullmatch(r"(.*experts)(\.base_layer)?", module):
                for expert, matrix in enumerate(product):
                    halves = (
                        (matrix[0::2], matrix[1::2]) if f"{match[1]}.down_proj_bias" in weights else matrix.chunk(2)
                    )
                    parts = zip(["gate_proj", "up_proj"], halves, strict=True) if match[2] else [("down_proj", matrix)]
                    for leaf, part in parts:
                        add_to_expert(weights, match[1], expert, leaf, part)
            elif module.endswith("in_proj_q"):
                weights[f"{module}kv.weight"] += torch.cat([products[module[:-1] + letter] for letter in "qkv"])
            elif not module.endswith(("in_proj_k", "in_proj_v")):
                weights[f"{module}.weight"] += product

    edit_tensors(checkpoint / "model.safetensors", add)
    return logits(AutoModelForCausalLM.from_pretrained(checkpoint, experts_implementation="eager"))


@pytest.mark.parametrize("server", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen2_moe", ["k_proj", "up_proj"]),
        ("mixtral", ["o_proj", "w1", "w3", "w2"]),
        ("granitemoe", "all-linear"),
        ("gpt_oss", ["q_proj", "gate_proj", "up_proj"]),
        ("qwen3_5_moe", [*DELTA_NET, "gate_proj", "up_proj", "down_proj"]),
    ],
)
def test_an_export_has_the_published_names_and_every_part_of_a_joined_layer(server, family, targets, tmp_path):
    checkpoint = write_published(tmp_path / "base", family)
    config = lora_config(target_modules=targets, use_rslora=True, lora_alpha=2)
    model = randomise_adapters(kt_kernel.get_peft_model(kt_kernel.from_pretrained(checkpoint, threads=1), config))
    model.save_pretrained(tmp_path / "adapter")
    allowed = kt_kernel.export_adapter(tmp_path / "adapter", tmp_path / "saved", server)
    assert kt_kernel.export_adapter(model, tmp_path / "live", server) == allowed
    config, products = read(tmp_path / "saved")
    torch.testing.assert_close(read(tmp_path / "live")[1], products, rtol=0, atol=0)
    assert_same_logits(served_logits(checkpoint, products), logits(model))

    assert allowed == (8 if server == "vllm" else config["r"])
    on_experts = {name.partition(".experts")[2] for name in products if ".experts" in name}
    if server == "vllm" and family in ("gpt_oss", "qwen3_5_moe"):
        assert on_experts == {"", ".base_layer"}
    else:
        assert len(on_experts) == 3 * EXPERTS
    leaves = {name.rpartition(".")[2] for name in products}
    assert len(leaves & {"q_proj", "k_proj", "v_proj"}) in (0, 3)
    if server == "sglang":
        assert not set(config["target_modules"]) & {"w1", "w2", "w3", "in_proj_q", "in_proj_qkv", "in_proj_z"}


def exported(family, server, folder, **settings):
    """A complete model's adapter as merged into each tensor of the checkpoint, and as the server would read it."""
    base = kt_kernel.from_pretrained(write_complete_checkpoint(folder / "base", family), threads=1)
    config = lora_config(**{"target_modules": "all-linear"} | settings)
    randomise_adapters(kt_kernel.get_peft_model(base, config)).save_pretrained(folder / "adapter")
    kt_kernel.merge_checkpoint(folder / "adapter", folder / "merged")
    kt_kernel.export_adapter(folder / "adapter", folder / "export", server)
    before, after = (load_file(folder / name / "model.safetensors") for name in ("base", "merged"))
    changes = {name: after[name] - before[name] for name in before if not torch.equal(after[name], before[name])}
    return {name.removesuffix(".weight"): change for name, change in changes.items()}, read(folder / "export")[1]


def test_gemma_4_goes_to_vllm_with_stacked_experts_and_values_that_are_its_keys(tmp_path):
    changes, products = exported("gemma4", "vllm", tmp_path)
    for layer in ("model.language_model.layers.0", "model.language_model.layers.1"):
        changes[f"{layer}.experts.base_layer"] = changes.pop(f"{layer}.experts.gate_up_proj")
        changes[f"{layer}.experts"] = changes.pop(f"{layer}.experts.down_proj")
    assert f"{layer}.self_attn.v_proj" not in changes  # vLLM loads the weight of k_proj in its place
    changes[f"{layer}.self_attn.v_proj"] = changes[f"{layer}.self_attn.k_proj"]
    torch.testing.assert_close(products, changes)


def test_sglang_gets_experts_without_a_gate_under_the_name_of_the_gate(tmp_path):
    changes, products = exported("nemotron_h", "sglang", tmp_path, exclude_modules=["in_proj"])
    changes = {re.sub(r"(\.experts\.\d+)\.up_proj", r"\1.gate_proj", name): one for name, one in changes.items()}
    torch.testing.assert_close(products, changes)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "server"), [("llama4", "vllm"), ("minimax_m3_vl", "sglang")])
def test_modules_that_transformers_renames_or_joins_are_exported_as_they_are_published(family, server, tmp_path):
    changes, products = exported(family, server, tmp_path, exclude_modules=["experts"])
    assert all(name.startswith("language_model.model.") for name in changes)
    torch.testing.assert_close(products, changes)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("layouts", "family", "settings", "cause"),
    [
        ("gguf vllm sglang", "qwen3_moe", {"modules_to_save": ["lm_head"]}, "lm_head.weight"),
        ("gguf vllm sglang", "qwen3_moe", {"trainable_token_indices": [3]}, "trainable_tokens"),
        ("gguf vllm sglang", "gpt_oss", {"bias": "lora_only"}, "bias"),
        ("gguf vllm", "deepseek_v3", {"target_modules": ["kv_b_proj"]}, "kv_b_proj"),
        ("gguf", "deepseek_v3", {"target_modules": ["q_a_proj"]}, "q_a_proj"),
        ("sglang", "qwen3_moe", {"target_modules": ["gate"]}, r"mlp\.gate"),
        ("sglang", "qwen3_5_moe_text", {"target_modules": ["in_proj_b"]}, "in_proj_b"),
        ("sglang", "granitemoehybrid", {"target_modules": ["in_proj"]}, "in_proj"),
        ("gguf", "qwen3_moe", {"target_modules": ["lm_head"], "model_options": {"tie_word_embeddings": True}}, "head"),
    ],
)
def test_what_a_server_cannot_apply_is_an_error_that_points_to_merging(layouts, family, settings, cause, tmp_path):
    model = adapted(family, **settings)
    for layout in layouts.split():
        with pytest.raises(ValueError, match=f"{cause}.*kt-moe merge"):
            kt_kernel.export_adapter(model, tmp_path / "export", layout)
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_an_export_but_never_its_source_or_a_model(tmp_path):
    (model := adapted()).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="would replace the adapter"):
        kt_kernel.export_adapter(tmp_path / "adapter", tmp_path / "adapter/../adapter", "vllm")
    writer = gguf.GGUFWriter(file := tmp_path / "model.gguf", "qwen3moe")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(FileExistsError, match="not a GGUF adapter"):
        kt_kernel.export_adapter(model, file, "gguf")
    for rank in (3, 2):
        assert kt_kernel.export_adapter(adapted(r=rank), tmp_path / "tuned.gguf", "gguf") == rank
    shapes = {tensor.name: tensor.data.shape for tensor in gguf.GGUFReader(tmp_path / "tuned.gguf").tensors}
    assert shapes["blk.1.ffn_down_exps.weight.lora_a"] == (EXPERTS, 2, 20)
    with pytest.raises(ValueError, match="GGUF is not supported for jamba"):
        kt_kernel.export_adapter(adapted("jamba", target_modules=["q_proj"]), tmp_path / "other.gguf", "gguf")
