"""Runs the CPU benchmarks, and writes JSON, tables and plots. The full sizes want Linux and two idle cores."""

import argparse
import importlib
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import report
from benchmarks.workloads import Options

DEFAULT = (
    "layer",
    "step",
    "ray",
    "scaling",
    "traffic",
    "memory",
    "sharding",
    "plan",
    "saving",
    "tokenizing",
    "their_code",
    "families",
    "chat",
    "counts",
    "borrowing",
    "recipes",
)
ON_TEXT = ("learning", "quality", "upcycle", "published", "lora", "axes", "muon")  # these need --data
NAMES = (*DEFAULT, *ON_TEXT, "long_run", "chaos")
MODULES = {"ray": "on_ray"}  # a file named ray.py would hide Ray from a script that is run from this folder
RESULTS = Path(__file__).parent / "results"


def main() -> int:
    arguments = _parse()
    out = arguments.out or (RESULTS / "quick" if arguments.quick else RESULTS)
    out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    if arguments.quick:
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads are very slow on a busy machine
    failed = []
    for name in arguments.names or DEFAULT:
        print(f"Running {name}...", flush=True)
        for stale in out.glob(f"{name}.*"):
            if stale.suffix in (".json", ".md", ".png"):
                stale.unlink()
        start = time.perf_counter()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                options = Options(arguments.quick, Path(scratch), arguments.data, arguments.steps, arguments.only)
                result = importlib.import_module(f"benchmarks.{MODULES.get(name, name)}").run(options)
            print(report.write(name, result, out, quick=arguments.quick, seconds=time.perf_counter() - start))
        except Exception:  # the others are still worth their minutes
            traceback.print_exc()
            failed.append(name)
    parts = [file.read_text() for name in NAMES if (file := out / f"{name}.md").exists()]
    (out / "report.md").write_text("\n".join(["# Benchmarks\n", *parts]))
    print(f"The results are in {out / 'report.md'}." + (f" Failed: {', '.join(failed)}." if failed else ""))
    return 1 if failed else 0


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = f"{', '.join(DEFAULT)} (the default is all of these), long_run, chaos, and with --data {', '.join(ON_TEXT)}"
    parser.add_argument("names", nargs="*", metavar="NAME", help=names)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, which only show that a benchmark runs")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: benchmarks/results, or quick/ within it")
    parser.add_argument("--data", type=Path, metavar="PATH", help="a text file or folder to train on")
    parser.add_argument("--steps", type=int, help="the length of the runs of learning, upcycle, published and chat")
    parser.add_argument("--only", metavar="PATH", help="the one path that chaos runs, such as muon-pipeline")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from {', '.join(NAMES)}.")
    for name in arguments.names:
        if name in ON_TEXT and not (arguments.data and arguments.data.exists()):
            parser.error(f"{name} needs --data PATH, a text file or folder that exists.")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
