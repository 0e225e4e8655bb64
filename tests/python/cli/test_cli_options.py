"""Every load option that config.py declares reaches each way of loading a model, and the signatures stay."""

import inspect
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest
import torch
import yaml

import kt_kernel
from kt_kernel.base._arguments import flag, option
from kt_kernel.cli._options import build_parser
from kt_kernel.config import LoadOptions, load_options
from kt_kernel.integrations import _connecting, _pretrained
from kt_kernel.launch import _enable
from kt_kernel.train import _settings
from kt_kernel.train._folder import read_run
from kt_kernel.train._model import load_model

EVERY = load_options("training", "enable")
PLACEMENT = "weights='auto', threads=None, pools=None, gpu_experts=0, *, expert_parallel=False, packed_cache=None"
PLACEMENT += ", memory=None"
KERNELS = "dense_kernels=True, dense_weights='auto', keep_experts=False, products='auto'"


class Arrived(BaseException):
    """Ends a load as soon as its options are known."""


def unusual(name):
    """A value that is not the option's default, and the arguments that give it."""
    one = EVERY[name]
    if isinstance(one.default, bool):
        return not one.default, [flag(f"no_{name}" if one.default else name)]
    text = one.choices[-1] if one.choices else "1"
    return one.parse(text) if one.parse else text, [flag(name), text]


@pytest.fixture
def arriving(monkeypatch):
    """Calls a function, and returns the options with which it goes on to load a model."""

    def stop(*arguments, **_):
        raise Arrived(next(one for one in arguments if isinstance(one, LoadOptions)))

    def call(function, *arguments, **keywords):
        with pytest.raises(Arrived) as caught:
            function(*arguments, **keywords)
        return caught.value.args[0]

    monkeypatch.setattr(_pretrained, "load", stop)
    monkeypatch.setattr(_connecting, "offload", stop)
    monkeypatch.setattr(_enable, "patch_loading", lambda given: stop(LoadOptions(**given)))
    return call


def test_the_public_signatures_have_the_options_with_their_defaults():
    def shown(function):
        parameters = inspect.signature(function).parameters.values()
        return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))

    assert shown(kt_kernel.from_pretrained).startswith(f"(name_or_folder, {PLACEMENT}, {KERNELS}")
    assert shown(kt_kernel.from_pretrained).endswith(", **hf_kwargs)")
    assert shown(kt_kernel.offload_experts).startswith(f"(model, {PLACEMENT}, {KERNELS}")
    assert shown(kt_kernel.enable).startswith(f"({PLACEMENT}, adapt_experts=True, {KERNELS}")


def test_the_first_options_may_be_given_by_position(arriving):
    found = arriving(kt_kernel.offload_experts, None, "int8", 3, 2, 1)
    assert (found.weights, found.threads, found.pools, found.gpu_experts) == ("int8", 3, 2, 1)
    with pytest.raises(TypeError, match="positional"):
        kt_kernel.offload_experts(None, "int8", 3, 2, 1, True)
    with pytest.raises(TypeError, match="thraeds"):
        kt_kernel.enable(thraeds=2)


@pytest.mark.parametrize("name", EVERY)
def test_an_option_reaches_enable_through_the_launcher_and_its_variable(name, arriving, kt_moe, monkeypatch):
    value, arguments = unusual(name)
    variable = _enable.OPTIONS_VARIABLE
    monkeypatch.setattr(os, "execvpe", lambda _, __, environment: monkeypatch.setenv(variable, environment[variable]))
    kt_moe("run", *arguments, "program")
    assert arriving(kt_kernel.enable, **_enable.options_from_environment()) == LoadOptions(**{name: value})


def test_a_misspelt_option_in_the_variable_is_named(monkeypatch):
    monkeypatch.setenv("KT_MOE_OPTIONS", '{"thraeds": 2}')
    with pytest.raises(ValueError, match="KT_MOE_OPTIONS names thraeds"):
        _enable.options_from_environment()


@pytest.mark.parametrize("name", load_options("training"))
def test_an_option_reaches_the_functions(name, arriving, cli_checkpoint):
    value, _ = unusual(name)
    assert getattr(arriving(kt_kernel.from_pretrained, cli_checkpoint, **{name: value}), name) == value
    assert getattr(arriving(kt_kernel.offload_experts, None, **{name: value}), name) == value


@pytest.mark.slow
@pytest.mark.parametrize("command", ["chat", "verify"])
def test_the_options_reach_the_commands_that_run_a_model(command, arriving, kt_moe, cli_checkpoint):
    on, off = ([name for name, one in load_options().items() if (one.default is True) == is_on] for is_on in (1, 0))
    for names in (on, off):  # Switching something off may rule out another option.
        found = arriving(kt_moe, command, cli_checkpoint, *(word for name in names for word in unusual(name)[1]))
        assert [getattr(found, name) for name in names] == [unusual(name)[0] for name in names]


@pytest.mark.parametrize("name", load_options("training"))
def test_an_option_of_train_passes_from_its_flag_or_the_yaml_through_run_json(name, arriving, cli_checkpoint, tmp_path):
    def parsed(*arguments):
        common = ["train", "--output", str(tmp_path), "--gradient-checkpointing", "--device", "cuda"]
        given = vars(build_parser().parse_args([*common, *arguments]))
        return {key: given[key] for key in given.keys() - {"command", "traceback"}}

    value, arguments = unusual(name)
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({name: value}))
    assert parsed("--config", str(tmp_path / "a.yaml")) == parsed(*arguments)
    read_run(parsed(*arguments)).save()
    resumed, threads = read_run({"resume": tmp_path}), torch.get_num_threads()
    found = arriving(load_model, str(cli_checkpoint), resumed, torch.device("cpu"), None)
    torch.set_num_threads(threads)
    assert getattr(found, name) == value


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_keeps_its_settings_and_takes_new_ones_as_they_were_before(version, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Later(_settings.Settings):
        memory: int = option(0, "")
        plans: bool = option(True, "", earlier=False)

    monkeypatch.setattr(_settings, "Settings", Later)
    folder = Path(__file__).with_name(f"run-version-{version}")
    stored = json.loads((folder / "run.json").read_text())["settings"]
    stored.pop("no_dense_kernels", None)
    expected = {"rules": version, "assistant_only": False, "dense_kernels": version == 2, "memory": 0, "plans": False}
    assert asdict(read_run({"resume": folder}).settings).items() >= (stored | expected).items()
