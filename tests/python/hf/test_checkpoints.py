"""One interface answers for safetensors and for GGUF, and a layer can be read again from either."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_gguf import write_gguf
from tiny_models import write_tiny_checkpoint

import kt_kernel
from kt_kernel.checkpoint._open import open_checkpoint
from kt_kernel.models._experts import offloaded_modules


@pytest.fixture(params=["safetensors", "gguf"])
def path(request, tmp_path):
    if request.param == "safetensors":
        return write_tiny_checkpoint(tmp_path, max_shard_size="100KB")
    write_gguf(tmp_path / "tiny.gguf")
    return tmp_path / "tiny.gguf"


def test_a_checkpoint_gives_its_files_and_settings(path, tmp_path):
    checkpoint = open_checkpoint(path)
    weights = {file.name for file in tmp_path.iterdir() if "safetensors" in file.name or file.suffix == ".gguf"}
    assert checkpoint.files() == (tmp_path, weights | ({"config.json"} if path.is_dir() else set()))
    assert checkpoint.read_json("config.json")["model_type"] == "qwen3_moe"
    assert "eos_token_id" in json.dumps(checkpoint.read_json("generation_config.json"))
    assert checkpoint.read_json("adapter_config.json") is checkpoint.small_file("adapter_config.json") is None


def test_other_threads_can_fill_the_layers_again_with_the_same_weights(path):
    modules = [*offloaded_modules(kt_kernel.from_pretrained(path, threads=1)).values()] * 2
    again = [experts.options.allocate(experts.layout) for experts in modules]
    with ThreadPoolExecutor(len(modules)) as threads:
        list(threads.map(lambda experts, packed: experts.stored.fill(packed), modules, again))
    for experts, packed in zip(modules, again, strict=True):
        for matrix in experts.stored.matrices:
            place = matrix.slot, matrix.projection
            assert torch.equal(packed.unpack(*place), experts.packed.unpack(*place))


def test_a_layer_is_not_filled_from_a_file_that_has_changed(path):
    experts, *_ = offloaded_modules(kt_kernel.from_pretrained(path, threads=1)).values()
    os.utime(file := experts.stored.tensors[0].file, (0, 0))
    with pytest.raises(ValueError, match=f"{file} has changed"):
        experts.stored.fill(experts.options.allocate(experts.layout))
