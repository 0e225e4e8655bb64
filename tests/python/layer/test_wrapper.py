"""Each call form of KTMoEWrapper."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Case, assert_close, assert_same_bits

from kt_kernel import KTMoEWrapper, _core


def test_the_twelve_tensor_form_overwrites_its_buffers_with_exact_gradients():
    case = Case()
    wrapper = case.wrapper(buffers=True)
    first = case.step(wrapper)
    assert_close(first, case.oracle())
    assert_same_bits(case.step(wrapper), first)


def test_skip_lora_zeroes_the_buffers():
    case = Case()
    assert_close(case.step(case.wrapper(buffers=True, method="AMXBF16_SFT_SkipLoRA")), case.oracle("skip"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_adapters_and_buffers_of_other_dtypes(dtype):
    case = Case()
    case.lora = {name: tensor.to(dtype) for name, tensor in case.lora.items()}
    assert_close(case.step(case.wrapper(buffers=True)), case.oracle())
    wrapper = case.wrapper(exact_backward=True)
    wrapper.forward(*case.batch)
    assert [grad.dtype for grad in wrapper.backward(case.grad_output)[1].values()] == [dtype] * 6


def test_buffers_may_be_neighbours_in_one_tensor_but_may_not_overlap():
    case = Case()
    wrapper, sizes = case.wrapper(), [tensor.numel() for tensor in case.lora.values()]
    flat = torch.empty(sum(sizes))
    parts = zip(case.lora.items(), flat.split(sizes), strict=True)
    case.buffers = {f"grad_{name}": part.view(tensor.shape) for (name, tensor), part in parts}
    first, *others = case.buffers.values()
    wrapper.init_lora_weights(*case.lora.values(), first, *others)
    with pytest.raises(ValueError, match="grad_gate_lora_a shares its memory"):
        wrapper.init_lora_weights(*case.lora.values(), flat[1 : sizes[0] + 1].view(first.shape), *others)
    wrapper.update_lora_weights()
    assert_close(case.step(wrapper), case.oracle())


def test_the_default_device_does_not_matter():
    case = Case()
    with torch.device("meta"):
        wrapper = case.unloaded_wrapper(gpu_experts_mask=[0] * case.experts, lora_dropout=0.1)
        wrapper.load_weights_from_tensors(*case.weights.values(), list(range(case.experts)))
        wrapper.init_lora_weights(*case.lora.values())
        got = wrapper.eval().forward(*case.batch)
    assert torch.equal(got, case.wrapper().forward(*case.batch))


def test_options_may_be_numpy_values():
    case, node = Case(), _core.describe_machine()["pools"][0]["nodes"][0]
    options = {"lora_rank": 6, "lora_alpha": 12.0, "group_size": 8, "cpuinfer_threads": 2, "numa_nodes": [node, node]}
    as_numpy = {
        name: np.array(value, np.float32 if name == "lora_alpha" else np.int32)[()] for name, value in options.items()
    }
    got, want = (case.step(case.wrapper(True, method="AMXINT4_KGroup_SFT", **each)) for each in (as_numpy, options))
    assert_same_bits(got, want)


def test_an_expert_that_was_busy_in_one_step_and_idle_in_the_next_gets_exactly_zero():
    case = Case()
    wrapper = case.wrapper(buffers=True)
    assert all(case.step(wrapper)[name][3].any() for name in case.buffers)
    case.ids[case.ids == 3] = 0
    assert not any(case.step(wrapper)[name][3].any() for name in case.buffers)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("variable", "options", "rule"),
    [
        ("", {}, "exact"),
        ("1", {}, "exact"),
        ("0", {}, "contract"),
        ("", {"exact_backward": False}, "contract"),
        ("0", {"exact_backward": True}, "exact"),
    ],
)
def test_backward_gives_the_true_gradient_unless_the_other_rule_is_asked_for(variable, options, rule, monkeypatch):
    monkeypatch.setenv("KT_EXACT_BACKWARD", variable)
    case = Case()
    wrapper = case.wrapper(**options)

    def without_blocking(grad):
        wrapper.submit_backward_async(grad)
        return wrapper.sync_backward()

    for backward in (wrapper.backward, without_blocking):
        wrapper.forward(*case.batch)
        grad_input, grads = backward(case.grad_output)
        assert_close({"grad_input": grad_input, **grads}, case.oracle(rule))


def test_a_misspelt_choice_of_the_rule_is_refused(monkeypatch):
    monkeypatch.setenv("KT_EXACT_BACKWARD", "false")
    with pytest.raises(ValueError, match="KT_EXACT_BACKWARD must be 0 or 1, not 'false'"):
        Case().wrapper()


def test_the_autograd_form_fills_grad():
    case = Case()
    want = case.oracle()
    leaves = {"input": case.x, "routing": case.routing, **case.lora}
    for tensor in leaves.values():
        tensor.requires_grad_()
    case.wrapper()(*case.batch).backward(case.grad_output)
    assert_close({f"grad_{name}": tensor.grad for name, tensor in leaves.items()}, want)


def test_positional_arguments_in_kt_kernels_order_and_no_adapters():
    case = Case()
    case.lora = {}
    wrapper = KTMoEWrapper(3, 5, 2, 72, 136, torch.zeros(5, dtype=torch.bool), 3, 2, "", 16)
    wrapper.load_weights_from_tensors(*case.weights.values())
    case.buffers = {}
    assert_close(case.step(wrapper), case.oracle())


def test_load_weights_follows_the_map_and_drops_the_originals():
    case = Case()
    mapping = torch.tensor([3, 0, 3, 1, 2])
    wrapper = case.unloaded_wrapper()
    wrapper.gate_proj, wrapper.up_proj, wrapper.down_proj = (weight.clone() for weight in case.weights.values())
    original = weakref.ref(wrapper.gate_proj)
    wrapper.load_weights(mapping)
    wrapper.init_lora_weights(*case.lora.values())
    gc.collect()
    assert original() is None
    case.weights = {name: weight[mapping] for name, weight in case.weights.items()}
    assert_close({"output": wrapper(*case.batch)}, case.oracle())


def test_an_in_place_step_is_seen_without_a_refresh():
    case = Case()
    wrapper = case.wrapper(buffers=True)
    case.step(wrapper)
    for tensor in case.lora.values():
        tensor.copy_(tensor.flip(0))
    assert_close(case.step(wrapper), case.oracle())


@pytest.mark.parametrize("tokens", [0, 17, 64])
def test_chunked_prefill_size_is_no_limit(tokens):
    case = Case(tokens=tokens, rank=16)
    assert_close(case.step(case.wrapper(buffers=True, chunked_prefill_size=16)), case.oracle())


def test_batched_strided_and_int32_inputs_are_converted():
    case = Case(tokens=36)
    wrapper = case.wrapper(buffers=True)
    want = case.step(wrapper)
    x, grad_output = (t.T.contiguous().T.reshape(4, 9, -1) for t in (case.x, case.grad_output))
    routing = case.routing.repeat_interleave(2, 1)[:, ::2].view(4, 9, -1)
    output = wrapper.forward(x, case.ids.int().view(4, 9, -1), routing)
    grad_input, grad_routing = wrapper.backward(grad_output)
    assert torch.equal(output, want["output"].view(x.shape))
    assert torch.equal(grad_input, want["grad_input"].view(x.shape))
    assert torch.equal(grad_routing, want["grad_routing"].view(routing.shape))


def test_the_caller_may_reuse_its_tensors_before_backward():
    case = Case()
    wrapper = case.wrapper(buffers=True)
    batch = [tensor.clone() for tensor in case.batch]
    wrapper.forward(*batch)
    for tensor in batch:
        tensor.zero_()
    wrapper.backward(case.grad_output)
    assert_close(case.buffers, case.oracle())


def test_dropout_applies_only_in_training():
    case = Case()
    wrapper, plain = case.wrapper(lora_dropout=0.5), case.wrapper()(*case.batch)
    assert not torch.equal(wrapper(*case.batch), plain)
    assert not torch.equal(wrapper.forward(*case.batch), plain)
    assert torch.equal(wrapper.forward(*case.batch, save_for_backward=False), plain)
    assert torch.equal(wrapper.eval()(*case.batch), plain)


def test_two_threads_may_call_at_once():
    cases = [Case(seed=seed, tokens=100) for seed in range(2)]
    wrappers = [case.wrapper(buffers=True) for case in cases]
    wanted = [case.step(wrapper) for case, wrapper in zip(cases, wrappers, strict=True)]

    def repeat(i):
        for _ in range(20):
            assert_same_bits(cases[i].step(wrappers[i]), wanted[i])
            assert torch.equal(wrappers[0](*cases[0].batch), wanted[0]["output"])

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(repeat, range(2)))


CALLS = [
    "forward",
    "evaluate",
    "backward",
    "submit_forward",
    "sync_forward",
    "submit_backward",
    "sync_backward",
    "clear",
]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(CALLS), st.integers(0, 2)), min_size=4, max_size=25))
def test_any_order_of_calls_behaves_like_a_stack_or_raises(calls):
    case = Case(tokens=6)
    wrapper = case.wrapper(buffers=True, max_cache_depth=2)
    batches = [(case.x * (i + 1), case.ids.roll(i, 0), case.routing) for i in range(3)]
    outputs, grads = zip(*[(wrapper.forward(*b), wrapper.backward(case.grad_output)[0]) for b in batches], strict=True)
    stack, flying = [], None
    for call, i in calls:
        run = {
            "forward": lambda i=i: wrapper.forward(*batches[i]),
            "evaluate": lambda i=i: wrapper.forward(*batches[i], save_for_backward=False),
            "backward": lambda: wrapper.backward(case.grad_output)[0],
            "submit_forward": lambda i=i: wrapper.submit_forward(*batches[i]),
            "sync_forward": wrapper.sync_forward,
            "submit_backward": lambda: wrapper.submit_backward_async(case.grad_output),
            "sync_backward": lambda: wrapper.sync_backward()[0],
            "clear": wrapper.clear_saved,
        }[call]
        form, _, kind = call.rpartition("_")
        if form == "sync":
            legal = flying is not None and flying[0] == kind
        else:
            legal = flying is None and {"forward": len(stack) < 2, "backward": bool(stack)}.get(kind, True)
        if not legal:
            with pytest.raises(RuntimeError, match="call "):
                run()
            continue
        got = run()
        if form == "sync":
            want, flying = flying[1], None
        elif kind == "clear":
            stack, want = [], None
        else:
            want = grads[stack.pop()] if kind == "backward" else outputs[i]
            stack += [i] * (kind == "forward")
        if form == "submit":
            flying = kind, want
        elif want is not None:
            assert torch.equal(got, want)
