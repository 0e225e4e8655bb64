"""Runs and adapters that earlier releases stored.

run-version-2 was stopped after 59 of 60 steps, and also holds its base and the adapter of the unbroken run. The base
stops at <|endoftext|> alone. The run learned whole chats, and records that are now refused or read otherwise. Its
adapter up-only has every setting that kt_moe.json holds.

run-version-2-experts trains an expert and an adapter on that base, with the lean AdamW, and was stopped after 3 of 4
steps. unbroken.safetensors has the weights that the last step changed. test_cli_runs.py resumes run-version-1.
"""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from cli_support import adapter, user
from peft import PeftModel
from safetensors.torch import load_file
from tiny_gguf import tokenizer_settings, write_gguf
from transformers import AutoModelForCausalLM, AutoTokenizer

import kt_kernel

HERE = Path(__file__).parent
QUICK = ("--temperature", 0, "--threads", 1, "--dtype", "float32", "--max-tokens", 12)


def placed(version, folder, model):
    shutil.copytree(HERE / f"run-version-{version}", folder)
    for file in (folder / "run.json", *folder.glob("adapter/adapter_config.json")):
        file.write_text(file.read_text().replace("MODEL", str(model)).replace("FOLDER", str(folder)))
    return folder


@pytest.fixture
def stored(tmp_path):
    return placed(2, tmp_path / "stored", None)


def test_a_run_of_version_2_resumes_with_its_tokens_and_can_be_resumed_again(kt_moe, stored):
    unbroken, began = adapter(stored), json.loads((stored / "run.json").read_text())
    shutil.rmtree(stored / "adapter")
    assert kt_moe("train", "--resume", stored).line("resuming").startswith("after step 59")
    before = load_file(stored / "checkpoints/checkpoint-59/adapter_model.safetensors")
    step = torch.cat([(unbroken[name] - before[name]).flatten() for name in before])
    error = torch.cat([(unbroken[name] - tensor).flatten() for name, tensor in adapter(stored).items()])
    assert error.norm() < 0.03 * step.norm()
    again = kt_moe("train", "--resume", stored, "--steps", 61, "--trust-remote-code")
    assert again.line("resuming").startswith("after step 60")
    now = json.loads((stored / "run.json").read_text())
    assert (now["version"], now["settings"]["rules"], now["digest"]) == (3, 2, began["digest"])
    assert json.loads((stored / "adapter/generation_config.json").read_text())["eos_token_id"] == [2, 0]


def test_a_run_that_trains_experts_resumes_with_its_choice_and_the_lean_optimizers_state(kt_moe, stored):
    def weights(folder):
        return {name: one for file in folder.glob("model*.safetensors") for name, one in load_file(file).items()}

    run = placed("2-experts", stored.with_name("experts"), stored / "base")
    before, unbroken = weights(run / "checkpoints/checkpoint-3"), load_file(run / "unbroken.safetensors")
    assert kt_moe("train", "--resume", run).line("resuming").startswith("after step 3")
    after = weights(run / "model")
    assert {name for name in after if not after[name].equal(before[name])} == set(unbroken)
    for name, wanted in unbroken.items():
        assert (after[name] - wanted).norm() < 0.1 * (before[name] - wanted).norm()


def test_an_adapter_keeps_the_settings_that_peft_has_no_place_for(stored, tmp_path):
    model = kt_kernel.from_pretrained(stored / "base", dtype=torch.float32, threads=1)
    kt_kernel.load_adapter(model, stored / "up-only", is_trainable=True).save_pretrained(tmp_path / "again")
    folders = stored / "up-only", tmp_path / "again"
    old, new = (json.loads((folder / "kt_moe.json").read_text()) for folder in folders)
    assert [new[name] for name in ("lora_dropout", "skip_lora", "halves")] == [0.25, True, old["halves"]]
    torch.testing.assert_close(*(load_file(folder / "adapter_model.safetensors") for folder in folders), rtol=0, atol=0)


def test_the_public_names_of_both_releases_are_still_there():
    names = """AdamW KTMoEWrapper choose_experts choose_gpu_experts enable export_adapter from_pretrained get_peft_model
        isa load_adapter load_gguf_tokenizer merge_checkpoint offload_experts products profile train_experts"""
    assert all(name in kt_kernel.__all__ and callable(getattr(kt_kernel, name)) for name in names.split())


def test_a_run_of_version_2_on_a_gguf_file_keeps_its_tokens(kt_moe, stored):
    """New runs get a BOS and a whole <|im_end|> from this file. The digest is the one that release gave the data."""
    types = tokenizer_settings()["tokenizer.ggml.token_type"]
    types[2] = gguf.TokenType.NORMAL.value
    tokens = {"add_bos_token": True, "bos_token_id": 0, "eos_token_id": 0, "token_type": types}
    write_gguf(stored / "tiny.gguf", settings={f"tokenizer.ggml.{key}": tokens[key] for key in tokens})
    shutil.rmtree(stored / "checkpoints")
    run = json.loads((stored / "run.json").read_text())
    run["settings"]["model"] = str(stored / "tiny.gguf")
    run |= {"digest": "6de2ab9b42d0e79faadd4218fcde2a970dd9ee29db9acfd933d4f1965a0fde43", "model_files": {}}
    (stored / "run.json").write_text(json.dumps(run))
    assert kt_moe("train", "--resume", stored, "--steps", 1).status == 0
    ids = AutoTokenizer.from_pretrained(stored / "adapter").apply_chat_template([user("Who?")]).input_ids
    assert (ids[0], 2 in ids) == (1, False)


def test_an_adapter_without_stop_tokens_stops_in_chat_where_its_template_does(kt_moe, stored):
    assert kt_moe("chat", stored, "--prompt", "Who?", *QUICK).out == "Ada\n"


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_adapter_is_merged_exported_and_talked_to(kt_moe, tmp_path, cli_checkpoint, version):
    run = placed(version, tmp_path / "stored", cli_checkpoint)
    base, folder = (
        (run / "base", run / "adapter") if version == 2 else (cli_checkpoint, run / "checkpoints/checkpoint-2")
    )
    assert kt_moe("merge", folder, "--model", base, "--output", "merged").status == 0
    plain, merged = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="eager")
        for name in (base, "merged")
    )
    ids = torch.arange(3, 40)[None]
    untuned, expected = plain(ids).logits, PeftModel.from_pretrained(plain, folder)(ids).logits
    assert (merged(ids).logits - expected).norm() < 0.1 * (untuned - expected).norm()
    assert kt_moe("export", folder, "--model", base, "--to", "gguf", "--output", "a.gguf").status == 0
    assert "blk.0.ffn_down_exps.weight.lora_b" in {tensor.name for tensor in gguf.GGUFReader("a.gguf").tensors}
    said = [kt_moe("chat", *model, "--prompt", "Who?", *QUICK) for model in (["merged"], [base, "--adapter", folder])]
    assert (said[0].status, said[0].out) == (0, said[1].out)
