"""Each of these fails when PyTorch moves or changes a private name. `cond` would only stop checking, in silence."""

import collections
import logging
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.lr_scheduler import LRScheduler
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from raymoe import torch_private


def in_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_a_nest_is_taken_apart_and_put_together():
    Pair, pytree = collections.namedtuple("Pair", "a b"), torch_private.pytree
    nest = {"x": [1, Pair(2, "text")]}
    leaves, outline = pytree.tree_flatten(nest)
    assert leaves == pytree.tree_leaves(nest) == [1, 2, "text"]
    assert pytree.tree_unflatten([3, 4, 5], outline)["x"][1].b == 5
    assert pytree.tree_map_only(int, str, nest) == {"x": ["1", Pair("2", "text")]}


def test_a_view_has_the_base_and_the_version_of_its_tensor():
    x = torch.zeros(2, 2)
    view, before = x.T[0], torch_private.version(x)
    x.add_(1)
    assert torch_private.base(view) is torch_private.base(x) is x
    assert torch_private.version(view) == torch_private.version(x) > before


def test_a_hook_knows_whether_backward_retains_the_graph():
    y, seen = torch.ones((), requires_grad=True).sin(), []
    y.register_hook(lambda _: seen.append(torch_private.backward_retains_graph()))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [True, False]


@pytest.mark.slow
def test_the_compiler_is_imported_by_its_first_use_and_not_by_recomputation():
    script = (
        "import raymoe, torch; from raymoe.torch_private import compiler_is_imported as imported;"
        "raymoe.recompute_grad(torch.sin)(torch.ones((), requires_grad=True)).backward(); assert not imported();"
        "torch.compile(torch.sin, backend='eager'); assert imported()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_innermost_function_mode_is_the_last_entered():
    assert torch_private.innermost_function_mode() is None
    with TorchFunctionMode(), TorchFunctionMode() as inner:
        assert torch_private.innermost_function_mode() is inner


def test_dispatch_modes_can_be_disabled():
    with FlopCounterMode(display=False) as counter:
        with torch_private.dispatch_modes_disabled():
            torch.ones(3, 3) @ torch.ones(3, 3)
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 16


@pytest.mark.filterwarnings("ignore")
def test_fake_tensors_have_shapes_and_reach_no_memory():
    real = torch.ones(2)
    with torch_private.fake_tensors() as make_fake:
        fake = make_fake(real)
        assert torch_private.in_fake_mode() and torch_private.is_fake(fake) and make_fake(fake) is fake
        assert fake.outer(fake).shape == (2, 2)
        with pytest.raises(RuntimeError, match="data pointer"):
            fake.data_ptr()
        with pytest.raises(RuntimeError, match="writes to no real tensor"):
            real.add_(1)
    assert not torch_private.in_fake_mode() and not torch_private.is_fake(real)
    assert real.tolist() == [1, 1]


def test_an_operator_that_fails_on_fake_tensors_logs_nothing(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler])
    for mode, logs in (torch_private.fake_tensors, False), (torch._subclasses.FakeTensorMode, True):
        with mode(), pytest.raises(RuntimeError):
            torch.ones(2, 3) @ torch.ones(7, 7)
        assert bool(caplog.records) == logs


def test_global_module_hooks_are_muted_for_a_while_in_one_thread():
    module, calls = nn.Identity(), []

    def note(_module, args, *_):
        calls.append(args[0])

    with register_module_forward_pre_hook(note), register_module_forward_hook(note):
        with torch_private.global_module_hooks_muted():
            module("muted")
            in_another_thread(lambda: module("beside"))
        module("after")
    assert calls == ["beside", "beside", "after", "after"]


@pytest.mark.parametrize(("cls", "method"), [(nn.Module, "__getattribute__"), (LRScheduler, "__setattr__")])
def test_attribute_hooks_nest_in_one_thread_and_leave_the_class_as_it_was(cls, method):
    instance, before, outer, inner = object.__new__(cls), dict(vars(cls)), [], []
    touch = {
        "__getattribute__": lambda: instance.__dict__,
        "__setattr__": lambda: setattr(instance, "last_epoch", 1),
    }[method]
    with torch_private.attribute_hook(cls, method, outer.append):
        with torch_private.attribute_hook(cls, method, inner.append):
            touch()
            in_another_thread(touch)
        touch()
    touch()
    assert (outer, inner) == ([instance] * 2, [instance])
    assert vars(cls) == before
