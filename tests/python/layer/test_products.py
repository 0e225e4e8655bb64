"""Integer and floating-point products, packed and plain weights: the choice, and the error on hard inputs."""

import pytest
import torch
from reference import Case, assert_close, relative_errors

import kt_kernel
from kt_kernel import _core
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._store import Placement

BOUND = 0.005
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SIZES = {"experts": 2, "hidden": 512, "intermediate": 256, "tokens": 48, "rank": 16}


@pytest.fixture
def avx2(monkeypatch):
    if "avx2" not in _core.available_isas():
        pytest.skip("this CPU has no integer products")
    _core.force_isa("")
    monkeypatch.setenv("KT_ISA", "avx2")
    monkeypatch.delenv("KT_PRODUCTS", raising=False)


def test_floating_point_products_can_be_forced(avx2, monkeypatch):
    case = Case(**SIZES)
    assert kt_kernel.products() == "int16"
    integers = case.run(case.pack())
    monkeypatch.setenv("KT_PRODUCTS", "float")
    assert (kt_kernel.isa(), kt_kernel.products()) == ("avx2", "fp32")
    floats = case.run(case.pack())
    assert not torch.equal(integers["output"], floats["output"])
    assert_close(integers, case.oracle(), BOUND)
    assert_close(floats, case.oracle(), BOUND)


def test_unknown_products_are_refused(monkeypatch):
    _core.force_isa("")
    monkeypatch.setenv("KT_PRODUCTS", "int3")
    with pytest.raises(ValueError, match=r"KT_PRODUCTS must be auto, float or int8.*int3"):
        Case().pack()


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("factor", [100, 1000, 10_000])
@pytest.mark.parametrize("seed", range(3))
def test_outlier_channels_keep_the_bound_and_the_bits_for_any_thread_count(factor, seed):
    case = Case(**SIZES, seed=seed)
    case.x[:, [5, 130, 400]] *= factor
    case.grad_output[:, [77, 300]] *= factor
    got = case.run(case.pack(threads=1, pools=1))
    assert_close(got, case.oracle(), BOUND)
    assert_close(case.run(case.pack(threads=5, pools=1)), {name: t.double() for name, t in got.items()}, 0)


@pytest.mark.usefixtures("tier")
def test_plain_weights_are_the_callers_tensors():
    case = Case()
    experts = PackedExperts(case.experts, case.hidden, case.intermediate, placement=Placement(pools=2), plain=True)
    for projection, stack in case.weights.items():
        experts.borrow(projection, stack)
    case.weights["down"].neg_()
    assert experts.nbytes == 0
    assert_close(case.run(experts), case.oracle())


@pytest.fixture(scope="module")
def granite_layers():
    """Every third layer, with the activations and gradients that real text gives it, and its float64 results."""
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32).requires_grad_(False)
    model.enable_input_require_grads()
    cases = []

    def record(module, inputs, output):
        count, hidden, intermediate = module.down_proj.shape
        case = Case(experts=count, hidden=hidden, intermediate=intermediate, rank=16)
        case.weights = dict(zip(("gate", "up"), module.gate_up_proj.bfloat16().chunk(2, dim=1), strict=True))
        case.weights["down"] = module.down_proj.bfloat16()
        for name, weight in case.weights.items():
            case.lora[f"{name}_lora_b"] *= float(weight.float().std()) * weight.shape[-1] ** 0.5
        case.x, case.ids, case.routing = inputs[0].detach().bfloat16(), inputs[1], inputs[2].detach()
        output.register_hook(lambda grad: setattr(case, "grad_output", grad.bfloat16()))
        cases.append(case)

    for experts in [module for module in model.modules() if hasattr(module, "gate_up_proj")][2::3]:
        experts.register_forward_hook(record)
    ids = AutoTokenizer.from_pretrained(GRANITE)(topics["execmodel"], return_tensors="pt").input_ids[:, :192]
    model(ids, labels=ids).loss.backward()
    return [(case, case.oracle()) for case in cases]


@pytest.mark.slow
@pytest.mark.usefixtures("tier")
def test_a_real_models_activations_and_gradients_keep_the_bound(granite_layers):
    assert len(granite_layers) == 8
    errors = [max(relative_errors((case.run(case.pack()), wanted)).values()) for case, wanted in granite_layers]
    print(_core.isa(), _core.products(), [f"{error:.2%}" for error in errors])
    assert max(errors) <= BOUND
