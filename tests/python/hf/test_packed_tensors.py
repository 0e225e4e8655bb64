"""The experts' parameters behave as a stock model's do."""

import copy
import io
import pickle

import pytest
import torch
import transformers
from hf_support import DenseStacks, adapted, assert_other_logits, logits, offloaded, run_python
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny_models import EXPERTS, tiny_model, write_tiny_checkpoint
from torch.nn.parallel import DistributedDataParallel

import kt_kernel

FORMATS = ["bf16", "fp8", "int8", "int4", "mxfp4"]
LAYOUTS = ["qwen3_moe", "gpt_oss", "llama4_text", "nemotron_h"]
DOWN = "model.layers.1.mlp.experts.down_proj"


def in_format(weights):
    return kt_kernel.offload_experts(tiny_model(), weights, threads=1)


def format_of(model):
    return model.model.layers[1].mlp.experts.packed.weight_format.name


def assert_same_state(actual, expected):
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype
        assert torch.equal(actual[name], tensor), name


@pytest.mark.parametrize("family", LAYOUTS)
def test_names_shapes_values_and_counts_are_stocks(family, tmp_path):
    stock = tiny_model(family)
    for model in (offloaded(family), kt_kernel.from_pretrained(write_tiny_checkpoint(tmp_path, family))):
        assert_same_state(model.state_dict(), stock.state_dict())
        assert_same_state(dict(model.named_parameters()), dict(stock.named_parameters()))
        assert model.num_parameters() == stock.num_parameters()


@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("source", [tiny_model, offloaded])
def test_load_state_dict_reaches_the_kernels(family, assign, source):
    model = offloaded(family)
    model.load_state_dict(source(family, seed=1).state_dict(), assign=assign)
    assert torch.equal(logits(model), logits(offloaded(family, seed=1)))


@pytest.mark.parametrize("fresh", [tiny_model, offloaded])
def test_a_merged_models_state_dict_carries_the_merge(fresh):
    merged, model = adapted().merge_and_unload(), fresh()
    model.load_state_dict(merged.state_dict())
    model = model if fresh is offloaded else kt_kernel.offload_experts(model, threads=1)
    assert torch.equal(logits(model), logits(merged))
    assert_other_logits(logits(model), logits(offloaded()))


@pytest.mark.parametrize("weights", FORMATS)
def test_the_state_dict_has_what_the_kernels_multiply_by_and_loading_it_back_keeps_the_format(weights):
    model, stock = in_format(weights), tiny_model()
    stock.load_state_dict(model.state_dict())
    model.load_state_dict(stock.state_dict())
    assert format_of(model) == weights
    torch.testing.assert_close(logits(model), logits(kt_kernel.offload_experts(stock)), rtol=0, atol=0.03)


@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_stays_packed_and_is_independent(weights, duplicate):
    model = in_format(weights)
    before = logits(model)
    with DenseStacks(model) as stacks:
        twin = duplicate(model)
    assert (stacks.count, format_of(twin)) == (0, weights)
    assert torch.equal(logits(twin), before)
    twin.get_parameter(DOWN).data.copy_(torch.zeros(()))
    assert_other_logits(logits(twin), before)
    assert torch.equal(logits(model), before)


@pytest.mark.slow
def test_a_pickled_peft_model_runs_and_saves_in_a_new_process(tmp_path):
    torch.save(model := adapted("llama4_text"), tmp_path / "model.pt")
    code = (
        "import torch; from hf_support import logits\n"
        "model = torch.load(sys.argv[1] + '/model.pt', weights_only=False)\n"
        "torch.save(logits(model), sys.argv[1] + '/logits.pt'); model.save_pretrained(sys.argv[1])"
    )
    result = run_python(code, tmp_path)
    assert result.returncode == 0, result.stderr
    assert torch.equal(torch.load(tmp_path / "logits.pt"), logits(model))
    assert (tmp_path / "kt_moe.json").is_file()


def test_torch_and_safetensors_save_a_state_dict_as_plain_tensors(tmp_path):
    model, expected = offloaded("gpt_oss"), tiny_model("gpt_oss").state_dict()
    with DenseStacks(model) as stacks:
        torch.save(model.state_dict(), file := io.BytesIO())
        save_file(model.state_dict(), tmp_path / "state.safetensors")
    assert stacks.count == 0
    file.seek(0)
    for loaded in (torch.load(file, weights_only=True), load_file(tmp_path / "state.safetensors")):
        assert {type(tensor) for tensor in loaded.values()} == {torch.Tensor}
        assert_same_state({name: loaded[name] for name in expected}, expected)


@pytest.mark.parametrize("save", ["method", "class"])
def test_a_full_save_holds_one_layer_unpacked_at_most(save, tmp_path):
    model = offloaded(num_hidden_layers=4)
    with DenseStacks(model) as stacks:
        if save == "method":
            model.save_pretrained(tmp_path)
        else:
            transformers.PreTrainedModel.save_pretrained(model, tmp_path, save_original_format=False)
    assert stacks.most_alive <= 4  # of 8; the two stacks, and what transformers cuts them into
    assert_same_state(type(model).from_pretrained(tmp_path).state_dict(), tiny_model(num_hidden_layers=4).state_dict())


@pytest.mark.parametrize("weights", ["bf16", "int4"])
def test_conversions_change_what_is_read_and_unpack_nothing(weights):
    model = in_format(weights)
    parameter, values = model.get_parameter(DOWN), model.get_parameter(DOWN) + 0
    with DenseStacks(model) as stacks:
        model.to(torch.bfloat16)
        assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.bfloat16}
        for each in model.parameters():  # as trainers do
            each.data = each.data.to(torch.float64)
    assert (stacks.count, format_of(model)) == (0, weights)
    assert model.get_parameter(DOWN) is parameter
    assert torch.equal(parameter, values.double())


@given(st.lists(st.tuples(st.sampled_from(["copy_", "add_", "sub_", "data", "clone"]), st.integers(0, 9)), max_size=4))
def test_any_run_of_writes_gives_what_bf16_gives_and_spares_earlier_clones(steps):
    stack, clones = offloaded(dtype=torch.bfloat16).get_parameter(DOWN), []
    expected = stack + 0
    for name, seed in steps:
        other = torch.randn(stack.shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
        if name == "clone":
            clones.append((stack.clone(), expected.clone()))
        elif name == "data":
            stack.data, expected = other, other
        else:
            getattr(stack.detach(), name)(other)
            getattr(expected, name)(other)
    assert all(torch.equal(*pair) for pair in [(stack, expected), *clones])


@pytest.mark.parametrize(
    "read",
    [
        lambda t: t[-1], lambda t: t[1, 2:5], lambda t: t.mT.contiguous(), lambda t: t.flatten()[7:99],
        lambda t: t.chunk(2, 1)[1], lambda t: torch.cat([t, t]), lambda t: t.abs().max(), lambda t: t.to(torch.int32),
        lambda t: torch.tensor(t.tolist()), lambda t: torch.tensor(t.detach().numpy()), torch.zeros_like,
    ],
)  # fmt: skip
def test_any_read_gives_stocks_values(read):
    assert torch.equal(read(offloaded().get_parameter(DOWN)), read(tiny_model().get_parameter(DOWN).detach()))


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.mul_(2), lambda t: t.data.zero_(), lambda t: t[0].zero_(), lambda t: t.view(-1)[:9].add_(1),
        lambda t: t.__setitem__(EXPERTS - 1, 0), lambda t: torch.neg(t, out=t), torch.nn.init.normal_,
    ],
)  # fmt: skip
def test_any_other_write_is_an_error_and_never_lost(write):
    with pytest.raises(RuntimeError, match="cannot write packed experts"):
        write(offloaded().get_parameter(DOWN))


def test_asking_for_the_gradient_of_a_copy_is_an_error():
    with pytest.raises(NotImplementedError, match="cannot require a gradient"):
        offloaded().state_dict()[DOWN].requires_grad_()


def test_ddp_leaves_the_packed_memory_alone_with_or_without_adapters(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for model in (in_format("int8"), torch.nn.Sequential(adapted())):
            with DenseStacks(model) as stacks:
                DistributedDataParallel(model)
            assert stacks.count == 0
    finally:
        torch.distributed.destroy_process_group()
