"""Forward and backward of one layer's experts on a GPU, beside the peers. Routing is given; sorting it is timed."""

from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.timing import dense_rate, interleave, markdown_table
from benchmarks.workloads import LayerShape
from raymoe.moe.plan import plan_routes
from raymoe.ops.experts import choose_kernel

PLAIN, TRITON = "plain grouped matmul", "raymoe triton"
TARGET_SPEEDUP, TARGET_TFLOPS = 1.5, 435
AGREEMENT = 0.02  # relative error against fp32; a dozen roundings in bf16 stay below it
H100_SHAPE = LayerShape(tokens=24_576, width=1536, experts=128, hidden=256, top_k=8)


class Problem:
    """The weights, input and routing that every contender gets."""

    def __init__(self, shape: LayerShape, dtype: torch.dtype, device: torch.device) -> None:
        torch.manual_seed(0)
        T, D, E, H = shape.tokens, shape.width, shape.experts, shape.hidden
        with device:
            scores, self.chosen = torch.randn(T, E).topk(shape.top_k)
            self.gates = nn.Parameter(scores.softmax(-1))
            self.x = nn.Parameter(torch.randn(T, D).to(dtype))
            self.w_in = nn.Parameter((torch.randn(E, 2 * H, D) / D**0.5).to(dtype))
            self.w_out = nn.Parameter((torch.randn(E, D, H) / H**0.5).to(dtype))
            self.d_y = torch.randn(T, D).to(dtype)

    def forward(self, experts: peers.Experts) -> Tensor:
        return experts(self.x, self.chosen, self.gates)

    def backward(self, y: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(y, (self.x, self.gates, self.w_in, self.w_out), self.d_y)

    def step(self, experts: peers.Experts) -> tuple[Tensor, ...]:
        y = self.forward(experts)
        return y.detach(), *self.backward(y)


def compare(shape: LayerShape, dtype: torch.dtype, device: torch.device, *, turns: int, calls: int) -> dict[str, Any]:
    problem, exact_problem = Problem(shape, dtype, device), Problem(shape, torch.float32, device)
    exact = exact_problem.step(peers.plain_grouped_matmul(exact_problem.w_in, exact_problem.w_out))
    contenders, skipped = _contenders(problem)
    rows: dict[str, dict[str, Any]] = {}
    failed = {}
    for name, experts in contenders.items():
        try:
            rows[name] = {"error": _checked_error(problem.step(experts), exact)}
        except Exception as error:  # GPU time is scarce, so the others are still measured
            failed[name] = repr(error)

    steps = {name: partial(problem.step, contenders[name]) for name in rows}
    timings = interleave(steps, turns=turns, calls=calls, warmup=1, device=device)
    dense = dense_rate(8192 if device.type == "cuda" else 64, dtype, device, calls=calls)
    for name, timing in timings.items():
        rate = shape.flops / timing.median
        rows[name] |= asdict(timing) | {"tflops": rate / 1e12, "dense_share": rate / dense}
        rows[name] |= {"speedup": timings[PLAIN].median / timing.median} | _memory(problem, contenders[name])
    return {
        "shape": asdict(shape),
        "dense_tflops": dense / 1e12,
        "contenders": rows,
        "triton_profile_ms": _profile(problem, contenders[TRITON]) if TRITON in rows else {},
        "skipped": skipped,
        "failed": failed,
    }


def describe(result: dict[str, Any]) -> str:
    rows = [
        {
            "Experts": name,
            "Median, ms": f"{row['median'] * 1e3:.2f}",
            "Spread": f"{row['spread']:.1%}",
            "TFLOP/s": f"{row['tflops']:.3g}",
            "Of dense": f"{row['dense_share']:.0%}",
            "Against plain": f"{row['speedup']:.2f}x",
            "Kept, GiB": f"{row['kept_gib']:.2f}" if "kept_gib" in row else "-",
            "Peak, GiB": f"{row['peak_gib']:.2f}" if "peak_gib" in row else "-",
            "Error": f"{row['error']:.1e}",
        }
        for name, row in result["contenders"].items()
    ]
    shape = ", ".join(f"{name} {size}" for name, size in result["shape"].items())
    parts = [f"{shape}. A dense matmul reaches {result['dense_tflops']:.3g} TFLOP/s.", markdown_table(rows)]
    if ours := result["contenders"].get(TRITON):
        targets = {
            f"{TARGET_SPEEDUP}x {PLAIN}": ours["speedup"] >= TARGET_SPEEDUP,
            f"{TARGET_TFLOPS} TFLOP/s": ours["tflops"] >= TARGET_TFLOPS,
        }
        profile = result["triton_profile_ms"]
        parts.append(markdown_table([{"Target": name, "Met": "yes" if met else "no"} for name, met in targets.items()]))
        parts.append(markdown_table([{f"In {TRITON}": name[:60], "ms": f"{ms:.3f}"} for name, ms in profile.items()]))
    parts += [f"{name} {what}: {why}" for what in ("skipped", "failed") for name, why in result[what].items()]
    return "\n\n".join(parts)


def _contenders(problem: Problem) -> tuple[dict[str, peers.Experts], dict[str, str]]:
    """Also returns why any peer is missing."""
    contenders = {PLAIN: peers.plain_grouped_matmul(problem.w_in, problem.w_out)}
    contenders |= {f"raymoe {kernel}": _ours(kernel, problem.w_in, problem.w_out) for kernel in ("grouped", "triton")}
    if not find_spec("transformers"):
        return contenders, {"transformers": "it is not installed"}
    try:
        contenders |= {f"transformers {name}": _transformers(name, problem) for name in peers.TRANSFORMERS_SETTINGS}
    except (ImportError, TypeError) as error:
        return contenders, {"transformers": f"it must be version 5 ({error!r})"}
    return contenders, {}


def _ours(kernel: str, w_in: Tensor, w_out: Tensor) -> peers.Experts:
    def experts(x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        plan, request = plan_routes(chosen, len(w_in))
        return choose_kernel(kernel, x.device, x.dtype)(x, gates.flatten().index_select(0, request), plan, w_in, w_out)

    return experts


def _transformers(setting: str, problem: Problem) -> peers.Experts:
    layer: Any = peers.transformers_layer(problem.w_in, problem.w_out, top_k=problem.chosen.shape[1], setting=setting)
    return lambda x, chosen, gates: layer.experts(x, chosen, gates.to(x.dtype))  # the type that its router gives


def _checked_error(results: tuple[Tensor, ...], exact: tuple[Tensor, ...]) -> float:
    """The worst relative error among the output and the gradients."""
    error = torch.stack([(a - b).norm() / b.norm() for a, b in zip(results, exact, strict=True)]).max().item()
    if not error <= AGREEMENT:
        raise ValueError(f"Its results are {error:.2g} away from those in fp32.")
    return error


def _memory(problem: Problem, experts: peers.Experts) -> dict[str, float]:
    """What forward leaves for backward, besides its inputs and output; and the peak of both, gradients included."""
    if not problem.x.is_cuda:
        return {}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = problem.forward(experts)
    kept = torch.cuda.memory_allocated() - before - y.nbytes
    problem.backward(y)
    return {"kept_gib": kept / 2**30, "peak_gib": (torch.cuda.max_memory_allocated() - before) / 2**30}


def _profile(problem: Problem, experts: peers.Experts) -> dict[str, float]:
    """Milliseconds in the ten costliest GPU kernels of one step, which tell whose tiles to tune."""
    with torch.profiler.profile() as profile:
        problem.step(experts)
    events = profile.key_averages()
    on_gpu = {e.key: e.self_device_time_total for e in events if e.device_type == torch.autograd.DeviceType.CUDA}
    times = on_gpu or {e.key: e.self_cpu_time_total for e in events}
    return {name: times[name] / 1e3 for name in sorted(times, key=times.__getitem__, reverse=True)[:10]}
