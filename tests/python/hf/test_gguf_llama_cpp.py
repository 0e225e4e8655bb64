"""Files that llama.cpp's own converter and quantiser wrote, against the models that they were made from."""

import copy
import json

import gguf
import llama_cpp_tools
import pytest
import torch
from hf_support import assert_same_logits, logits
from huggingface_hub import snapshot_download
from ollama_layout import as_ollama_writes_it
from safetensors.torch import load_file
from tiny_gguf import read_file, write_file
from tiny_models import randomise, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import kt_kernel
from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.models._experts import offloaded_modules

pytestmark = pytest.mark.slow

_YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0, "original_max_position_embeddings": 128}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_PLAIN = _HEADS | {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}, "rms_norm_eps": 1e-3}
_LINEAR = _HEADS | {"linear_num_value_heads": 6, "linear_value_head_dim": 12, "linear_conv_kernel_dim": 3}
_MLA = {"first_k_dense_replace": 1, "intermediate_size": 36, "qk_nope_head_dim": 12, "routed_scaling_factor": 1.5}
_GROUPS = {"n_group": 3, "topk_group": 2}
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.7, "logits_scaling": 2.0}
_FUSED = ("--fuse-gate-up-exps", "--fuse-qkv")
# A name, the model's type, its settings, and the converter's options.
MODELS = {
    "qwen2": ("qwen2_moe", _PLAIN),
    "qwen3": ("qwen3_moe", _HEADS | {"head_dim": 16, "norm_topk_prob": True, "rope_parameters": _YARN}),
    "qwen3-fused": ("qwen3_moe", _PLAIN | {"head_dim": 16, "norm_topk_prob": True}, "--fuse-qkv"),
    "qwen3-next": ("qwen3_next", _LINEAR, "--no-mtp"),
    "qwen3.5": ("qwen3_5_moe_text", _LINEAR, "--no-mtp"),
    "qwen3.5-fused": ("qwen3_5_moe_text", _LINEAR, "--no-mtp", *_FUSED),
    "deepseek-v2": ("deepseek_v2", _MLA | _GROUPS | {"topk_method": "group_limited_greedy"}),
    "deepseek-v2-lite": (
        "deepseek_v2",
        _MLA | {"q_lora_rank": 0, "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek-v3": ("deepseek_v3", _MLA | _GROUPS | {"rope_parameters": _YARN | {"mscale": 1, "mscale_all_dim": 1}}),
    "kimi-k2": ("deepseek_v3", _MLA | {"rope_parameters": _YARN | {"beta_fast": 1.0, "beta_slow": 1.0}}),
    "glm-4.5": (
        "glm4_moe",
        _HEADS | {"head_dim": 16, "first_k_dense_replace": 1, "attention_bias": True, "use_qk_norm": True},
    ),
    "glm-4.7-flash": ("glm4_moe_lite", _MLA),
    "gpt-oss": ("gpt_oss", _HEADS | {"sliding_window": 5}),
    "mixtral": ("mixtral", _PLAIN),
    "olmoe": ("olmoe", {"rms_norm_eps": 1e-5}),
    "granite": ("granitemoe", _PLAIN | _GRANITE | {"tie_word_embeddings": True}),
    "granite-shared": ("granitemoeshared", _PLAIN | _GRANITE),
}


def source_model(name):
    model_type, options, *_ = MODELS[name]
    if options.get("q_lora_rank") == 0:
        config = tiny_model(model_type, **options | {"q_lora_rank": 16}).config
        config.q_lora_rank = None
        model = randomise(AutoModelForCausalLM.from_config(config))
    else:
        model = tiny_model(model_type, **copy.deepcopy(options))
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if tensor.dim() == 1 or "norm" in key:
            tensor.copy_((tensor + 0.2 * torch.randn(tensor.shape, generator=generator)).bfloat16())
    return model


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder, options_of = tmp_path_factory.mktemp("converted"), {}
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["[gMASK]", "<|user|>", "<|observation|>"], special_tokens=True)  # which GLM must have
    for name, (_, _, *options) in MODELS.items():
        source_model(name).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        options_of[folder / name] = ["--outtype", "bf16", *options]
    llama_cpp_tools.convert_each(options_of, "gpt-2")
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_gives_the_logits_and_the_checkpoint_of_its_source(converted, name, tmp_path):
    source = AutoModelForCausalLM.from_pretrained(converted / name, dtype=torch.float32)
    model = kt_kernel.from_pretrained(converted / f"{name}.gguf", threads=1, dtype=torch.float32)
    ours = model.state_dict()
    assert ours.keys() == source.state_dict().keys()
    for key, tensor in source.state_dict().items():
        torch.testing.assert_close(ours[key].clone(), tensor, rtol=0, atol=1e-6, msg=key)
    assert_same_logits(logits(model), logits(source))
    model.save_pretrained(tmp_path)
    saved = {key: value for file in tmp_path.glob("*.safetensors") for key, value in load_file(file).items()}
    torch.testing.assert_close(saved, load_file(converted / name / "model.safetensors"), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("gpt-oss", "gptoss"),
        ("glm-4.7-flash", "glm4moelite"),
        ("qwen3.5", "qwen35moe"),
        ("qwen3-next", "qwen3next"),
        ("qwen3-next", "qwen35moe"),
    ],
)
def test_ollamas_layout_gives_the_logits_of_its_source(converted, name, architecture, tmp_path):
    blob = write_file(
        tmp_path / "sha256-0123", *as_ollama_writes_it(*read_file(converted / f"{name}.gguf"), architecture)
    )
    source = AutoModelForCausalLM.from_pretrained(converted / name, dtype=torch.float32)
    assert_same_logits(logits(kt_kernel.from_pretrained(blob, threads=1, dtype=torch.float32)), logits(source))


@pytest.mark.parametrize(
    "name", ["qwen2", "qwen35", "refact", "gpt-2", "deepseek-llm", "llama-bpe", "llama-spm", "gemma-4"]
)
def test_real_vocabularies_cut_text_as_their_own_tokenizers_do(name):
    """llama.cpp keeps these texts with the tokens that each model's published tokenizer gives."""
    path = llama_cpp_tools.home() / f"source/models/ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    tokenizer = kt_kernel.load_gguf_tokenizer(path)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        ids = tokenizer(text, add_special_tokens=False).input_ids
        assert ids == [*map(int, line.split())], text
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    "pre", ["chatglm-bpe", "olmo", "gpt-4o", "tekken", "pixtral", "kimi-k2", "deepseek-v3", "joyai-llm"]
)
def test_other_pre_tokenizers_cut_text_as_llama_cpp_does(tmp_path, pre):
    """On a borrowed vocabulary. Later builds of llama.cpp cut pixtral as they cut tekken, and build 9222 does not."""
    borrowed = GgufFile(llama_cpp_tools.home() / "source/models/ggml-vocab-llama-bpe.gguf")
    path = write_file(tmp_path / "vocabulary.gguf", borrowed.metadata | {"tokenizer.ggml.pre": pre}, {})
    text = borrowed.path.with_suffix(".gguf.inp").read_bytes() + " getHTTPResponse's/\n/x 中文abc 1234567.".encode()
    (tmp_path / "text").write_bytes(text)
    options = "--ids", "--no-bos", "--no-escape"
    same = borrowed.metadata | {"tokenizer.ggml.pre": "tekken"}
    theirs = write_file(tmp_path / "tekken.gguf", same, {}) if pre == "pixtral" else path
    ids = llama_cpp_tools.run("llama-tokenize", "-m", theirs, "-f", tmp_path / "text", *options)
    assert kt_kernel.load_gguf_tokenizer(path)(text.decode(), add_special_tokens=False).input_ids == json.loads(ids)


def test_real_granite_in_q4_k_m_keeps_its_values_its_size_and_its_answers():
    path = llama_cpp_tools.granite()
    model, tokenizer = kt_kernel.from_pretrained(path), kt_kernel.load_gguf_tokenizer(path)
    stacks = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors if "_exps" in tensor.name}
    layers = [experts.packed for experts in offloaded_modules(model).values()]
    assert sum(packed.nbytes for packed in layers) < 1.04 * sum(tensor.n_bytes for tensor in stacks.values())
    for number, packed in enumerate(layers):
        for projection in packed.projections:
            stack = stacks[f"blk.{number}.ffn_{projection}_exps.weight"]
            wanted = torch.from_numpy(gguf.dequantize(stack.data[number], stack.tensor_type)).bfloat16()
            assert torch.equal(packed.unpack(number, projection), wanted)
    chat = [{"role": "user", "content": "What is the capital of Norway? Answer in one word."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    published = AutoTokenizer.from_pretrained(snapshot_download(llama_cpp_tools.GRANITE, allow_patterns="*.json"))
    assert tokenizer.decode(prompt.input_ids[0]) == published.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False
    )
    answer = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0]
    assert "Oslo" in tokenizer.decode(answer)
    assert answer[-1] == tokenizer.eos_token_id
