"""The Python tests of the first release, unedited, pass on today's code: those that use only public names.

tests/python/cli/run-version-1 holds a run and an adapter of that release, which the command's tests open.
"""

import ast
import os
import shutil
import subprocess
import sys
import types
from importlib import import_module
from pathlib import Path

import pytest

import kt_kernel

ROOT = Path(kt_kernel.__file__).parents[1]
RELEASE = "04bc3ae"
THROUGH_PRIVATE_SCRIPTS = {"launch", "__file__"}  # these start other processes on files that import private names
_OTHER_WORDS = "it wants other words for a damaged config"
_BARS = "it wants a progress bar in output that is no terminal"
OUTDATED = {
    "test_inspect_needs_only_the_config": "it wants the shared experts to be left to PyTorch",
    "test_an_unknown_scheme_is_refused_with_a_tensors_name[config1": "it wants AWQ to be unknown",
    "test_an_unknown_scheme_is_refused_with_a_tensors_name[config5": "it wants NVFP4 to be unknown",
    "test_inspect_gives_the_memory_of_a_large_model": "it wants fewer adapters than `train` makes",
    "test_a_model_that_cannot_be_taken_is_refused[inspect-damaged]": _OTHER_WORDS,
    "test_a_model_that_cannot_be_taken_is_refused[verify-damaged]": _OTHER_WORDS,
    "test_a_model_that_cannot_be_taken_is_refused[train-damaged]": _OTHER_WORDS,
    "test_an_adapter_in_the_folder_is_never_passed_over_in_silence": "it wants such an adapter not to be loaded",
    "test_the_demo_learns_and_leaves_an_adapter_that_stock_peft_loads": _BARS,
    "test_a_run_is_never_overwritten_or_resumed_on_other_terms": _BARS,
    "test_nothing_of_an_older_save_in_the_folder_reaches_the_newer_one[up only-stock]": "it wants a warning",
    "test_the_dtype_is_the_checkpoints_unless_one_is_asked_for[auto-stored1]": "it wants float16 to be kept",
    "test_the_load_balancing_loss_is_stocks": "it compares floats exactly",
    "test_mixing_up_the_stock_functions": "it wants stock peft.get_peft_model to fail",
    "test_the_curve_follows_stock_peft_with_accumulation_clipping_and_either_checkpointing[dpo]": (
        "a router's near tie fails it on some CPUs, in the release too"
    ),
}


def private_imports(source):
    """(module, name, the name that it is bound to) for each."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("kt_kernel"):
            for alias in node.names:
                if "._" in f"{node.module}.{alias.name}":
                    yield node.module, alias.name, alias.asname or alias.name


def pytest_configure(config):
    """With the next hook, a plug-in for the release's tests. Their files import private names that have since moved."""
    for file in Path(config.rootpath, "tests").rglob("*.py"):
        for module, name, _ in private_imports(file.read_text()):
            leaf = {"_ops": "_moe"}.get(leaf := module.rpartition(".")[2], leaf)
            homes = [ROOT / f"{module.replace('.', '/')}{end}" for end in ("", ".py")]
            if not any(home.exists() for home in homes):
                moved = sorted(ROOT.glob(f"kt_kernel/**/{leaf}.py"))
                path = moved and ".".join(moved[0].relative_to(ROOT).with_suffix("").parts)
                sys.modules.setdefault(module, import_module(path) if path else types.ModuleType(module))
            try:
                exec(f"from {module} import {name}")
            except ImportError:
                setattr(sys.modules[module], name, 0)


def pytest_collection_modifyitems(items):
    def is_public(item):
        source = Path(item.path).read_text()
        functions = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
        names, nodes = set(), [functions[item.originalname]]
        while nodes:
            for node in ast.walk(nodes.pop()):
                name = getattr(node, "id", None) or getattr(node, "arg", None) or getattr(node, "attr", None)
                nodes += [functions[name]] if name in functions and name not in names else []
                names.add(name)
        return names.isdisjoint(
            {"pack", "packed", *THROUGH_PRIVATE_SCRIPTS, *(bound for *_, bound in private_imports(source))}
        )

    items[:] = [item for item in items if not item.name.startswith(tuple(OUTDATED)) and is_public(item)]


@pytest.mark.slow
def test_the_releases_public_tests_pass(tmp_path):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "tests", "pyproject.toml"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks the commit {RELEASE}")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    for name in ("README.md", "docs", "examples", "bench"):
        (tmp_path / name).symlink_to(ROOT / name)
    shutil.copy(__file__, tmp_path / "released.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "released"]
    result = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    print(result.stdout[-20000:])
    assert result.returncode == 0, result.stderr
