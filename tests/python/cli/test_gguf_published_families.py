"""The files that llama.cpp's converter writes of Nemotron-H, Gemma 4, GLM-5, Kimi-Linear, DeepSeek-V4 and Qwen4."""

import copy
import re
import shutil

import gguf
import llama_cpp_tools
import numpy
import pytest
import torch
from cli_support import SUMS, adapter, chats, write_lines
from hf_support import BF16_ERROR, gradients, logits, randomise_adapters, relative_error, token_errors
from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer
from published_families import MODELS, write_published
from tiny_gguf import read_file, write_file
from transformers import AutoModelForCausalLM

import kt_kernel
from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.export._servers import unserved_modules
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.weights._cache import weight_cache

pytestmark = pytest.mark.slow

PROMPT = "The tide turns"  # Build 9222 has no indexer for GLM-5, so this is shorter than its `index_topk`.
NOT_IN_BUILD_9222 = ("gemma-4-per-layer", "glm-5.2", "deepseek-v4", "qwen4")
RUNNABLE = [name for name in MODELS if name not in NOT_IN_BUILD_9222]
STOCK = {"experts_implementation": "eager", "attn_implementation": "eager"}
ONE_OF_EACH = ("nemotron-super", "gemma-4", "glm-5.2", "kimi-linear", "deepseek-v4", "qwen4")


def convert(options_of_folder):
    """Qwen4 goes last, since it changes the converter's names for every later model's indexer."""
    llama_cpp_tools.convert_each(
        dict(sorted(options_of_folder.items(), key=lambda job: "qwen4" in job[0].name)), "gpt-2"
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the checkpoint NAME-source, NAME.gguf in F32, and NAME-q8.gguf."""
    folder, exact, quantised = tmp_path_factory.mktemp("published"), {}, {}
    for name, (model_type, _, *options) in MODELS.items():
        write_published(folder, name)
        is_predicting = model_type in ("nemotron_h", "glm_moe_dsa", "qwen4_exp_text")
        exact[folder / name] = ["--outtype", "f32", *options] + ["--no-mtp"] * is_predicting
        if name in ONE_OF_EACH:
            twin = shutil.copytree(folder / name, folder / f"{name}-q8")
            quantised[twin] = ["--outtype", "q8_0", *options] + ["--no-mtp"] * (name == "qwen4")
    # The converter remembers `--no-mtp`. The files that come first announce a layer that predicts further tokens.
    convert(quantised | exact)
    return folder


def source_of(folder, name, **settings):
    return AutoModelForCausalLM.from_pretrained(folder / f"{name}-source", **STOCK, **settings)


def load(path, **options):
    return kt_kernel.from_pretrained(path, **{"threads": 1, "dtype": torch.float32} | options)


def adapted(model, excluded=""):
    excluded = "|".join(filter(None, (unserved_modules(model.config), excluded)))
    config = LoraConfig(r=3, lora_alpha=2, target_modules="all-linear", exclude_modules=excluded)
    return randomise_adapters(kt_kernel.get_peft_model(model, config))


def assert_same_state(model, source, tolerance=1e-6):
    ours = model.state_dict()
    assert ours.keys() == source.state_dict().keys()
    for key, tensor in source.state_dict().items():
        rounding = 2**-8 if ".experts." in key else 0  # These are held in BF16.
        torch.testing.assert_close(ours[key].clone(), tensor, rtol=rounding, atol=tolerance, msg=key)


def assert_same_settings(model, source):
    """In FP32, where no rounding tips a router or an indexer, and on enough tokens for every kind of compressed key."""
    twin = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=torch.float32, **STOCK).eval()
    twin.load_state_dict(source.state_dict())
    tokens = torch.randint(259, (1, 140), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(twin(tokens).logits, source(tokens).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_a_file_gives_the_weights_and_the_logits_of_its_source(folder, name):
    model, source = load(folder / f"{name}.gguf"), source_of(folder, name)
    assert_same_state(model, source)
    assert_same_settings(model, source)
    # Where rounding tips a router or an indexer, the rest of that row differs.
    assert token_errors(logits(model), logits(source)).quantile(0.75) < BF16_ERROR


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_quantised_file_keeps_its_codes_and_gives_the_same_gradients_when_it_is_streamed(folder, name):
    path = folder / f"{name}-q8.gguf"
    assert_same_state(load(path), source_of(folder, name), tolerance=0.005)
    expected = gradients(adapted(load(path, dtype="auto")))
    weight_cache.limit(0)
    model = adapted(load(path, dtype="auto"))
    layers = [experts.packed for experts in offloaded_modules(model).values()]
    assert all(packed.weight_format.quantised for packed in layers)
    assert not any(packed.handle.residence.stays for packed in layers)
    torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:llama.cpp build 9222")
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_defaults_train_on_a_file_and_the_adapter_exports_and_merges(kt_moe, folder, name):
    data, path = write_lines("chats.jsonl", chats(SUMS[:8])), folder / f"{name}-q8.gguf"
    trained = kt_moe("train", "--model", path, "--data", data, "--steps", 2, "--threads", 1, "--output", "run")
    assert trained.status == 0, trained.err
    assert "llama.cpp" in trained.line("exports to")
    idle = [key for key, tensor in adapter("run").items() if "lora_B" in key and not tensor.any()]
    assert all(".2.self_attn.compressor." in key for key in idle)  # It has no key before the 128th token.
    for command in (("export", "run", "--to", "gguf"), ("merge", "run", "--output", "merged"), ("inspect", path)):
        assert (outcome := kt_moe(*command)).status == 0, outcome.err
    merged = AutoModelForCausalLM.from_pretrained("merged", dtype=torch.float32)
    assert_same_state(merged, source_of(folder, name), tolerance=0.02)


def test_a_merged_model_converts_back_to_the_tensors_of_its_file(folder, tmp_path):
    """The converter takes DeepSeek-V4 only with its experts in MXFP4, and a merged model has BF16."""
    names, options = [name for name in ONE_OF_EACH if name != "deepseek-v4"], {}
    for name in names:
        config = LoraConfig(target_modules=["o_proj"])
        kt_kernel.get_peft_model(load(folder / f"{name}.gguf"), config).save_pretrained(tmp_path / f"{name}-adapter")
        kt_kernel.merge_checkpoint(tmp_path / f"{name}-adapter", tmp_path / name)
        options[tmp_path / name] = ["--outtype", "f32", *MODELS[name][2:]] + ["--no-mtp"] * (name == "qwen4")
    convert(options)
    for name in names:
        (_, tensors), (_, again) = (read_file(place / f"{name}.gguf") for place in (folder, tmp_path))
        assert again.keys() == tensors.keys()
        for key, (data, _) in tensors.items():
            numpy.testing.assert_allclose(again[key][0].view("f"), data.view("f"), 1e-6, 1e-7, err_msg=key)
        if name != "qwen4":  # The converter does not know transformers' name for its layers with an indexer.
            assert_same_settings(load(tmp_path / f"{name}.gguf"), source_of(folder, name))


def exported(folder, name, base, tmp_path, excluded=""):
    """The adapter as a GGUF file, and stock PEFT's model with it."""
    adapted(load(folder / f"{name}{base}"), excluded).save_pretrained(tmp_path / "adapter")
    kt_kernel.export_adapter(tmp_path / "adapter", tmp_path / "adapter.gguf", "gguf")
    return tmp_path / "adapter.gguf", PeftModel.from_pretrained(source_of(folder, name), tmp_path / "adapter")


def scale_down_projections_twice(stock):
    for name, parameter in stock.named_parameters():
        if match := re.fullmatch(r"(.*)\.experts\.lora_B\.default\.weight", name):
            scales = stock.get_parameter(f"{match[1]}.router.per_expert_scale")
            parameter.data.view(len(parameter), -1, len(scales)).mul_(scales)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "base"), [(name, ".gguf") for name in RUNNABLE] + [("nemotron-nano", "-source"), ("gemma-4", "-source")]
)
def test_llama_cpp_gives_the_logits_of_stock_peft_and_every_target_counts(folder, name, base, tmp_path):
    file, stock = exported(folder, name, base, tmp_path)
    tokens, found = llama_cpp_tools.last_logits(folder / f"{name}.gguf", PROMPT, tmp_path, "--lora", file)
    assert kt_kernel.load_gguf_tokenizer(folder / f"{name}.gguf")(PROMPT).input_ids == tokens.tolist()
    if name.startswith("gemma"):  # as the export warns that build 9222 does
        scale_down_projections_twice(stock)

    def error():
        with torch.no_grad():
            return relative_error(torch.tensor(found), stock(torch.tensor(tokens).long()[None]).logits[0, -1])

    assert (least := error()) < 0.005
    layers = {module: layer for module, layer in stock.named_modules() if isinstance(layer, LoraLayer)}
    for kind in {module.rpartition(".")[2] for module in layers}:
        for module, layer in layers.items():
            layer.set_scale("default", 0 if module.endswith(f".{kind}") else 1)
        assert error() > 3 * least, kind


@pytest.mark.parametrize(("name", "base"), [("deepseek-v4", ".gguf"), ("qwen4", ".gguf"), ("qwen4", "-source")])
def test_the_adapters_products_added_to_the_files_tensors_give_pefts_merged_weights(folder, name, base, tmp_path):
    """DeepSeek's experts are in MXFP4, to which nothing can be added."""
    file, stock = exported(folder, name, base, tmp_path, r".*\.experts\b.*" * (name == "deepseek-v4"))
    factors = {tensor.name: tensor.data.astype("f") for tensor in gguf.GGUFReader(file).tensors}
    path = shutil.copy(folder / f"{name}.gguf", tmp_path / "sum.gguf")
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if f"{tensor.name}.lora_a" in factors:
            tensor.data[...] += factors.pop(f"{tensor.name}.lora_b") @ factors.pop(f"{tensor.name}.lora_a")
    assert not factors
    assert_same_state(load(path), stock.merge_and_unload(), tolerance=3e-4)


def test_gemmas_export_takes_in_each_experts_scale_from_a_model_as_from_its_files(folder, tmp_path):
    model = adapted(load(folder / "gemma-4.gguf"))
    model.save_pretrained(tmp_path / "adapter")
    for origin, file in ((model, "one.gguf"), (tmp_path / "adapter", "other.gguf")):
        with pytest.warns(UserWarning, match="build 9222 applies Gemma 4's per_expert_scale"):
            kt_kernel.export_adapter(origin, tmp_path / file, "gguf")
    assert (tmp_path / "one.gguf").read_bytes() == (tmp_path / "other.gguf").read_bytes()


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("nemotron-super", "model.layers.1.mixer.fc1_latent_proj"),
        ("glm-5", "model.layers.0.self_attn.q_b_proj"),
        ("kimi-linear", "model.layers.0.self_attn.k_proj"),
        ("kimi-linear", "model.layers.1.self_attn.o_proj"),
        ("deepseek-v4", "lm_head"),
    ],
)
def test_the_export_names_an_adapter_that_llama_cpp_would_ignore(folder, name, module, tmp_path):
    model = kt_kernel.get_peft_model(load(folder / f"{name}.gguf"), LoraConfig(target_modules=[module]))
    with pytest.raises(ValueError, match=rf"llama\.cpp cannot apply an adapter to {module}: merge"):
        kt_kernel.export_adapter(model, tmp_path / "adapter.gguf", "gguf")


def edited(folder, name, tmp_path, settings=None, tensors=None):
    """The keys of `settings` follow the architecture's name."""
    own, data = read_file(folder / f"{name}.gguf")
    own |= {f"{own['general.architecture']}.{key}": value for key, value in (settings or {}).items()}
    data |= {key: (values.view(numpy.uint8), kind) for key, (values, kind) in (tensors or {}).items()}
    return write_file(tmp_path / "edited.gguf", own, data)


def test_an_early_glm_file_has_the_indexers_that_llama_cpp_assumes(folder, tmp_path):
    early, spare = {"attention.indexer.types": None}, {"blk.2.indexer.proj.weight": (numpy.ones((8, 64), "f"), "F32")}
    assert load(edited(folder, "glm-5.2", tmp_path, tensors=spare)).model.layers[2].self_attn.indexer is None
    with pytest.raises(ValueError, match=r"lacks the tensor blk\.2\.indexer"):
        load(edited(folder, "glm-5.2", tmp_path, early))


def test_a_deepseek_file_that_only_announces_a_predicting_layer_keeps_its_last_layer(folder, tmp_path):
    path = edited(folder, "deepseek-v4", tmp_path, {"nextn_predict_layers": 1})
    assert_same_state(load(path), source_of(folder, "deepseek-v4"))


def test_a_qwen4_file_without_compress_ratios_attends_to_every_key_as_in_llama_cpp(folder, tmp_path):
    path = edited(folder, "qwen4", tmp_path, {"attention.compress_ratios": [0, 0, 0]})
    assert_same_settings(load(path), source_of(folder, "qwen4", indexer_budget=256))


def test_inspect_sizes_a_qwen4_whose_table_of_ngrams_no_machine_could_map(kt_moe, folder, tmp_path):
    config = load(folder / "qwen4.gguf").config
    config.ngram_vocab_size_base, config.make_ngram_vocab_size_divisible_by = 10**11, 128
    config.save_pretrained(tmp_path)
    assert (outcome := kt_moe("inspect", tmp_path)).status == 0, outcome.err


def test_qwen4s_table_of_ngrams_is_read_a_part_at_a_time(folder):
    stored = load(folder / "qwen4-q8.gguf")._kt_moe_checkpoint.tensors
    parts = [tensor for name, tensor in stored.items() if ".ngram_embedding." in name]
    table = GgufFile(folder / "qwen4-q8.gguf").tensor("per_layer_token_embd.weight")
    assert len(parts) > 1
    assert sum(extent.nbytes for part in parts for extent in part.extents()) == table.nbytes


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("nemotron-nano", {"expert_used_count": [2, 2, 2, 2, 3]}, {}, "expert_used_count in .* differs between layers"),
        ("gemma-4", {"attention.sliding_window_pattern": [True]}, {}, "3 layers, and 1 entries"),
        ("gemma-4", {}, {"rope_freqs.weight": (numpy.full(16, 4, "f"), "F32")}, "scales frequencies"),
        ("kimi-linear", {"expert_gating_func": 1}, {}, "expert_gating_func 1"),
        ("deepseek-v4", {"attention.compress_ratios": [0, 4, 8]}, {}, "compresses its keys by 8"),
        ("deepseek-v4", {}, {"blk.0.ffn_gate_tid2eid.weight": (numpy.full((272, 2), 6, "i"), "I32")}, "an expert"),
        ("qwen4", {"ple.head_offsets": [0, 9000]}, {}, "do not lie within"),
        ("qwen4", {"ple.layer_multipliers": [3]}, {}, "layer_multipliers in .* is not 3"),
    ],
)
def test_what_transformers_cannot_compute_is_an_error_that_names_it(folder, tmp_path, name, settings, tensors, message):
    with pytest.raises(ValueError, match=message):
        load(edited(folder, name, tmp_path, settings, tensors))
