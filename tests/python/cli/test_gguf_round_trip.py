"""A GGUF file, merged with an adapter that changes nothing, and converted again by llama.cpp's own converter."""

import gguf
import llama_cpp_tools
import numpy
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from tiny_architectures import FAMILIES, write_tiny_checkpoints
from tiny_gguf import read_file, write_file, write_gguf
from transformers import AutoConfig, AutoTokenizer

import kt_kernel
from kt_kernel.checkpoint._open import open_checkpoint, open_local
from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.models._configs import read_config

ALL = FAMILIES | {
    "deepseek_v2": {"num_key_value_heads": 4, "first_k_dense_replace": 1},
    "glm4_moe_lite": {"num_key_value_heads": 4, "first_k_dense_replace": 1, "num_mtp_layers": 0},
    "granitemoeshared": FAMILIES["granitemoe"],
}
PROMPT = "The tide turns at 6 in the  old harbour, and unbelievably many fishermen's boats come in"
# The converter refuses these without a layer that predicts further tokens, unless it is given `--no-mtp`.
PREDICTING, NOT_PREDICTING = "qwen3_5_moe_text", "qwen3_next"
# The other families keep Granite's.
VOCABULARIES = {
    "mixtral": "llama-spm",
    "qwen3_moe": "qwen2",
    "deepseek_v2": "deepseek-llm",
    "glm4_moe_lite": "llama-bpe",
}
SAMPLING = {"general.sampling.temp": 0.625, "general.sampling.top_k": 20, "general.sampling.top_p": 0.875}


def add_prediction_layer(checkpoint):
    tensors = load_file(checkpoint / "model.safetensors")
    hidden, generator = len(tensors["lm_head.weight"][0]), torch.Generator().manual_seed(0)
    shapes = {
        f"mtp.layers.0.{name.partition('.1.')[2]}": tensors[name].shape for name in tensors if ".layers.1." in name
    }
    shapes |= {f"mtp.{name}.weight": (hidden,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    for name, shape in (shapes | {"mtp.fc.weight": (hidden, 2 * hidden)}).items():
        tensors[name] = torch.randn(shape, generator=generator).bfloat16().float()
    save_file(tensors, checkpoint / "model.safetensors", {"format": "pt"})


def dress_as_glm(settings):
    """GLM cuts text as Llama 3 does, so the converter still knows this vocabulary."""
    settings["tokenizer.ggml.tokens"][-4:] = "[gMASK]", "<|endoftext|>", "<|user|>", "<|observation|>"
    size = len(settings["tokenizer.ggml.tokens"])
    own = {"pre": "glm4", "add_bos_token": True, "eot_token_id": size - 2, "eom_token_id": size - 1}
    settings |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    settings["deepseek2.expert_gating_func"] = 2  # llama.cpp infers this sigmoid from the real model's sizes.


def write_base(converted, path, vocabulary):
    settings, tensors = read_file(converted)
    if vocabulary:
        borrowed = GgufFile(llama_cpp_tools.home() / f"source/models/ggml-vocab-{vocabulary}.gguf").metadata
        settings = {key: value for key, value in settings.items() if not key.startswith("tokenizer.")}
        settings |= {key: value for key, value in borrowed.items() if key.startswith("tokenizer.")}
        size = len(settings["tokenizer.ggml.tokens"])
        settings |= {key: size for key in settings if key.endswith(".vocab_size")}
        for name in ("token_embd.weight", "output.weight"):
            data, kind = tensors[name]
            tensors[name] = numpy.resize(data, (size, data.shape[1])), kind
    if vocabulary == "llama-bpe":
        dress_as_glm(settings)
    return write_file(path, settings | SAMPLING, tensors)


def merge(base, folder):
    model = kt_kernel.from_pretrained(base, threads=1)
    kt_kernel.get_peft_model(model, LoraConfig(target_modules=["o_proj"])).save_pretrained(f"{folder}-adapter")
    kt_kernel.merge_checkpoint(f"{folder}-adapter", folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With FAMILY-base.gguf, the merged checkpoint FAMILY-merged, and FAMILY-merged.gguf."""
    folder = write_tiny_checkpoints(tmp_path_factory.mktemp("tiny"), ALL)
    add_prediction_layer(folder / PREDICTING)
    options = {family: ["--outtype", "f32"] + ["--no-mtp"] * (family == NOT_PREDICTING) for family in ALL}
    # The converter keeps `--no-mtp` on Qwen3-Next's class, which Qwen3.5's inherits. So that family goes last.
    options[NOT_PREDICTING] = options.pop(NOT_PREDICTING)
    llama_cpp_tools.convert_each({folder / family: own for family, own in options.items()})
    for family in ALL:
        base = write_base(folder / f"{family}.gguf", folder / f"{family}-base.gguf", VOCABULARIES.get(family))
        merge(base, folder / f"{family}-merged")
    llama_cpp_tools.convert_each({folder / f"{family}-merged": own for family, own in options.items()})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("family", ALL)
def test_llama_cpp_gives_the_converted_model_the_tokens_and_the_logits_of_the_base(folder, family, tmp_path):
    base, merged = (folder / f"{family}-{kind}.gguf" for kind in ("base", "merged"))
    (tokens, logits), (again, new_logits) = (
        llama_cpp_tools.last_logits(file, PROMPT, tmp_path) for file in (base, merged)
    )
    assert (
        again.tolist()
        == tokens.tolist()
        == AutoTokenizer.from_pretrained(folder / f"{family}-merged")(PROMPT).input_ids
    )
    assert numpy.linalg.norm(new_logits - logits) < 1e-4 * numpy.linalg.norm(logits)
    (settings, tensors), (new_settings, new_tensors) = read_file(base), read_file(merged)
    assert new_tensors.keys() == tensors.keys()
    for name, (data, _) in tensors.items():
        numpy.testing.assert_allclose(new_tensors[name][0].view("f"), data.view("f"), 1e-6, err_msg=name)
    for key in (*(f"tokenizer.ggml.{key}" for key in ("tokens", "eos_token_id", "eot_token_id")), *SAMPLING):
        assert new_settings.get(key) == settings.get(key), key


@pytest.mark.slow
def test_a_saved_model_has_the_prediction_layer_as_a_merged_one_does(folder, tmp_path):
    settings, tensors = read_file(folder / f"{PREDICTING}-base.gguf")
    name = next(name for name in tensors if name.endswith(".nextn.eh_proj.weight"))
    tensors[name] = gguf.quantize(tensors[name][0].view("f"), gguf.GGMLQuantizationType.Q8_0), "Q8_0"
    merge(base := write_file(tmp_path / "base.gguf", settings, tensors), tmp_path / "merged")
    model = kt_kernel.from_pretrained(base, threads=1)
    model.save_pretrained(tmp_path / "saved")
    saved, merged = (open_local(tmp_path / name).tensors for name in ("saved", "merged"))
    assert saved.keys() == merged.keys() > {"mtp.fc.weight"}
    assert all(torch.equal(saved[name].read(), merged[name].read()) for name in merged if name.startswith("mtp."))
    base.write_bytes(base.read_bytes()[::-1])
    model.save_pretrained(tmp_path / "again")  # from the last save
    assert torch.equal(open_local(tmp_path / "again").tensors["mtp.fc.weight"].read(), saved["mtp.fc.weight"].read())


@pytest.mark.parametrize("architecture", ["glm4moe", "deepseek2"])
def test_a_config_announces_no_layer_that_predicts_further_tokens(tmp_path, architecture):
    own = {"rope.dimension_count": 4, "attention.kv_lora_rank": 8, "attention.value_length": 8}
    own |= {"expert_shared_count": 1, "expert_gating_func": 2}
    settings = {f"{architecture}.{key}": value for key, value in own.items()}
    write_gguf(tmp_path / "tiny.gguf", settings=settings, architecture=architecture)
    read_config(open_checkpoint(tmp_path / "tiny.gguf"))[0].save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).to_dict()["num_nextn_predict_layers"] == 0
