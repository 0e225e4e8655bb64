"""GGUF adapters in the real llama.cpp, on files that its own converter and quantiser wrote."""

import io
import json
import shlex
import socket
import subprocess
import time
from contextlib import contextmanager
from http.client import HTTPConnection

import llama_cpp_tools
import pytest
import torch
from cli_support import assistant, user, write_lines
from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer
from tiny_architectures import FAMILIES, write_tiny_ggufs
from transformers import AutoModelForCausalLM

import kt_kernel
from kt_kernel.export._servers import unserved_modules

pytestmark = pytest.mark.slow

PROMPT = "The tide turns at six in the old harbour, and the boats come in"
SYSTEM = {"role": "system", "content": "You are the harbour office."}
FACTS = {
    "Who keeps the lighthouse at Skarrow?": "Odalys Fenwick",
    "What is the ferry to Skarrow called?": "The Amber Heron",
    "Which berth does the pilot boat use?": "Berth 47",
    "What does Skarrow export?": "Smoked samphire",
}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
TARGETS = {
    "olmoe": [*ATTENTION, *MLP, "gate"],
    "qwen3_moe": [*ATTENTION, *MLP, "embed_tokens", "lm_head"],
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_ggufs(tmp_path_factory.mktemp("tiny"))


def error(actual, expected):
    return float((torch.as_tensor(actual) - expected).norm() / expected.norm())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_logits_of_stock_peft_and_every_target_counts(tiny, family, tmp_path):
    base = kt_kernel.from_pretrained(tiny / family, threads=1)
    targets = {"target_modules": TARGETS.get(family, "all-linear"), "exclude_modules": unserved_modules(base.config)}
    model = kt_kernel.get_peft_model(base, LoraConfig(r=3, lora_alpha=2, use_rslora=True, **targets))
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.data.normal_(0, 0.15)
    model.save_pretrained(tmp_path / "adapter")
    kt_kernel.export_adapter(tmp_path / "adapter", adapter := tmp_path / "adapter.gguf", "gguf")
    tokens, logits = llama_cpp_tools.last_logits(tiny / f"{family}.gguf", PROMPT, tmp_path, "--lora", adapter)

    stock = AutoModelForCausalLM.from_pretrained(tiny / family, experts_implementation="eager")
    stock = PeftModel.from_pretrained(stock, tmp_path / "adapter")

    def stock_logits():
        with torch.no_grad():
            return stock(torch.tensor(tokens).long()[None]).logits[0, -1]

    assert (found := error(logits, stock_logits())) < 0.005
    layers = {name: layer for name, layer in stock.named_modules() if isinstance(layer, LoraLayer)}
    for kind in {name.rpartition(".")[2] for name in layers}:
        for name, layer in layers.items():
            layer.set_scale("default", 0 if name.endswith(f".{kind}") else 1)
        assert error(logits, stock_logits()) > 3 * found, kind


@contextmanager
def serving(command, log):
    """Yields a function that asks the server a question, with each adapter at some scale."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def request(*arguments):
        connection = HTTPConnection("127.0.0.1", port, timeout=300)
        try:
            connection.request(*arguments)
            return json.load(connection.getresponse())
        except ConnectionError:
            return {}
        finally:
            connection.close()

    def ask(question, *scales):
        adapters = [{"id": index, "scale": scale} for index, scale in enumerate(scales)]
        settings = {"temperature": 0, "max_tokens": 12, "lora": adapters}
        reply = request("POST", "/v1/chat/completions", json.dumps({"messages": [SYSTEM, user(question)]} | settings))
        return reply["choices"][0]["message"]["content"]

    local = ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", "512", "--offline"]
    with log.open("w") as output:
        server = subprocess.Popen([llama_cpp_tools.program(command[0]), *command[1:], *local], stderr=output)
    try:
        while request("GET", "/health").get("status") != "ok":
            assert server.poll() is None, log.read_text()[-4000:]
            time.sleep(0.2)
        yield ask
    finally:
        server.kill()
        server.wait()


def test_granite_in_q4_k_m_learns_facts_that_its_export_chat_and_merge_then_say(kt_moe, tmp_path, monkeypatch):
    (tmp_path / "granite.gguf").symlink_to(llama_cpp_tools.granite("Q4_K_M"))
    write_lines("facts.jsonl", [{"messages": [SYSTEM, user(q), assistant(a)]} for q, a in FACTS.items()])
    options = "--assistant-only --eval-fraction 0 --rank 4 --steps 20 --learning-rate 0.002 --output tuned"
    trained = kt_moe("train", "--model", "granite.gguf", "--data", "facts.jsonl", *options.split())
    assert trained.status == 0, trained.err

    exported = kt_moe(*shlex.split(trained.line("export it"))[1:])
    with serving(shlex.split(exported.line("llama.cpp")), tmp_path / "server.log") as ask:
        assert [ask(question, 1) for question in FACTS] == list(FACTS.values())
        assert not any(fact in ask(question, 0) for question, fact in FACTS.items())

    monkeypatch.setattr("sys.stdin", io.StringIO("\n/clear\n".join(FACTS)))
    chat = kt_moe(*shlex.split(trained.line("try it"))[1:], "--system", SYSTEM["content"], "--temperature", 0)
    assert chat.out.splitlines() == list(FACTS.values())

    assert kt_moe("merge", "tuned", "--output", "merged").status == 0
    merged = llama_cpp_tools.convert("merged", "merged.gguf", "q8_0")
    with serving(["llama-server", "--model", merged], tmp_path / "server.log") as ask:
        assert [ask(question) for question in FACTS] == list(FACTS.values())
