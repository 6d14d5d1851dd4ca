"""Everything that needs a GPU: the tests, the experts beside their peers, and a short training.

Run `python -m benchmarks.gpu` in a checkout. It needs torch, triton and numpy, and uses pytest and transformers if
they are there. Results are written after each part, so a crash keeps the earlier ones.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "framework"))  # the package need not be installed

from benchmarks import gpu_experts, gpu_training  # noqa: E402

TESTS_LIMIT_S = 270  # most of their time goes to compiling


def run_tests(rehearse: bool) -> dict[str, Any]:
    """In a process of their own, since a fault in a kernel spoils the CUDA context."""
    if not find_spec("pytest"):
        return {"output": "Skipped: pytest is not installed.", "failed": False}
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
    environment = os.environ | {"RAYMOE_REHEARSE": str(int(rehearse)), "PYTHONUNBUFFERED": "1"}
    limit = None if rehearse else TESTS_LIMIT_S
    try:
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, timeout=limit)
    except subprocess.TimeoutExpired as late:
        return {"output": f"{(late.stdout or b'').decode()}\nStopped after {limit} s.", "failed": True}
    return {"output": (done.stdout + done.stderr).decode().strip(), "failed": done.returncode != 0}


def time_experts(rehearse: bool) -> dict[str, Any]:
    if rehearse:
        shape = gpu_experts.LayerShape(tokens=24, width=32, experts=4, hidden=16, top_k=2)
        return gpu_experts.compare(shape, torch.float16, torch.device("cpu"), turns=2, calls=1)
    return gpu_experts.compare(gpu_experts.H100_SHAPE, torch.bfloat16, torch.device("cuda"), turns=15, calls=10)


def train(rehearse: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return gpu_training.compare(Path(folder), rehearse)


PARTS: dict[str, tuple[Callable[[bool], dict[str, Any]], Callable[[dict[str, Any]], str]]] = {
    "tests": (run_tests, lambda result: f"```\n{result['output']}\n```"),
    "experts": (time_experts, gpu_experts.describe),
    "training": (train, gpu_training.describe),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results", help="folder for gpu.json and gpu.md")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes on the CPU, in Triton's interpreter")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. --rehearse runs the same code on the CPU.")
    if not find_spec("triton"):
        parser.error("Triton is not installed. It comes with PyTorch's CUDA builds.")
    if args.rehearse:
        from tests.ops.experts.interpreter import start_interpreter

        start_interpreter()
        torch.set_num_threads(1)
    import triton

    device = (
        "CPU rehearsal, so no figure here says anything of speed" if args.rehearse else torch.cuda.get_device_name()
    )
    results: dict[str, Any] = {"device": device, "torch": torch.__version__, "triton": triton.__version__}
    page = f"# {device}\n\ntorch {torch.__version__}, Triton {triton.__version__}\n"
    args.out.mkdir(parents=True, exist_ok=True)

    print(page, flush=True)
    for name in args.only:
        measure, describe = PARTS[name]
        start = time.perf_counter()
        try:
            results[name] = measure(args.rehearse)
            text = describe(results[name])
        except Exception:  # GPU time is scarce, so the other parts still run
            results[name] = {"failed": traceback.format_exc()}
            text = f"```\n{traceback.format_exc()}```"
        results[name]["seconds"] = time.perf_counter() - start
        section = f"\n## {name.capitalize()} ({results[name]['seconds']:.0f} s)\n\n{text}\n"
        print(section, flush=True)
        page += section
        (args.out / "gpu.json").write_text(json.dumps(results, indent=2) + "\n")
        (args.out / "gpu.md").write_text(page)
    return int(any(results[name]["failed"] for name in args.only))


if __name__ == "__main__":
    sys.exit(main())
