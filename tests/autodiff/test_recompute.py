"""rev_block and recompute_grad, which both run a function again in backward."""

import contextlib
import copy
import dataclasses
import functools
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close

from raymoe import MoE, gradients, recompute_grad, rev_block
from raymoe.config import TrainingError
from raymoe.testing import compute_gradient, max_error

SAME = {"rtol": 0, "atol": 0}


def reversed_(x1, x2, f, g, layers):
    return rev_block(x1, x2, f, g, layers)


def recomputed(x1, x2, f, g, layers):
    return rev_block(x1, x2, recompute_grad(f), recompute_grad(g), layers, is_training=False)


def nested(x1, x2, f, g, layers):
    return recompute_grad(rev_block)(x1, x2, recompute_grad(f), g, layers)


def stored(x1, x2, f, g, layers):
    return rev_block(x1, x2, f, g, layers, is_training=False)


either = pytest.mark.parametrize("run", [reversed_, recomputed])


def mlp(dtype=torch.float32):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 4)).to(dtype)


def pair(dtype=torch.float32, scale=1.0, shape=(3, 4)):
    return [(scale * torch.randn(shape)).to(dtype).requires_grad_() for _ in range(2)]


def outcome(run, xs, f, g, leaves, layers=3):
    torch.manual_seed(5)
    ys = run(*xs, f, g, layers)
    grads = torch.autograd.grad(ys[0].sin().sum() + ys[1].cos().sum(), leaves)
    return ys, grads, torch.get_rng_state()


@pytest.mark.parametrize("run", [reversed_, recomputed, nested])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [0.02, 1e4])
def test_shared_branches_with_dropout_give_the_stored_bits(run, dtype, scale):
    xs, f, g = pair(dtype, scale), mlp(dtype), mlp(dtype)
    leaves = [*xs, *f.parameters(), *g.parameters()]
    assert_close(outcome(run, xs, f, g, leaves, 24), outcome(stored, xs, f, g, leaves, 24), **SAME)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-10)])
@pytest.mark.parametrize("scale", [0.02, 1.0, 1e4])
def test_lists_and_side_inputs_follow_the_formula(dtype, tolerance, scale):
    xs, sides = pair(dtype, scale), pair(dtype, scale)
    weights = [(0.3 * torch.randn(4, 4, dtype=dtype)).requires_grad_() for _ in range(4)]
    fs, gs = ([lambda x, side, w=w: x @ w + side[0] for w in part] for part in (weights[:2], weights[2:]))
    y1, y2 = xs
    for f, g in zip(fs, gs, strict=True):
        y1 = y1 + f(y2, sides[:1])
        y2 = y2 + g(y1, sides[1:])
    ys, leaves = rev_block(*xs, fs, gs, 2, sides[:1], sides[1:]), [*xs, *sides, *weights]
    for got, wanted in zip([*ys, *gradients(ys, leaves)], [y1, y2, *gradients([y1, y2], leaves)], strict=True):
        assert (got - wanted).norm() <= tolerance * wanted.norm()


@either
def test_closed_over_tensors_used_inside_and_outside_get_the_stored_bits(run):
    xs, weight = pair(), torch.randn(4, 4, requires_grad=True)

    def around(block):
        def whole(x1, x2, _f, _g, layers):
            derived = weight.tanh()
            y1, y2 = block(x1 @ weight, x2, lambda x: (x @ weight).sin() @ weight, lambda x: x @ derived, layers)
            return y1 @ weight, y2

        return outcome(whole, xs, None, None, [*xs, weight])

    assert_close(around(run), around(stored), **SAME)


@either
def test_autocast_is_replayed_though_backward_runs_outside_it(run):
    xs, f, g = pair(), mlp(), mlp()
    leaves = [*xs, *f.parameters(), *g.parameters()]
    cast = torch.autocast("cpu", torch.bfloat16)
    got = outcome(cast(run), xs, f, g, leaves)
    assert_close(got, outcome(cast(stored), xs, f, g, leaves), **SAME)
    assert not torch.equal(got[0][0], outcome(stored, xs, f, g, leaves)[0][0])


@either
@pytest.mark.parametrize("kind", ["module", "closure", "functional", "spectral"])
def test_running_statistics_move_once(run, kind):
    xs, original = pair(shape=(5, 2, 6)), nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2))
    if kind == "spectral":  # its result depends on a buffer that each call moves
        nn.utils.parametrizations.spectral_norm(original[0])

    def result(block):
        net = copy.deepcopy(original)
        conv, norm = net
        f = {
            "closure": lambda x: norm(conv(x)),
            "functional": lambda x: F.batch_norm(
                conv(x), norm.running_mean, norm.running_var, *norm.parameters(), True
            ),
        }.get(kind, net)
        return outcome(block, xs, f, torch.tanh, [*xs, *net.parameters()]), net.state_dict()

    assert_close(result(run), result(stored), **SAME)


class Counting(nn.Module):
    """Its result depends on a buffer that each call moves."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, _side_inputs=None):
        self.calls += 1
        return (x * self.calls.clone()).sin()


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: recompute_grad(m.forward)(x),
        lambda m, x: recompute_grad(Counting.forward)(m, x),
        lambda m, x: recompute_grad(functools.partial(Counting.forward, m))(x),
        lambda m, x: recompute_grad(lambda x: m.forward(x))(x),
        lambda m, x: rev_block(0 * x, x, m.forward, torch.tanh)[0],
        lambda m, x: rev_block(0 * x, x, m.forward, torch.tanh, f_side_input=[x])[0],
    ],
)
def test_buffers_move_once_though_the_module_is_never_called(call):
    module, (x, _) = Counting(), pair()
    call(module, x).sum().backward()
    assert module.calls == 1
    assert_close(x.grad, x.cos())


@either
def test_a_later_call_may_move_a_buffer_that_this_one_only_read(run):
    norm, xs = nn.BatchNorm1d(4).eval(), pair()
    expected = gradients(stored(*xs, copy.deepcopy(norm), torch.tanh, 2), xs)
    ys = run(*xs, norm, torch.tanh, 2)
    norm.train()(xs[0])
    assert_close(gradients(ys, xs), expected, **SAME)


@either
def test_a_buffer_may_need_a_gradient(run):
    f, xs, weight = nn.Linear(4, 4), pair(), torch.randn(4, 4, requires_grad=True)
    del f.weight
    f.register_buffer("weight", weight)
    leaves = [*xs, weight]
    assert_close(outcome(run, xs, f, torch.tanh, leaves), outcome(stored, xs, f, torch.tanh, leaves), **SAME)


@either
@pytest.mark.parametrize("norm", [functools.partial(F.batch_norm, training=True), F.instance_norm])
def test_loose_statistics_move_once_beside_a_frozen_transformer_layer(run, norm):
    frozen = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().requires_grad_(False)
    xs = pair(shape=(2, 9, 16))

    def result(block):
        statistics = torch.zeros(9), torch.ones(9)
        return outcome(block, xs, lambda x: norm(x + frozen(x.detach()), *statistics), torch.tanh, xs), statistics

    assert_close(result(run), result(stored), **SAME)


@either
def test_a_frozen_transformer_layer_takes_the_same_path_again(run):
    frozen = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().requires_grad_(False)
    head, xs = nn.Linear(16, 16), pair(shape=(2, 9, 16))

    def f(x):
        return head(frozen(x.detach()))

    leaves = [*xs, *head.parameters()]
    assert_close(outcome(run, xs, f, torch.tanh, leaves), outcome(stored, xs, f, torch.tanh, leaves), **SAME)


@either
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, BaseTorchFunctionMode])
def test_a_frozen_encoder_may_fail_or_run_under_a_mode_of_the_users(run, mode):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    frozen, xs = nn.TransformerEncoder(layer, 2).eval().requires_grad_(False), pair(shape=(2, 9, 16))
    pads = torch.arange(9) >= torch.tensor([[9], [5]])

    def result(block):
        statistics = torch.zeros(9), torch.ones(9)

        def f(x):
            with pytest.raises(AssertionError, match="embedding dimension"):
                frozen(x[..., :3])
            with mode():
                encoded = frozen(x.detach(), src_key_padding_mask=pads)
            return F.batch_norm(x + encoded, *statistics, training=True)

        return outcome(block, xs, f, torch.tanh, xs), statistics

    assert_close(result(run), result(stored), **SAME)
    assert not torch.overrides.has_torch_function(xs)


@either
def test_the_choice_of_attention_kernel_is_replayed(run):
    xs = pair(shape=(2, 2, 5, 8))

    def result(block):
        with sdpa_kernel(SDPBackend.MATH):
            ys = block(*xs, lambda x: F.scaled_dot_product_attention(x, x, x), torch.tanh, 2)
        return torch.autograd.grad(sum(ys).sum(), xs)

    assert_close(result(run), result(stored), **SAME)


@pytest.mark.parametrize("run", [reversed_, recomputed, nested])
def test_a_branch_may_take_gradients_itself(run):
    xs, energy = pair(torch.float64), mlp(torch.float64)

    def force(x):
        return -gradients(energy(x), x)[0]

    leaves = [*xs, energy[0].weight]
    assert_close(outcome(run, xs, force, force, leaves), outcome(stored, xs, force, force, leaves), **SAME)


@either
def test_a_branch_that_collects_its_losses_leaks_nothing(run):
    def step():
        losses, xs = [], pair()

        def f(x):
            losses.append(x.square().mean())
            return x.sin()

        ys = run(*xs, f, f, 3)
        (sum(ys).sum() + sum(losses)).backward()
        return weakref.ref(f)

    branch = step()
    gc.collect()
    assert branch() is None


@pytest.mark.parametrize("is_training", [True, False])
def test_a_branch_that_overwrites_its_stream_is_refused(is_training):
    with pytest.raises(ValueError, match="g of layer 0 changed its input in place"):
        rev_block(*pair(), torch.sin, nn.ReLU(inplace=True), is_training=is_training)


def test_an_argument_may_come_from_inference_mode():
    with torch.inference_mode():
        bias = torch.randn(4)
    x, _ = pair()
    recompute_grad(lambda x, bias: (x + bias).sin())(x, bias).sum().backward()
    assert torch.equal(x.grad, (x + bias).cos())


@dataclasses.dataclass
class Output:
    parts: list


def test_a_result_inside_a_dataclass_is_checked_too():
    scales, (x, _) = iter([1, 2]), pair()
    result = recompute_grad(lambda x: Output([Output([(x * next(scales)).sin()])]))(x)
    with pytest.raises(TrainingError, match="different result"):
        result.parts[0].parts[0].sum().backward()


@either
def test_tied_and_noisy_routes_and_the_auxiliary_loss_survive(run):
    layer, xs = MoE(4, 4, 6, 2, 2), pair(shape=(2, 5, 4))
    layer.router.weight.detach()[3:] = layer.router.weight[:3]

    def result(block):
        losses = []

        def g(x):
            y, aux_loss, _ = layer(x + 0.1 * torch.randn_like(x))
            losses.append(aux_loss)
            return y

        torch.manual_seed(1)
        y1, y2 = block(*xs, torch.sin, g, 3)
        aux_loss, leaves = sum(losses), [*xs, *layer.parameters()]
        return gradients([aux_loss], leaves), gradients([y1, y2, aux_loss], leaves)

    got = result(run)
    assert got[0][2].abs().max() > 0
    assert_close(got, result(stored), **SAME)


@either
def test_two_forwards_a_frozen_branch_constant_inputs_and_two_backwards(run):
    f, g, xs = mlp().requires_grad_(False), mlp(), [x.detach() for x in pair()]

    def result(block):
        torch.manual_seed(1)
        first, second = block(*xs, f, g, 2), block(*xs[::-1], f, g, 3)
        loss = (first[0] * second[1]).sum()
        g.eval()
        grads = [torch.autograd.grad(loss, list(g.parameters()), retain_graph=True) for _ in range(2)]
        g.train()
        return grads

    assert_close(result(run), result(stored), **SAME)


@either
def test_a_compiled_branch_gets_the_gradients_of_the_plain_one(run):
    xs, f = pair(), mlp()
    leaves = [*xs, *f.parameters()]
    compiled = torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True)
    assert_close(outcome(run, xs, compiled, compiled, leaves, 12), outcome(stored, xs, f, f, leaves, 12), **SAME)


@either
def test_second_derivatives_are_those_of_stored_activations(run):
    xs, f, g = pair(torch.float64), mlp(torch.float64).eval(), mlp(torch.float64).eval()
    leaves = [*xs, *f.parameters()]

    def second(block):
        return gradients([grad.square() for grad in gradients(block(*xs, f, g, 3), leaves)], leaves)

    assert_close(second(run), second(stored), rtol=1e-12, atol=1e-14)


def test_the_fp64_grid_is_fine_enough_for_finite_differences():
    f, g = mlp(torch.float64).eval(), mlp(torch.float64).eval()
    jacobians = compute_gradient(lambda *xs: torch.cat(rev_block(*xs, f, g, 3)), pair(torch.float64), delta=1e-5)
    assert max_error(*jacobians) < 2e-8


@pytest.mark.parametrize(("run", "alive"), [(reversed_, 0), (recomputed, 0), (stored, 12)])
def test_activations_are_not_kept(run, alive):
    storages = []

    def f(x):
        hidden = x.tanh()
        storages.append(weakref.ref(hidden.untyped_storage()))
        return hidden.sin()

    gc.disable()  # nothing may wait for the collector
    try:
        ys = run(*pair(), f, f, 6)
        assert sum(storage() is not None for storage in storages) == alive
        sum(ys).sum().backward()
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()


@either
@pytest.mark.parametrize(
    "unsteady",
    [
        lambda x, call: x.sin() * (1 + 1e-6 * random.random()),
        lambda x, call: x.sin().roll(call, 0),
        lambda x, call: x.sin().roll(call, 1),
        lambda x, call: x.sin() * (-1) ** call,
        lambda x, call: x.sin() if call else x.sin().sin(),
    ],
)
def test_a_branch_that_differs_the_second_time_raises(run, unsteady):
    random.seed(0)
    calls, xs = iter(range(9)), pair(shape=(4, 4))
    ys = run(*xs, lambda x: unsteady(x, next(calls)), torch.tanh, 1)
    with pytest.raises(TrainingError, match="different result"):
        sum(ys).sum().backward()
    assert xs[1].grad is None


@either
def test_a_branch_that_overwrites_what_its_backward_needs_raises(run):
    ys = run(*pair(), lambda x: x.sigmoid().mul_(2), torch.tanh, 1)
    with pytest.raises(TrainingError, match="changes in place"):
        sum(ys).sum().backward()


@either
def test_a_parameter_changed_before_backward_raises(run):
    f = nn.Linear(4, 4)
    ys = run(*pair(), f, torch.tanh, 1)
    with torch.no_grad():
        f.weight += 1
    with pytest.raises(TrainingError, match="changed in place"):
        sum(ys).sum().backward()


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("where", ["input", "branch"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 2e9, 1e30])
def test_values_that_the_integers_cannot_hold_are_loud(is_training, where, value):
    x1, x2 = pair()
    spike = torch.zeros(3, 4).index_fill(1, torch.tensor([0]), value)
    f = (lambda x: x.tanh() + spike) if where == "branch" else torch.tanh
    ys = rev_block(x1 + spike if where == "input" else x1, x2, f, torch.tanh, 4, is_training=is_training)
    sum(ys).sum().backward()
    assert all(tensor.isnan().all() for tensor in (*ys, x1.grad, x2.grad))


def test_a_sum_that_grows_out_of_range_is_loud():
    y1, _ = rev_block(torch.zeros(1), torch.zeros(1), lambda x: x * 0 + 2.0**29, torch.zeros_like, 8)
    assert y1.isnan()


def test_recompute_grad_decorates_methods_and_takes_nests_and_keywords():
    class Net(nn.Linear):
        @recompute_grad
        def forward(self, inputs, *, power):
            return {"y": super().forward(inputs["a"] * inputs["b"][0]) ** power, "note": "kept"}

    net, (a, b) = Net(4, 4), pair()
    got = net({"a": a, "b": [b]}, power=3)
    assert got["note"] == "kept"
    leaves = [a, b, *net.parameters()]
    assert_close(gradients([got["y"]], leaves), gradients([F.linear(a * b, *net.parameters()) ** 3], leaves), **SAME)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="f has 1 entries, but num_layers=2"):
        rev_block(*pair(), [torch.sin], torch.sin, 2)
    with pytest.raises(TypeError, match="g must be a callable"):
        rev_block(*pair(), torch.sin, 3)
    with pytest.raises(ValueError, match=r"g of layer 0 returned shape \(4, 3\)"):
        rev_block(*pair(), torch.sin, torch.t)
