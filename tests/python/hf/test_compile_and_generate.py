"""`torch.compile` and `generate`."""

import pytest
import torch
from hf_support import TOKENS, adapted, in_stock_peft
from tiny_models import HIDDEN
from torch._dynamo.testing import CompileCounterWithBackend


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def output_and_gradients(block, tokens):
    x = torch.randn(1, tokens, HIDDEN, generator=torch.Generator().manual_seed(tokens), requires_grad=True)
    torch.manual_seed(0)
    output = block(x)
    output = output[0] if isinstance(output, tuple) else output
    trainable = [parameter for parameter in block.parameters() if parameter.requires_grad]
    return output, torch.autograd.grad(output.square().sum(), [x, *trainable])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_moe", "mlp"), ("gpt_oss", "mlp"), ("llama4_text", "feed_forward")]
)
def test_the_block_compiles_whole_and_once_for_every_token_count_and_layer(family, name):
    model = adapted(family, lora_dropout=0.1).train()
    stance = "default"
    for layer in model.get_base_model().model.layers:
        block = getattr(layer, name)
        compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
        for tokens in (7, 2, 33, 300):
            with torch.compiler.set_stance(stance):
                actual = output_and_gradients(compiled, tokens)
            torch.testing.assert_close(actual, output_and_gradients(block, tokens))
            stance = "fail_on_recompile"


def greedy(model, **options):
    prompt = TOKENS[:1, :8]
    options |= {"do_sample": False, "min_new_tokens": 12, "max_new_tokens": 12}
    return model.eval().generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_generate_picks_the_tokens_that_stock_peft_ranks_first(family, tmp_path):
    model = adapted(family)
    tokens = greedy(model)
    with torch.no_grad():
        scores = in_stock_peft(model, tmp_path, family).eval()(input_ids=tokens).logits[0, 7:-1]
    scores[:, model.generation_config.eos_token_id] = -torch.inf
    shortfall = scores.max(-1).values - scores.gather(1, tokens[0, 8:, None])[:, 0]
    assert shortfall.max() < 0.02  # a near tie may go either way
    with model.disable_adapter():
        assert not torch.equal(greedy(model), tokens)


def test_compiled_and_eager_greedy_decoding_give_the_same_tokens():
    model = adapted()
    expected = greedy(model)
    counter = CompileCounterWithBackend("inductor")
    for layer in model.get_base_model().model.layers:
        layer.mlp.compile(backend=counter, fullgraph=True, dynamic=True)
    assert torch.equal(greedy(model), expected)
    assert any("kt_moe.forward" in graph.code for graph in counter.graphs)
