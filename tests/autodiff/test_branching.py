import contextlib
import copy
import dataclasses
import functools
import logging
import random
import types
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from raymoe.autodiff.branching import cond
from raymoe.autodiff.gradients import gradients
from raymoe.autodiff.recompute import recompute_grad
from raymoe.autodiff.reversible import rev_block
from raymoe.testing import compute_gradient, max_error

INCOMPATIBLE = "return values of true_fn and false_fn are incompatible"
either_way = pytest.mark.parametrize("holds", [True, False])


def leaf(value):
    return torch.tensor(value, requires_grad=True)


def probe_to_the_end(branch):
    """Probes a branch that returns a tensor. The error proves that the probe did not give up on the way."""
    with pytest.raises(ValueError, match=INCOMPATIBLE):
        cond(True, None, branch)


@dataclasses.dataclass
class Output:
    y: torch.Tensor
    loss: torch.Tensor | None


@either_way
@pytest.mark.parametrize("kind", [bool, np.bool_, torch.tensor, lambda holds: torch.tensor([[holds]])])
def test_branches_may_differ_in_shape_and_type(holds, kind):
    a, b = torch.ones(2, 3, dtype=torch.int32), torch.zeros(5)
    assert cond(kind(holds), lambda: a, lambda: b) is (a if holds else b)


@either_way
def test_matching_nests_come_back_as_they_are(holds):
    x = torch.ones(2)
    a, b = (x, {"p": [x, None], "q": 1}), [x > 0, {"q": x, "p": (x.sum(), None)}]
    assert cond(holds, lambda: a, lambda: b) is (a if holds else b)


@either_way
def test_a_missing_branch_returns_none(holds):
    assert cond(holds) is None
    assert cond(holds, lambda: None) is None
    assert cond(holds, None, lambda: None) is None


@either_way
@pytest.mark.parametrize(
    ("true_fn", "false_fn"),
    [
        (None, lambda: torch.ones(1)),
        (lambda: torch.ones(1), lambda: None),
        (lambda: torch.ones(1), lambda: (torch.ones(1), torch.ones(1))),
        (lambda: [torch.ones(1), None], lambda: [torch.ones(1), torch.ones(1)]),
        (lambda: {"a": torch.ones(1)}, lambda: {"b": torch.ones(1)}),
        (lambda: Output(torch.ones(1), None), lambda: Output(torch.ones(1), torch.ones(1))),
    ],
)
def test_different_nests_are_refused_whichever_is_taken(holds, true_fn, false_fn):
    with pytest.raises(ValueError, match=INCOMPATIBLE):
        cond(torch.tensor(holds), true_fn, false_fn)


@either_way
def test_the_error_gives_the_name_and_both_nests_in_order(holds):
    with pytest.raises(ValueError, match=r"^skip: .*None against \['value', 'value'\]"):
        cond(holds, None, lambda: (1, 2), "skip")


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((True, torch.ones(1)), TypeError, "true_fn must be callable"),
        ((True, None, [print]), TypeError, "false_fn must be callable"),
        ((True, None, None, 3), TypeError, "name must be a string"),
        ((None,), TypeError, "pred must be a bool.*NoneType"),
        ((1,), TypeError, "pred must be a bool.*int"),
        ((torch.ones(1),), TypeError, "pred must be a bool.*float32"),
        ((torch.tensor([True, False]),), ValueError, r"one element, not shape \(2,\)"),
        ((torch.zeros(0, dtype=torch.bool),), ValueError, r"one element, not shape \(0,\)"),
    ],
)
def test_bad_arguments_are_named(args, error, message, check):
    with pytest.raises(error, match=message):
        cond(*args, check=check)


def test_without_the_check_the_other_branch_is_never_called():
    other = mock.Mock()
    assert cond(True, lambda: 1, other, check=False) == 1
    other.assert_not_called()


def test_gradients_follow_the_path_taken():
    a, b = leaf(1.23), leaf(1.25)
    y = cond(a - b < -1, lambda: a, lambda: b)
    assert y.item() == 1.25
    assert [grad.item() for grad in gradients([y], [a, b])] == [0, 1]


def test_gradients_pass_through_a_nested_cond():
    a, b = leaf(1.23), leaf(1.24)
    y = cond(a < b, lambda: cond(a - b < -1, lambda: a + b, lambda: a * b), lambda: cond(a == b, lambda: a, lambda: b))
    assert y.item() == pytest.approx(1.5252)
    assert [grad.item() for grad in gradients([y], [a, b])] == pytest.approx([1.24, 1.23])


@pytest.mark.parametrize("kind", [int, torch.tensor])
@pytest.mark.parametrize("step", range(10))
def test_nested_conds_pick_one_of_four(step, kind):
    i, a = kind(step), leaf(2.0 * step)
    y = cond(
        i < 5,
        lambda: cond(i < 3, lambda: a - a, lambda: a + a),
        lambda: cond(i < 8, lambda: a * a, lambda: a / a),
    )
    assert y.item() == [0, 0, 0, 12, 16, 100, 144, 196, 1, 1][step]
    assert gradients([y], [a])[0].item() == [0, 0, 0, 2, 2, 20, 24, 28, 0, 0][step]


def test_a_nan_in_the_other_branch_does_not_leak():
    x, poison = leaf(-2.0), leaf(float("nan"))
    y = cond(x < 0, lambda: x * 3, lambda: x.sqrt() * poison)
    assert [grad.item() for grad in gradients([y], [x, poison])] == [3, 0]
    y.backward()
    assert x.grad == 3 and poison.grad is None


@pytest.mark.parametrize("seed", range(5))
def test_a_random_tree_of_conds_equals_plain_ifs(seed):
    def tree(choose, x, node):
        rng = random.Random(f"{seed} {node}")
        x = rng.choice([torch.sin, torch.square, F.dropout, torch.tanh])(x)
        if node >= 8:
            return x
        pred = rng.choice([x.sum() > 0, True, False])
        return choose(pred, lambda: tree(choose, x, 2 * node), lambda: tree(choose, x, 2 * node + 1))

    def run(choose):
        torch.manual_seed(seed)
        x = torch.randn(6, requires_grad=True)
        y = tree(choose, x, 1)
        return y, gradients(y, x), torch.rand(1)

    torch.testing.assert_close(run(cond), run(lambda pred, a, b: a() if pred else b()), atol=0, rtol=0)


def test_the_other_branch_computes_nothing():
    x = torch.ones(1)
    probe_to_the_end(lambda: x.expand(2**25, 2**25) + x)  # petabytes, were it real
    with FlopCounterMode(display=False) as counter:
        probe_to_the_end(lambda: torch.ones(4, 4) @ torch.ones(4, 4))
    assert counter.get_total_flops() == 0


def test_the_probe_leaves_data_version_and_history_of_real_tensors():
    x, total = leaf([1.0, 2.0]), torch.ones(2)
    y = x.exp()  # saves y, so backward fails if its version moves
    probe_to_the_end(lambda: y.mul_(2) + total.add_(x))
    assert total.tolist() == [1, 1] and not total.requires_grad
    assert torch.equal(gradients(y, x)[0], x.exp())


def test_the_probe_leaves_batch_norm_statistics():
    norm, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    before = copy.deepcopy(norm.state_dict())
    probe_to_the_end(lambda: norm(x))
    torch.testing.assert_close(norm.state_dict(), before, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrap", [torch.jit.script, lambda module: torch.compile(module, backend="eager")])
def test_the_probe_leaves_compiled_modules(wrap):
    norm, x = wrap(nn.BatchNorm1d(3)), torch.randn(4, 3)
    expected = norm(x)
    before = copy.deepcopy(norm.state_dict())
    cond(True, lambda: x, lambda: norm(x))
    torch.testing.assert_close(norm.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(norm(x), expected)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.calls, self.tables, self.history = 0, {}, []

    def forward(self):
        self.calls += 1
        self.last = self.tables[4] = torch.arange(4)
        self.history.append(self.last)
        self.mean = self.mean + 1
        return self.mean


@pytest.mark.parametrize("reach", [lambda m: m, lambda m: m.forward, lambda m: lambda: m.forward()])
def test_the_probe_leaves_no_fake_tensor_on_a_module(reach):
    module = Stateful()
    mean = module.mean
    probe_to_the_end(reach(module))
    assert module.mean is mean and not hasattr(module, "last")
    assert (module.calls, module.tables, module.history) == (0, {}, [])


def evaluate(model, x):
    model.eval()
    y = model(x)
    model.train()
    return y


def evaluate_to_a_number(model, x):
    model.eval()
    number = model(x).sum().item()  # the probe ends here
    model.train()
    return number


def with_other_weights(model, x):
    return torch.func.functional_call(model, {name: 2 * each for name, each in model.named_parameters()}, (x,))


@pytest.mark.parametrize(
    "use",
    [
        evaluate,
        evaluate_to_a_number,
        with_other_weights,
        lambda model, x: model.to("cpu")(x),
        lambda model, x: model.half(),
        lambda model, x: model.requires_grad_(False),
        lambda model, x: model.zero_grad(),
        lambda model, x: model.pop(0),
        lambda model, x: model[0].register_forward_hook(lambda *_: 1 / 0),
        lambda model, x: model.load_state_dict({name: 0 * each for name, each in model.state_dict().items()}),
    ],
)
@pytest.mark.parametrize("reach", ["closure", "partial", "attribute"])
def test_a_model_is_as_it_was_however_the_other_branch_reaches_it(use, reach):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())), torch.randn(4, 3)
    twin, trainer = copy.deepcopy(model), types.SimpleNamespace(model=model)
    branch = {
        "closure": lambda: use(model, x),
        "partial": functools.partial(use, model, x),
        "attribute": lambda: use(trainer.model, x),
    }[reach]

    def step(net):
        torch.manual_seed(0)
        net(x).square().sum().backward()
        return [each.grad.clone() for each in net.parameters()], net.state_dict()

    parameters = list(model.parameters())
    step(model), step(twin)
    with contextlib.suppress(ValueError):  # whether the nests match is beside the point
        cond(True, None, branch)
    assert all(module.training for module in model.modules())
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    torch.testing.assert_close(step(model), step(twin), atol=0, rtol=0)


def test_an_optimizer_takes_no_step_in_the_other_branch():
    x = leaf([1.0, 2.0])
    optimizer = torch.optim.Adam([x], lr=0.5)
    x.sum().backward()
    cond(False, optimizer.step)
    assert not optimizer.state
    cond(True, optimizer.step)
    assert x.tolist() == pytest.approx([0.5, 1.5])


@pytest.mark.parametrize("name", ["StepLR", "CosineAnnealingWarmRestarts"])
def test_a_scheduler_takes_no_step_in_the_other_branch(name):
    optimizer = torch.optim.SGD([leaf([1.0])], lr=0.5)
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, 2)
    optimizer.step()
    for holds in (False, False, True, False):
        cond(holds, scheduler.step)
    assert scheduler.last_epoch == 1
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.5 if name == "StepLR" else 0.25)


def test_a_fake_tensor_that_escapes_fails_loudly():
    escaped = []
    cond(True, None, lambda: escaped.append(torch.ones(2)))
    with pytest.raises(AssertionError, match="FakeTensor"):
        escaped[0] + torch.ones(2)


def test_a_lazy_module_waits_for_its_first_real_call():
    lazy = nn.LazyLinear(2)
    cond(True, lambda: torch.ones(2), lambda: lazy(torch.ones(5)))
    assert lazy.has_uninitialized_params()
    x = torch.ones(3)
    assert torch.equal(lazy(x), F.linear(x, lazy.weight, lazy.bias))


def test_autocast_caches_no_fake_weight():
    layer, x = nn.Linear(3, 3), torch.randn(2, 3)
    with torch.autocast("cpu", torch.bfloat16):
        probe_to_the_end(lambda: layer(x))
        y = layer(x)
    assert torch.equal(y, F.linear(x.bfloat16(), layer.weight.bfloat16(), layer.bias.bfloat16()))


def test_the_probe_restores_random_state():
    def seed(value):
        for library_seed in torch.manual_seed, random.seed, np.random.seed:
            library_seed(value)

    def draw():
        return torch.rand(1) + random.random() + np.random.rand()

    seed(1)
    expected = draw()
    seed(1)
    probe_to_the_end(lambda: (seed(2), draw()))
    assert draw() == expected


def test_an_enclosing_hook_sees_nothing_of_the_probe():
    x, packed = leaf([1.0, 2.0]), []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda saved: saved):
        probe_to_the_end(lambda: x.sin() * x)
    assert packed == []


@pytest.mark.parametrize("reentrant", [True, False])
def test_cond_works_inside_a_checkpoint(reentrant):
    def f(x):
        return cond(x.sum() > 0, lambda: x.sin(), lambda: x.exp() * x).square()

    x = leaf([1.0, 2.0])
    checkpoint(f, x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(x.grad, gradients(x.sin().square(), x)[0])


def reversed_twice(f):
    return lambda x: sum(rev_block(x, x, f, f, num_layers=2))


@either_way
@pytest.mark.parametrize("wrap", [recompute_grad, reversed_twice])
@pytest.mark.parametrize("inside", [True, False], ids=["cond inside", "cond outside"])
def test_cond_combines_with_blocks_that_run_again(holds, wrap, inside):
    def run(choose):
        torch.manual_seed(0)
        a, b = (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()) for _ in range(2))
        x = torch.randn(4, 3, requires_grad=True)
        if inside:
            y = wrap(lambda h: choose(holds, lambda: a(h), lambda: b(h)))(x)
        else:
            y = choose(holds, lambda: wrap(a)(x), lambda: wrap(b)(x))
        y.square().sum().backward()
        return y, [each.grad for each in (x, *a.parameters(), *b.parameters())], a.state_dict(), b.state_dict()

    torch.testing.assert_close(run(cond), run(lambda pred, a, b: a() if pred else b()), atol=0, rtol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_check_works_where_autograd_is_off(mode):
    layer = nn.Linear(2, 2)
    with mode():
        x = torch.ones(2)
        probe_to_the_end(lambda: layer(x))


def test_a_backward_in_the_other_branch_reaches_no_real_tensor():
    x = leaf([1.0, 2.0])
    cond(True, None, lambda: checkpoint(torch.sin, x, use_reentrant=True).sum().backward())
    assert x.grad is None


def fall_back(x):
    try:
        return x.sum().item()
    except RuntimeError:
        return None


def warn_and_raise(x):
    warnings.warn("noise", stacklevel=1)
    raise KeyError


@pytest.mark.parametrize(
    "untraceable",
    [
        lambda x: (x.nonzero(), x),
        lambda x: (cond(x.sum() > 0, lambda: x, lambda: -x), x),
        lambda x: (x.numpy(), x),
        lambda x: (x.data_ptr(), x),
        lambda x: x @ torch.ones(7, 7),
        fall_back,
        warn_and_raise,
    ],
)
def test_an_untraceable_branch_goes_unchecked_in_silence(untraceable, capfd, recwarn, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler])
    x = torch.ones(2, 3)
    assert cond(True, lambda: x, lambda: untraceable(x)) is x
    assert capfd.readouterr() == ("", "") and not recwarn.list and not caplog.records


def test_an_error_in_the_branch_taken_is_raised():
    with pytest.raises(ZeroDivisionError):
        cond(True, lambda: 1 / 0)


class Alternating(nn.Module):
    """Even steps take a linear branch, and odd ones batch norm. `nested` of the two reach theirs by a second cond."""

    def __init__(self, nested):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.linear, self.norm = nn.Linear(4, 3), nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.nested = nested
        self.double()

    def forward(self, x, labels, step):
        hidden, even = self.stem(x).tanh(), torch.tensor(step) % 2 == 0
        linear, norm = lambda: self.linear(hidden), lambda: self.norm(hidden)
        if self.nested is None:  # the reference
            return F.cross_entropy(linear() if even else norm(), labels)
        if_even = (lambda: cond(even, linear, norm)) if self.nested >= 1 else linear
        if_odd = (lambda: cond(~even, norm, linear)) if self.nested == 2 else norm
        return F.cross_entropy(cond(even, if_even, if_odd), labels)


any_nesting = pytest.mark.parametrize("nested", [0, 1, 2], ids=["plain", "half nested", "fully nested"])


def batch(seed, size):
    x = torch.randn(size, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


@any_nesting
@pytest.mark.parametrize("step", [0, 1])
def test_the_alternating_network_agrees_with_finite_differences(nested, step):
    network, (x, labels) = Alternating(nested), batch(0, 3)
    names, parameters = zip(*network.named_parameters(), strict=True)

    def loss(x, *parameters):
        return torch.func.functional_call(network, dict(zip(names, parameters, strict=True)), (x, labels, step))

    assert max_error(*compute_gradient(loss, [x, *parameters])) < 1e-8


def train(nested):
    network, (x, labels) = Alternating(nested), batch(dist.get_rank() if dist.is_initialized() else 0, 16)
    model = network
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(20):
        optimizer.zero_grad()
        loss = model(x, labels, step)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-2] < 0.7 * losses[0] and losses[-1] < 0.7 * losses[1]
    assert network.norm.num_batches_tracked == 10
    return nn.utils.parameters_to_vector(network.parameters()).tolist()


@any_nesting
def test_the_alternating_network_trains_as_with_a_plain_if(nested):
    assert train(nested) == train(None)


@any_nesting
def test_the_alternating_network_trains_on_two_workers(nested, workers):
    expected, _ = workers(2).run(train, None)
    assert workers(2).run(train, nested) == [expected, expected]


def vote(preds):
    pred = preds[dist.get_rank()]
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        taken = cond(pred, lambda: True, lambda: False, group=dist.group.WORLD)
    return taken, bool(pred), all_reduce.call_count


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("second", [True, False])
def test_a_group_takes_the_true_branch_if_any_worker_would(first, second, workers):
    results = workers(2).run(vote, [first, torch.tensor([[second]])])
    assert results == [(first or second, first, 1), (first or second, second, 1)]


def vote_alone():
    groups = [dist.new_group([rank]) for rank in range(2)]
    taken = cond(dist.get_rank() == 0, lambda: True, lambda: False, group=groups[dist.get_rank()])
    dist.destroy_process_group(groups[dist.get_rank()])
    return taken


def test_workers_outside_the_group_have_no_vote(workers):
    assert workers(2).run(vote_alone) == [True, False]


def probe_collectives():
    x = torch.tensor([dist.get_rank() + 1.0])
    if dist.get_rank() == 0:  # alone, so a collective that it entered would hang or be paired with the last one
        for collective in (
            lambda: dist.all_reduce(x),
            lambda: dist.all_to_all_single(torch.empty(2), torch.ones(2)),
            lambda: dist.all_gather_object([None, None], "text"),
            lambda: cond(True, group=dist.group.WORLD),
            dist.barrier,
        ):
            cond(True, None, collective)
    dist.all_reduce(x)
    return x.item()


def test_the_probe_enters_no_collective(workers):
    assert workers(2).run(probe_collectives) == [3, 3]
