"""Inputs for an expert kernel, and a naive fp64 reference for its output and gradients."""

import functools
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from raymoe.ops.experts.clamp import Clamp
from raymoe.ops.experts.routes import RoutingPlan
from raymoe.ops.experts.stacks import with_output_bias

INPUTS = ("x", "gates", "w_in", "w_out")

# Largest error as a share of the largest value: four times the type's epsilon, since a result passes through up to
# eight roundings. In fp32 the error of the long sums counts too.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4 * 2**-10, torch.bfloat16: 4 * 2**-7}


@dataclass(frozen=True)
class Case:
    tokens: int
    width: int
    hidden: int
    counts: tuple[int, ...]

    def draw(self, dtype, device="cpu"):
        """The inputs, the plan and the output's gradient."""
        random = {"generator": torch.Generator().manual_seed(0)}
        experts = len(self.counts)
        token = torch.cat([torch.randperm(self.tokens, **random)[:count].sort().values for count in self.counts])
        fan_out = int(token.bincount(minlength=1).max())
        inputs = {
            "x": torch.randn(self.tokens, self.width, **random).to(device, dtype),
            "gates": torch.rand(len(token), **random).to(device),
            "w_in": (torch.randn(experts, 2 * self.hidden, self.width, **random) / self.width**0.5).to(device, dtype),
            "w_out": (torch.randn(experts, self.width, self.hidden, **random) / self.hidden**0.5).to(device, dtype),
        }
        plan = RoutingPlan(token.to(device), torch.tensor(self.counts, device=device), max(fan_out, 1))
        return inputs, plan, torch.randn(self.tokens, self.width, **random).to(device, dtype)


SPARSE = Case(tokens=40, width=32, hidden=16, counts=(0, 7, 0, 0, 12, 1, 0))
CASES = {
    "whole tiles": Case(tokens=128, width=256, hidden=128, counts=(128, 128)),
    "ragged tiles": Case(tokens=300, width=272, hidden=144, counts=(129, 1, 257, 127)),
    "empty experts and unrouted tokens": SPARSE,
    "odd width and hidden": Case(tokens=50, width=67, hidden=35, counts=(33, 0, 50)),
    "odd width": replace(SPARSE, width=13),
    "odd hidden": replace(SPARSE, hidden=5),
    "everything is one": Case(tokens=1, width=1, hidden=1, counts=(1,)),
    "no routes": replace(SPARSE, counts=(0, 0, 0)),
    "no tokens": replace(SPARSE, tokens=0, counts=(0, 0, 0)),
}


def naive_experts(x, gates, plan, w_in, w_out):
    y, counts = torch.zeros_like(x), plan.counts.tolist()
    for token, gate, up, down in zip(plan.token.split(counts), gates.split(counts), w_in, w_out, strict=True):
        a, b = (x[token] @ up.T).chunk(2, dim=1)
        y = y.index_add(0, token, gate[:, None] * (F.silu(a) * b) @ down.T)
    return y


def differentiate(kernel, inputs, plan, d_y, needs=INPUTS):
    """The output, under "y", and the gradient of each input in `needs`."""
    leaves = {name: tensor.detach().requires_grad_(name in needs) for name, tensor in inputs.items()}
    y = kernel(plan=plan, **leaves)
    gradients = torch.autograd.grad(y, [leaves[name] for name in needs], d_y)
    return {"y": y.detach(), **dict(zip(needs, gradients, strict=True))}


def check_against_reference(kernel, inputs, plan, d_y, needs=INPUTS, reference=naive_experts):
    with PoisonedBuffers():
        results = differentiate(kernel, inputs, plan, d_y, needs)
    exact = differentiate(reference, {name: t.double() for name, t in inputs.items()}, plan, d_y.double(), needs)
    for name, result in results.items():
        assert result.dtype == inputs.get(name, d_y).dtype, name
        scale = exact[name].abs().max().item() if result.numel() else 0
        torch.testing.assert_close(
            result.double(), exact[name], rtol=0, atol=TOLERANCE[d_y.dtype] * scale, msg=f"{name}: {{}}".format
        )
    unrouted, empty = plan.token.bincount(minlength=len(d_y)) == 0, plan.counts == 0
    for name, idle in {"y": unrouted, "x": unrouted, "w_in": empty, "w_out": empty}.items():
        assert name not in results or not results[name][idle].any(), f"{name} is not exactly zero where idle"


class PoisonedBuffers(TorchDispatchMode):
    """Puts NaN wherever PyTorch may leave memory uninitialised."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "empty" in func.__name__ and result.is_floating_point():
            result.fill_(torch.nan)
        elif func is torch.ops.aten._grouped_mm.default:
            ends = args[2]
            if result.dim() == 2:
                result[ends[-1] :] = torch.nan
            else:
                result[F.pad(ends, (1, 0)).diff() == 0] = torch.nan
        return result


@contextmanager
def saved_tensors():
    """Yields the list of what is saved for backward. As in recomputation, each tensor can be taken back only once."""
    saved = []

    def pack(tensor):
        saved.append(tensor.detach())
        return [saved[-1]]

    with torch.autograd.graph.saved_tensors_hooks(pack, list.pop):
        yield saved


def check_saves_only_the_up_projection(kernel):
    inputs, plan, d_y = SPARSE.draw(torch.float32)
    with saved_tensors() as saved:
        y = kernel(plan=plan, **{name: tensor.requires_grad_() for name, tensor in inputs.items()})
    given = {tensor.data_ptr() for tensor in inputs.values()}
    made = [tensor.shape for tensor in saved if tensor.is_floating_point() and tensor.data_ptr() not in given]
    assert made == [(len(plan.token), 2 * SPARSE.hidden)]
    assert not any(isinstance(kept, torch.Tensor | RoutingPlan) for kept in vars(y.grad_fn).values())
    y.backward(d_y)


def check_unrouted_nan_stays_out(kernel):
    inputs, plan, d_y = SPARSE.draw(torch.float32)
    clean = differentiate(kernel, inputs, plan, d_y)
    # Row 0 is where a masked index points, so it has to be among the unrouted.
    plan = replace(plan, token=plan.token + 1)
    inputs["x"], d_y = (F.pad(tensor, (0, 0, 1, 0)) for tensor in (inputs["x"], d_y))
    unrouted = plan.token.bincount(minlength=len(d_y)) == 0
    inputs["x"][unrouted] = d_y[unrouted] = torch.nan
    inputs["w_in"][plan.counts == 0] = inputs["w_out"][plan.counts == 0] = torch.nan
    for name, result in differentiate(kernel, inputs, plan, d_y).items():
        assert torch.equal(result[1:] if name in ("x", "y") else result, clean[name]), name


def check_second_derivatives(kernel):
    def gradient_of(kernel):
        def gradient(plan, x, **others):
            return torch.autograd.grad(kernel(plan=plan, x=x, **others).sum(), x, create_graph=True)[0]

        return gradient

    check_against_reference(gradient_of(kernel), *SPARSE.draw(torch.float32), reference=gradient_of(naive_experts))


CLAMP = Clamp(limit=0.7, alpha=1.702, offset=1.0)  # so that about half of the values are clamped


def naive_gpt_oss(x, gates, plan, w_in, w_out, bias_in, bias_out, interleaved):
    y, counts = torch.zeros_like(x), plan.counts.tolist()
    for expert, (token, gate) in enumerate(zip(plan.token.split(counts), gates.split(counts), strict=True)):
        up = x[token] @ w_in[expert].T + bias_in[expert]
        a, b = up.unflatten(1, (-1, 2)).unbind(2) if interleaved else up.chunk(2, dim=1)
        a, b = a.clamp(max=0.7), b.clamp(-0.7, 0.7)
        rows = (a * (1.702 * a).sigmoid() * (b + 1)) @ w_out[expert].T + bias_out[expert]
        y = y.index_add(0, token, gate[:, None] * rows)
    return y


def check_with_clamp_and_biases(kernel, case, device="cpu"):
    """Also as gpt-oss stores them: transposed, and with the two sides in turns."""

    def biased(x, gates, plan, clamp, **stacks):
        return with_output_bias(
            lambda x, gates, plan, **rest: kernel(x=x, gates=gates, plan=plan, clamp=clamp, **rest),
            x,
            gates,
            plan,
            **stacks,
        )

    inputs, plan, d_y = case.draw(torch.float32, device)
    inputs |= {"bias_in": inputs["w_in"][..., 0] * 3, "bias_out": inputs["w_out"][..., 0] * 3}
    for interleaved in (False, True):
        ours = functools.partial(biased, clamp=CLAMP._replace(interleaved=interleaved))
        naive = functools.partial(naive_gpt_oss, interleaved=interleaved)
        check_against_reference(ours, inputs, plan, d_y, tuple(inputs), naive)
        inputs |= {name: inputs[name].mT.contiguous().mT for name in ("w_in", "w_out")}


def check_lora(kernel, case, device="cpu"):
    def merged(x, gates, plan, w_in, w_out, a_in=None, b_in=None, a_out=None, b_out=None):
        w_in, w_out = (w if a is None else w + b @ a for w, a, b in ((w_in, a_in, b_in), (w_out, a_out, b_out)))
        return naive_experts(x, gates, plan, w_in, w_out)

    inputs, plan, d_y = case.draw(torch.float32, device)
    for sides, rank in (("in", "out"), 8), (("in",), 19), (("out",), 1):
        given = inputs | {name: inputs[name].bfloat16() for name in ("w_in", "w_out")}
        for side in sides:
            experts, rows, columns = inputs[f"w_{side}"].shape
            given[f"a_{side}"] = torch.randn(experts, rank, columns, device=device) / columns**0.5
            given[f"b_{side}"] = torch.randn(experts, rows, rank, device=device) / rank**0.5
        check_against_reference(kernel, given, plan, d_y, [name for name in given if "w_" not in name], merged)
        inputs |= {name: inputs[name].mT.contiguous().mT for name in ("w_in", "w_out")}
