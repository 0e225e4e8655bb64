"""Hugging Face models whose dense layers are on a device."""

import peft
import pytest
import torch
import torch.distributed as dist
from reference import assert_close
from tiny_models import EXPERTS, HIDDEN, tiny_model, write_tiny_checkpoint
from torch.nn.parallel import DistributedDataParallel

import kt_kernel
from kt_kernel.models._experts import offloaded_modules

TOKENS = torch.randint(3, 259, (2, 12), generator=torch.Generator().manual_seed(1))
MODEL_ERROR = 0.015


def adapt(model, library=kt_kernel):
    parameters = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=3, lora_alpha=6, target_modules=["q_proj"], target_parameters=parameters)
    model, generator = library.get_peft_model(model, config), torch.Generator().manual_seed(0)
    for parameter in trained(model).values():
        parameter.detach().copy_(0.15 * torch.randn(parameter.shape, generator=generator))
    return model


def hybrid(device, gpu_experts, family="qwen3_moe", **options):
    """One layer, so that no router sees the experts' rounding."""
    model = tiny_model(family, num_hidden_layers=1)
    return adapt(kt_kernel.offload_experts(model, threads=1, gpu_experts=gpu_experts, **options)).to(device)


def routed_rows(device):
    return torch.ones(1, HIDDEN).to(device), torch.tensor([[0, 1]]).to(device), torch.ones(1, 2).to(device)


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def logits(model, device):
    return model(input_ids=TOKENS.to(device), use_cache=False).logits.cpu()


def step(model, device):
    output = logits(model, device)
    torch.nn.functional.cross_entropy(output[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten()).backward()
    return {"logits": output.detach()} | {name: parameter.grad.cpu() for name, parameter in trained(model).items()}


def assert_only_expert_adapters_on_the_host(model, device):
    places = {name: parameter.device for name, parameter in model.named_parameters()}
    on_host = {name for name in places if ".experts." in name and ".lora_" in name}
    assert len(on_host) >= 4
    assert places == {name: torch.device("cpu") if name in on_host else device for name in places}


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_no_some_and_all_experts_resident_follow_stock_peft(family, device):
    expected = step(adapt(tiny_model(family, num_hidden_layers=1), peft), "cpu")
    for gpu_experts in (0, 2, EXPERTS):
        assert_close(step(hybrid(device, gpu_experts, family), device), expected, MODEL_ERROR)


def test_expert_adapters_stay_on_the_host_whenever_the_model_moves_and_still_change_dtype(device, tmp_path):
    target = torch.device("meta") if device.type == "cpu" else device
    assert_only_expert_adapters_on_the_host(model := hybrid(target, 0), target)
    assert {parameter.dtype for parameter in model.to(target, torch.bfloat16).parameters()} == {torch.bfloat16}
    assert_only_expert_adapters_on_the_host(model, target)

    hybrid("cpu", 0).save_pretrained(tmp_path / "adapter")
    checkpoint = write_tiny_checkpoint(tmp_path / "model", num_hidden_layers=1)
    placed = kt_kernel.from_pretrained(checkpoint, gpu_experts=2, device_map={"": device})
    model = kt_kernel.load_adapter(placed, tmp_path / "adapter")
    assert_only_expert_adapters_on_the_host(model, device)
    assert_close({"logits": logits(model, device).detach()}, step(hybrid("cpu", 0), "cpu"), MODEL_ERROR)


@pytest.mark.parametrize("fused", [False, True])
def test_clipping_and_adamw_span_both_devices_and_their_state_stays_with_its_parameter(fused, device):
    if fused and device.type == "mock":
        pytest.skip("the mock device has no fused optimizer")
    ends = []
    for place, gpu_experts in ((torch.device("cpu"), 0), (device, 2)):
        model = hybrid(place, gpu_experts)
        start = {name: parameter.detach().cpu().clone() for name, parameter in trained(model).items()}
        optimizer = torch.optim.AdamW(trained(model).values(), 0.1, eps=0.01, fused=fused, foreach=False)
        for _ in range(2):
            step(model, place)
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05, foreach=False) > 0.05
            optimizer.step()
            optimizer.zero_grad()
            optimizer.load_state_dict(optimizer.state_dict())
        assert all(state["exp_avg"].device == parameter.device for parameter, state in optimizer.state.items())
        ends.append({name: parameter.detach().cpu() - start[name] for name, parameter in trained(model).items()})
    assert_close(*ends, 0.05)


def test_ddp_on_the_devices_own_backend_leaves_one_ranks_gradients_as_they_are(device, monkeypatch):
    if device.type == "mock":
        pytest.skip("the mock device has no process groups")
    expected = step(hybrid(device, 2), device)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(dist.get_default_backend_for_device(device), store=dist.HashStore(), rank=0, world_size=1)
    try:
        found = step(DistributedDataParallel(hybrid(device, 2)), device)
    finally:
        dist.destroy_process_group()
    assert_close({name.removeprefix("module."): value for name, value in found.items()}, expected, 1e-5)


def test_the_busiest_experts_become_resident_and_the_logits_stay(device):
    model, routed = hybrid(device, 2), []
    ((name, experts),) = offloaded_modules(model).items()
    with pytest.raises(ValueError, match="run some batches first"):
        kt_kernel.choose_gpu_experts(model)
    experts.register_forward_pre_hook(lambda _, inputs: routed.append(inputs[1].cpu()))
    before = step(model, device)
    busiest = routed[0].flatten().bincount().argsort(descending=True, stable=True)[:2].tolist()
    assert sorted(busiest) != [0, 1]
    assert kt_kernel.choose_gpu_experts(model) == {name: busiest}
    model.zero_grad()
    assert_close(step(model, device), before, MODEL_ERROR)


def test_float16_mixed_precision_is_refused_since_its_scaler_cannot_reach_the_host(device):
    if device.type == "cpu":
        pytest.skip("on one device the scaler is right")
    model = hybrid(device, 0)
    with torch.autocast(device.type, torch.float16), pytest.raises(RuntimeError, match="Use BF16"):
        model.get_base_model().model.layers[0].mlp.experts(*routed_rows(device))
    with torch.autocast(device.type, torch.bfloat16):
        assert model.get_base_model().model.layers[0].mlp.experts(*routed_rows(device)).requires_grad


def test_a_merge_reaches_the_residents(device):
    model = hybrid(device, EXPERTS)
    before = step(model, device)
    assert_close({"logits": logits(model.merge_and_unload(), device).detach()}, before, MODEL_ERROR)


@pytest.mark.slow
def test_a_compiled_model_with_residents_gives_the_same_results():
    expected, model = step(hybrid("cpu", 2), "cpu"), hybrid("cpu", 2)
    model.get_base_model().model.layers[0].mlp.compile(backend="eager")
    assert_close(step(model, "cpu"), expected, 1e-6)


def test_impossible_choices_are_refused_before_the_model_changes():
    model = tiny_model()
    with pytest.raises(ValueError, match=f"gpu_experts is 7, but this process has {EXPERTS}"):
        kt_kernel.offload_experts(model, gpu_experts=7)
    with pytest.raises(ValueError, match="gpu_experts=N"):
        kt_kernel.choose_gpu_experts(kt_kernel.offload_experts(model))
