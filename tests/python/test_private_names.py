"""Each private name of another library that we use has a test here, which fails when the name moves."""

import ast
import re
from pathlib import Path

import peft
import pytest
import torch
from tiny_models import tiny_model
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CONFIG_MAPPING
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion

import kt_kernel
from kt_kernel.base import _private

SOURCES = {file: file.read_text() for file in Path(kt_kernel.__file__).parent.rglob("*.py")}
# Python's own, which only look private.
STANDARD = {"_replace", "_asdict", "_fields", "_exit"}


def foreign_private_names(source):
    """Attributes, imports, keywords and strings that begin with an underscore, and that none of our files defines."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom) and not (getattr(node, "module", "") or "").startswith("kt_"):
            found.update(re.findall(r"\w+", ast.unparse(node)))
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            found.add(node.attr)
        elif isinstance(node, ast.keyword):
            found.add(node.arg or "")
        elif isinstance(node, ast.Subscript | ast.Call) and re.match(
            r"vars\(|[gs]etattr\(|hasattr\(", ast.unparse(node)
        ):
            found.update(re.findall(r"'(\w+)'", ast.unparse(node)))
    return {name for name in found if re.match(r"_[A-Za-z]", name) and not name.startswith("_kt_moe")} - STANDARD


def test_there_are_at_most_nine_and_all_in_one_module():
    others = {file: source for file, source in SOURCES.items() if file != Path(_private.__file__)}
    ours = set(re.findall(r"(?:def |class |self\.)(_\w+)", "".join(others.values()))) | {file.stem for file in SOURCES}
    assert {name for source in others.values() for name in foreign_private_names(source)} - ours == set()
    assert 1 <= len(foreign_private_names(SOURCES[Path(_private.__file__)])) <= 9


def test_the_product_mocks_nothing_and_changes_classes_only_for_the_dense_modules():
    """Those get a subclass in place, as from PyTorch's `parametrize`, since hooks and callers hold the very object."""
    assert [file.name for file, source in SOURCES.items() if "unittest" in source] == []
    assert [file.name for file, source in SOURCES.items() if re.search(r"__class__ *=[^=]", source)] == ["_modules.py"]


def test_tensor_to_reaches_the_conversion_op():
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs)

    seen, tensor = [], torch.ones(1)
    with Record():
        tensor.double()
    assert seen == [_private.CONVERSION]


def test_a_subclass_can_have_a_shape_and_no_data():
    class Empty(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    tensor = _private.tensor_without_data(Empty, torch.empty(2**20, 2**20, device="meta").T, torch.device("cpu"))
    assert (type(tensor), tensor.stride(), tensor.is_cpu) == (Empty, (1, 2**20), True)


def test_moving_a_module_passes_through_apply():
    weight = torch.nn.Sequential(_private.HostLinear(2, 3)).to("meta", torch.float64)[0].weight
    assert (weight.is_cpu, weight.dtype) == (True, torch.float64)


def test_ddp_ignores_hidden_parameters(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    _private.hide_from_ddp(model := torch.nn.Linear(2, 3), ["bias"])
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert DistributedDataParallel(model).parameters_to_ignore == {"bias"}
    finally:
        torch.distributed.destroy_process_group()


def test_a_queued_callback_runs_once_every_gradient_is_there():
    seen, leaf = [], torch.ones((), requires_grad=True)
    (root := 3 * leaf).register_hook(lambda _: _private.after_this_backward(lambda: seen.append(float(leaf.grad))))
    root.backward()
    assert seen == [3]


def test_an_experts_module_has_its_gate():
    experts = tiny_model().model.layers[0].mlp.experts
    assert _private.apply_gate(experts, torch.tensor([[30.0, 2.0]])).item() == pytest.approx(60)


@pytest.mark.skipif("muse_spark_text" not in CONFIG_MAPPING, reason="this transformers has no norm after an expert")
def test_an_experts_module_may_have_a_norm_after_each_expert():
    experts = next(m for m in tiny_model("muse_spark_text").modules() if getattr(m, "has_post_expert_norm", False))
    rows, ids = torch.randn(3, experts.down_proj.shape[1]), torch.arange(3)
    norm = _private.post_expert_norm(experts)
    torch.testing.assert_close(norm(experts, 5 * rows, ids), norm(experts, rows, ids), rtol=1e-3, atol=1e-3)


def test_saving_undoes_the_conversions_that_were_set():
    _private.set_checkpoint_conversions(model := tiny_model(), [WeightRenaming("old_head", "lm_head")])
    assert list(revert_weight_conversion(model, {"lm_head.weight": torch.ones(1)})) == ["old_head.weight"]


@pytest.mark.skipif(peft.__version__ == "0.18.1", reason="transformers refuses these calls with this PEFT")
def test_transformers_calls_for_adapters_follow_the_mark():
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), tiny_model())
    _private.mark_adapter_loaded(model, True)
    assert model.active_adapters() == ["default"]
    _private.mark_adapter_loaded(model, False)
    with pytest.raises(ValueError, match="No adapter loaded"):
        model.active_adapters()
