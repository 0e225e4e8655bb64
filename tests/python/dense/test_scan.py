"""The scan's op against the definition of each rule, a token at a time in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from kt_kernel import _core
from kt_kernel.ops.dense._scan import scan
from kt_kernel.ops.dense._threads import Threads

KEY_HEADS = 2
ONE_THREAD = Threads(1)
# "softplus" is KDA with its forget gate inside the op.
RULES = ["delta", "kda", "softplus", "mamba"]
every_rule = pytest.mark.parametrize("rule", RULES)


def problem(
    batch=2, length=45, group=2, key=32, value=48, taps=4, decay=0.2, resumes=True, dtype=torch.float32, rule="delta"
):
    generator, by_channel = torch.Generator().manual_seed(length), rule in ("kda", "softplus")
    heads = KEY_HEADS * (1 if by_channel else group)
    channels = 2 * KEY_HEADS * key + heads * value

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    tensors = {
        "mixed": normal(batch, length, channels).to(dtype),
        "gate": normal(batch, length, heads * value).to(dtype),
        "log_decay": -decay * F.softplus(normal(batch, length, heads, *[key] * by_channel)),
        "beta": normal(batch, length, heads).sigmoid(),
        "taps": 0.5 * normal(taps, channels),
    }
    if rule == "mamba":
        tensors |= {"beta": F.softplus(normal(batch, length, heads)), "bias": normal(channels), "skip": normal(heads)}
    else:
        tensors["norm_weight"] = 1 + 0.5 * normal(value)
    if rule == "softplus":
        tensors["log_decay"] = 4 * normal(batch, length, heads, key).to(dtype)
        tensors["decay_weights"] = torch.stack([-decay * normal(heads * key).exp(), normal(heads * key)])
    if resumes:
        state = normal(batch, heads, *(value, key) if rule == "mamba" else (key, value))
        tensors |= {"history": normal(batch, taps - 1, channels), "state": 0.3 * state}
    return tensors


def convolved(mixed, taps, history, bias=0):
    seen = F.pad(mixed, (0, 0, len(taps) - 1, 0)) if history is None else torch.cat([history, mixed], 1)
    return F.silu(bias + sum(tap * seen[:, i : i + mixed.shape[1]] for i, tap in enumerate(taps)))


def for_each_head(heads, *tensors):
    return [x.unflatten(-1, (KEY_HEADS, -1)).repeat_interleave(heads // KEY_HEADS, 2) for x in tensors]


def delta_rule(
    mixed, gate, log_decay, beta, taps, norm_weight, decay_weights=None, history=None, state=None, activation="silu"
):
    (batch, _, heads), value = beta.shape, len(norm_weight)
    keys = (mixed.shape[-1] - heads * value) // 2
    q, k, v = convolved(mixed, taps, history).split([keys, keys, heads * value], -1)
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in for_each_head(heads, q, k))
    if decay_weights is not None:
        scales, biases = decay_weights.unflatten(-1, (heads, -1))
        log_decay = scales * F.softplus(log_decay + biases, threshold=50)
    if state is None:
        state = mixed.new_zeros(batch, heads, k.shape[-1], value)
    outputs = []
    tokens = q / q.shape[-1] ** 0.5, k, v.unflatten(-1, (heads, value)), log_decay.exp(), beta
    for q_t, k_t, v_t, alpha_t, beta_t in zip(*(x.unbind(1) for x in tokens), strict=True):
        state = alpha_t.view(batch, heads, -1, 1) * state
        update = beta_t[..., None] * (v_t - (k_t[..., None] * state).sum(-2))
        state = state + k_t[..., None] * update[..., None, :]
        outputs.append((q_t[..., None] * state).sum(-2))
    normalised = F.rms_norm(torch.stack(outputs, 1), (value,), norm_weight, 1e-6)
    return normalised.flatten(2) * getattr(F, activation)(gate), state


def mamba(mixed, gate, log_decay, beta, taps, bias, skip, history=None, state=None, activation="silu"):
    (batch, _, heads), keys = beta.shape, (mixed.shape[-1] - gate.shape[-1]) // 2
    x, b, c = convolved(mixed, taps, history, bias).split([gate.shape[-1], keys, keys], -1)
    x, (b, c) = x.unflatten(-1, (heads, -1)), for_each_head(heads, b, c)
    if state is None:
        state = mixed.new_zeros(batch, heads, x.shape[-1], b.shape[-1])
    outputs = []
    for x_t, b_t, c_t, alpha_t, dt in zip(*(one.unbind(1) for one in (x, b, c, log_decay.exp(), beta)), strict=True):
        state = alpha_t[..., None, None] * state + (dt[..., None] * x_t)[..., None] * b_t[..., None, :]
        outputs.append((state * c_t[..., None, :]).sum(-1) + skip[:, None] * x_t)
    return torch.stack(outputs, 1).flatten(2) * getattr(F, activation)(gate), state


def definition(**arguments):
    return (mamba if "skip" in arguments else delta_rule)(**arguments)


def ours(threads=ONE_THREAD, **arguments):
    arguments = {"rule": "mamba" if "skip" in arguments else "delta"} | arguments
    return scan(**arguments, threads=threads, key_heads=KEY_HEADS, returns_state=True)


def results(function, tensors, cast=torch.clone, **options):
    """Both outputs and every gradient."""
    leaves = {name: cast(tensor).requires_grad_() for name, tensor in tensors.items()}
    output, state = function(**leaves, **options)
    generator = torch.Generator().manual_seed(7)
    grads = [torch.randn(t.shape, generator=generator).bfloat16().to(t.dtype) for t in (output, state)]
    torch.autograd.backward([output, state], grads)
    return {"output": output.detach(), "final": state.detach()} | {name: leaf.grad for name, leaf in leaves.items()}


def assert_matches_the_definition(tensors, function=ours, **options):
    expected = results(definition, tensors, torch.Tensor.double, **options)
    for name, actual in results(function, tensors, **options).items():
        tolerance = 3e-3 if actual.dtype == torch.bfloat16 else 1e-4
        assert (actual - expected[name]).norm() <= tolerance * expected[name].norm() + 1e-12, name


@every_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_tier_gives_the_outputs_and_gradients_of_float64(tier, dtype, rule):
    assert_matches_the_definition(problem(dtype=dtype, rule=rule))


def test_heads_of_the_published_width_across_saved_states(tier):
    assert_matches_the_definition(problem(1, _core.SCAN_SAVED_EVERY + 3, 1, 128, 16, decay=0.01))
    assert_matches_the_definition(problem(1, 33, 1, 16, 128))
    assert_matches_the_definition(problem(1, 35, 1, 128, 16, rule="softplus"))


@pytest.mark.parametrize("rule", ["softplus", "mamba"])
def test_weak_decays_carry_the_other_rules_across_a_saved_state(rule):
    assert_matches_the_definition(problem(2, _core.SCAN_SAVED_EVERY + 3, 2, 16, 32, decay=0.003, rule=rule))


@pytest.mark.parametrize(("group", "value"), [(6, 64), (2, 272)])
def test_mambas_heads_may_share_a_key_among_several_threads(group, value):
    assert_matches_the_definition(problem(2, 35, group, 16, value, rule="mamba"))


@pytest.mark.parametrize("extra", [0, 1])
def test_lengths_that_end_at_a_saved_state(extra):
    assert_matches_the_definition(problem(2, 2 * _core.SCAN_SAVED_EVERY + extra, 2, 16, 16, decay=0.003))


@settings(max_examples=40)
@given(
    batch=st.integers(1, 3),
    length=st.sampled_from([1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 34, 64, 70]),
    group=st.integers(1, 3),
    key=st.sampled_from([16, 48, 80]),
    value=st.sampled_from([16, 32, 112]),
    taps=st.sampled_from([1, 2, 4, 40]),
    decay=st.sampled_from([0.0, 0.1, 3.0]),
    resumes=st.booleans(),
    rule=st.sampled_from(RULES),
    activation=st.sampled_from(["silu", "sigmoid"]),
)
def test_any_shape(activation, **shape):
    assert_matches_the_definition(problem(**shape), activation=activation)


@every_rule
@pytest.mark.parametrize(("threads", "pools"), [(2, 1), (5, 2)])
def test_the_threads_do_not_show_in_the_bits(threads, pools, rule):
    tensors = problem(3, 70, 6, rule=rule)
    actual = results(ours, tensors, threads=Threads(threads, pools))
    torch.testing.assert_close(actual, results(ours, tensors), rtol=0, atol=0)


@pytest.mark.parametrize("rule", ["delta", "kda", "mamba"])
def test_decays_that_underflow_leave_all_else_exact(rule):
    tensors = problem(length=70, rule=rule)
    tensors["log_decay"][:, ::5] = -200
    tensors["log_decay"][:, 11] = -torch.inf
    assert_matches_the_definition(tensors)


def test_channels_that_forget_at_once_may_lie_beside_channels_that_never_do():
    tensors = problem(length=70, rule="kda")
    tensors["log_decay"] *= torch.logspace(-4, 3, 32)
    assert_matches_the_definition(tensors)


@every_rule
def test_decays_that_are_all_strong_have_accurate_gradients(rule):
    tensors = problem(decay=5.0, rule=rule)
    if rule != "softplus":
        tensors["log_decay"] -= 8
    assert_matches_the_definition(tensors)


def test_inputs_may_be_parts_of_one_projection():
    def joined(mixed, gate, **others):
        gate, mixed, _ = torch.cat([gate, mixed, gate[..., :3]], -1).split([gate.shape[-1], mixed.shape[-1], 3], -1)
        return ours(mixed=mixed, gate=gate, **others)

    assert_matches_the_definition(problem(rule="mamba"), joined)


def test_padding_tokens_whose_inputs_are_zero():
    tensors = problem(resumes=False)
    for name in ("mixed", "gate"):
        tensors[name][0, :35] = tensors[name][1, -9:] = 0
    assert_matches_the_definition(tensors)


def test_a_run_of_equal_keys_is_stable():
    tensors = problem(length=96, decay=0.0)
    tensors["mixed"][:] = tensors["mixed"][:, :1].clone()
    tensors["beta"][:] = 0.99
    expected, _ = definition(**{name: tensor.double() for name, tensor in tensors.items()})
    torch.testing.assert_close(ours(**tensors)[0], expected.float(), rtol=1e-3, atol=1e-4)


def test_gates_may_lie_among_each_key_heads_channels():
    def interleaved(mixed, gate, **others):
        keys = (mixed.shape[-1] - gate.shape[-1]) // 2
        parts = *mixed.split([keys, keys, gate.shape[-1]], -1), gate
        together = torch.cat([part.unflatten(-1, (KEY_HEADS, -1)) for part in parts], -1).flatten(-2)
        return ours(mixed=together, gate=None, **others)

    assert_matches_the_definition(problem(), interleaved)


@pytest.mark.parametrize(
    ("rule", "name"),
    [*(("delta", name) for name in problem()), ("softplus", "decay_weights"), ("mamba", "bias"), ("mamba", "skip")],
)
def test_one_tensor_can_train_alone_through_either_output(rule, name):
    tensors = problem(rule=rule)
    for which in (0, 1):
        leaf, double = tensors[name].clone().requires_grad_(), tensors[name].double().requires_grad_()
        ours(**tensors | {name: leaf})[which].sum().backward()
        exact = definition(**{key: tensor.double() for key, tensor in tensors.items()} | {name: double})[which]
        expected = torch.autograd.grad(exact.sum(), double)[0] if exact.requires_grad else torch.zeros_like(double)
        assert (leaf.grad - expected).norm() <= 1e-4 * expected.norm()


def test_backward_keeps_only_the_inputs_and_a_state_now_and_then():
    tensors = problem(1, 4 * _core.SCAN_SAVED_EVERY, resumes=False)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes), lambda _: None):
        _, state = ours(**tensors | {"mixed": tensors["mixed"].requires_grad_()})
    assert sum(kept) == sum(tensor.nbytes for tensor in tensors.values()) + 3 * state.nbytes


@pytest.mark.parametrize("rule", ["delta", *(pytest.param(rule, marks=pytest.mark.slow) for rule in RULES[2:])])
def test_the_ops_pass_pytorchs_checks(rule):
    given = {name: tensor.requires_grad_() for name, tensor in problem(length=5, group=6, rule=rule).items()}
    names = "mixed", "gate", "log_decay", "beta", "taps", "bias", "decay_weights", "skip", "norm_weight", "history"
    options = KEY_HEADS, rule.replace("softplus", "delta"), "silu", 1e-6, [1, 0], True, True
    torch.library.opcheck(torch.ops.kt_moe.scan, (*map(given.get, names), given["state"], *options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": 24}, "width must be a multiple of 16, not 24"),
        ({"length": 0}, "at least one token"),
    ],
)
def test_shapes_that_the_kernel_lacks_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        ours(**problem(**changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rule": "rwkv"}, 'unknown rule "rwkv"'),
        ({"rule": "delta", "skip": torch.ones(4)}, "has no skip"),
        ({"log_decay": torch.zeros(2, 45, 4, 32)}, "a key head for each value head"),
        ({"decay_weights": torch.zeros(2, 64)}, "need a decay for each channel"),
    ],
)
def test_a_part_of_another_rule_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        ours(**problem() | changes)


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        *(("delta", name) for name in ("log_decay", "history", "state")),
        *(("softplus", name) for name in ("log_decay", "decay_weights")),
        *(("mamba", name) for name in ("bias", "skip", "state")),
    ],
)
def test_a_tensor_of_the_wrong_shape_is_named(rule, name):
    tensors = problem(rule=rule)
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        ours(**tensors | {name: tensors[name][..., 1:]})
