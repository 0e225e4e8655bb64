"""`num_gpu_experts` and `gpu_experts_mask`, in every call form of KTMoEWrapper."""

import pytest
import torch
from reference import Case, assert_close

from kt_kernel.backends._pools import Pools

MASK = torch.tensor([False, True, False, True, False])
PLACEMENTS = {"none": {}, "mask": {"gpu_experts_mask": MASK}, "all": {"num_gpu_experts": 5}}


@pytest.fixture(params=PLACEMENTS)
def placement(request):
    return PLACEMENTS[request.param] | {"cpuinfer_threads": 1}


def step(case, wrapper, device, submits):
    """The caller spoils its tensors as early as it may."""
    batch, grad = [t.clone().to(device) for t in case.batch], case.grad_output.clone().to(device)
    output = wrapper.submit_forward(*batch) if submits else wrapper.forward(*batch)
    for tensor in batch:
        tensor.zero_()
    output = wrapper.sync_forward() if submits else output
    gradients = wrapper.submit_backward_async(grad) if submits else wrapper.backward(grad)
    grad.zero_()
    grad_input, rest = wrapper.sync_backward() if submits else gradients
    assert output.device == grad_input.device == device
    return {"output": output.cpu(), "grad_input": grad_input.cpu()}, rest


@pytest.mark.parametrize("submits", [False, True])
def test_the_form_with_gradient_buffers(submits, placement, device):
    case = Case()
    results, grad_routing = step(case, case.wrapper(buffers=True, **placement), device, submits)
    assert grad_routing.device == device
    assert_close(results | case.buffers | {"grad_routing": grad_routing.cpu()}, case.oracle())


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("contract", {"exact_backward": False}),
        ("exact", {"exact_backward": True}),
        ("skip", {"method": "AMXBF16_SFT_SkipLoRA"}),
    ],
)
def test_the_form_that_returns_the_adapters_gradients(rule, options, placement, device):
    case = Case()
    results, gradients = step(case, case.wrapper(**options, **placement), device, submits=rule == "exact")
    assert len(gradients) == 6
    assert_close(results | gradients, case.oracle(rule))


def test_the_autograd_form_with_a_batch_dimension_and_ids_on_the_host(placement, device):
    case = Case(tokens=36)
    wrapper = case.wrapper(**placement)

    def forward(x, routing, lora):
        wrapper.init_lora_weights(*lora.values())
        return (
            wrapper(x.view(4, 9, -1).to(device), case.ids.view(4, 9, -1).int(), routing.view(4, 9, -1))
            .cpu()
            .flatten(0, 1)
        )

    assert_close(case.differentiate(forward), case.oracle())


def test_saved_forwards_stack_and_new_weights_and_adapters_reach_the_residents(device):
    first, second = Case(seed=1), Case(seed=2, tokens=20)
    wrapper = first.wrapper(gpu_experts_mask=MASK, exact_backward=True, max_cache_depth=2)
    outputs = [wrapper.forward(*(t.to(device) for t in first.batch))]
    wrapper.load_weights_from_tensors(*second.weights.values())
    wrapper.init_lora_weights(*second.lora.values())
    outputs.append(wrapper.forward(*(t.to(device) for t in second.batch)))
    for case in (second, first):
        grad_input, gradients = wrapper.backward(case.grad_output.to(device))
        results = gradients | {"output": outputs.pop().cpu(), "grad_input": grad_input.cpu()}
        assert_close(results, case.oracle())


@pytest.mark.parametrize(
    ("options", "on_the_host"),
    [
        ({"num_gpu_experts": 2}, {2, 3, 4}),
        ({"gpu_experts_mask": MASK.tolist(), "num_gpu_experts": 2}, {0, 2, 4}),
        ({"gpu_experts_mask": torch.zeros(5, dtype=torch.bool)}, {0, 1, 2, 3, 4}),
    ],
)
def test_the_pools_get_only_the_other_experts(options, on_the_host, monkeypatch):
    case, seen, forward = Case(), [], Pools.forward
    monkeypatch.setattr(Pools, "forward", lambda self, call, *rest: (seen.append(call), forward(self, call, *rest))[1])
    case.wrapper(**options).forward(*case.batch)
    assert set(seen[0].expert_ids.flatten().tolist()) - {-1} == on_the_host


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_gpu_experts": 6}, "at most num_experts=5"),
        ({"num_gpu_experts": -1}, "num_gpu_experts must be at least 0"),
        ({"gpu_experts_mask": MASK[:4]}, "each of the 5 experts"),
        ({"gpu_experts_mask": torch.arange(5)}, "True or False"),
        ({"gpu_experts_mask": MASK, "num_gpu_experts": 3}, "marks 2 experts"),
    ],
)
def test_a_choice_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Case().unloaded_wrapper(**options)
