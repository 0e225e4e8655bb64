"""What we change in other libraries: nothing by an import, and later only the functions of the table."""

import json

from hf_support import run_python
from tiny_models import write_tiny_checkpoint

from kt_kernel.integrations._patches import Patch

PROGRAM = """
import copyreg, importlib, inspect, json, pkgutil
import accelerate, peft, torch, transformers, trl, trl.kernels
import torch._dynamo, transformers.models.gpt_oss.modeling_gpt_oss, transformers.models.qwen3_moe.modeling_qwen3_moe
from datasets import Dataset
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

LIBRARIES = "torch", "transformers", "peft", "trl", "accelerate", "copyreg"
folder, data = sys.argv[1], [{"input_ids": list(range(3, 23)), "labels": list(range(3, 23))}]
settings = {"use_cpu": True, "max_steps": 1, "report_to": [], "save_strategy": "no"}

def train(load):
    lora = lambda: peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    make = lambda: peft.get_peft_model(load(folder + "/gpt_oss"), lora())
    Trainer(model_init=make, args=TrainingArguments(folder, **settings), train_dataset=data).train()
    texts = {"train_dataset": Dataset.from_dict({"text": ["Experts stay in host memory."]})}
    SFTTrainer(load(folder + "/qwen3_moe"), SFTConfig(folder, **settings), peft_config=lora(), **texts).train()

def code_of(one):
    return getattr(inspect.unwrap(one), "__code__", None) if type(one) in (type(code_of), classmethod) else None

def functions():
    tables = {"pickle": copyreg.dispatch_table, "attention": AttentionInterface(), "mask": AttentionMaskInterface()}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in LIBRARIES and module is not None:
            tables[name] = vars(module)
            classes = (one for one in list(vars(module).values()) if issubclass(type(one), type))
            tables |= {f"{one.__module__}.{one.__qualname__}": vars(one) for one in classes}
    is_code = lambda one: callable(one) or type(one) in (classmethod, property)
    return {
        table: {key: (one, code_of(one)) for key, one in list(entries.items()) if is_code(one)}
        for table, entries in tables.items()
    }

def changes():
    found = set()
    for table, entries in functions().items():
        for key, (one, code) in entries.items() if table in before else ():
            old, old_code = before[table].get(key, (None, None))
            is_lazy_import = old is None and table in sys.modules
            if code is not old_code and one is old:
                found.add(inspect.unwrap(one).__qualname__.lstrip("_"))  # it may have several names
            elif one is not old and not is_lazy_import:
                found.add(f"{table.rpartition('.')[2]}.{key}")
    return sorted(found)

train(AutoModelForCausalLM.from_pretrained)  # PyTorch patches itself as it is first used
before = functions()
import kt_kernel
for module in pkgutil.walk_packages(kt_kernel.__path__, "kt_kernel."):
    if not module.name.endswith(("__main__", "axolotl_plugin", "ms_swift_plugin")):
        importlib.import_module(module.name)
stages = {"import": changes()}
train(kt_kernel.from_pretrained)
stages["train"] = changes()
kt_kernel.enable()
print(json.dumps(stages | {"enable": changes()}))
"""


def test_imports_change_nothing_and_training_changes_only_the_functions_of_the_table(tmp_path):
    for family in ("gpt_oss", "qwen3_moe"):
        write_tiny_checkpoint(tmp_path / family, family)
    result = run_python(PROGRAM, tmp_path)
    assert result.returncode == 0, result.stderr
    stages = json.loads(result.stdout.splitlines()[-1])
    assert stages["import"] == []
    assert set(stages["enable"]) - set(stages["train"]) == {
        "PreTrainedModel.from_pretrained",
        "PreTrainedConfig.get_config_dict",
    }
    assert len(stages["enable"]) == len(Patch) <= 12
    for patch in Patch:
        assert any(name.endswith(patch.value.partition(":")[2]) for name in stages["enable"]), patch


LOOKED_UP_EARLY = """
import kt_kernel, torch
from peft import LoraConfig, PeftModel
from torch.nn.utils import get_total_norm

open_adapter, (base, adapter) = PeftModel.from_pretrained, sys.argv[1:]
trained = lambda model: [name for name, one in model.named_parameters() if one.requires_grad]
config = LoraConfig(target_modules=["q_proj", "up_proj"])
(saved := kt_kernel.get_peft_model(kt_kernel.from_pretrained(base), config, skip_lora=True)).save_pretrained(adapter)
assert trained(open_adapter(kt_kernel.from_pretrained(base), adapter, is_trainable=True)) == trained(saved)
assert get_total_norm([torch.ones(2**20, dtype=torch.bfloat16)]).dtype == torch.float32
"""


def test_a_function_that_was_looked_up_before_the_first_load_is_patched_too(tmp_path):
    write_tiny_checkpoint(tmp_path / "base", "qwen3_moe")
    result = run_python(LOOKED_UP_EARLY, tmp_path / "base", tmp_path / "adapter")
    assert result.returncode == 0, result.stderr
