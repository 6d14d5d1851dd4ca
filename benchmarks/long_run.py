"""What the metrics of 64 layers of 256 experts cost, early and late in a run. The full size writes 7.5 GB."""

import subprocess
import sys
import time

import numpy as np

from benchmarks.result import MIB, Result, Target
from benchmarks.workloads import Options
from raymoe.config import Config
from raymoe.run.folder import open_run
from raymoe.run.history import HistoryWriter

LAYERS, EXPERTS = 64, 256
OF_A_LAYER = ("pad_share", "drop_rate", "router_entropy", "max_load", "dead_experts")
REPORT = """
import sys
from raymoe_launch.cli import main
assert main(["report", f"run.dir={sys.argv[1]}", "tokens=0"]) == 0
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def run(options: Options) -> Result:
    rng, rows, step = np.random.default_rng(0), [], 0
    (text := options.scratch / "text.txt").write_text("".join(f"{number}\n" for number in range(10_000)))
    keys = {"model.layers": LAYERS, "model.moe.experts": EXPERTS, "train.steps": 10**6, "train.log_every": 1}
    kinds = [_layers(rng) for _ in range(16)]
    with open_run(Config.from_flat(keys | {"data.path": str(text), "run.dir": str(options.scratch / "run")})) as opened:
        writer = HistoryWriter(opened.lock)
        for steps in (200, 1000) if options.quick else (1000, 100_000):
            while step < steps + 100:
                step += 1
                curves = dict(zip(("loss", "aux_loss", "grad_norm", "lr"), rng.random(4).tolist(), strict=True))
                writer.append({"step": step} | curves | kinds[step % len(kinds)] | {"tokens_per_s": 1e6})
            writer.sync()
            start, writer = time.perf_counter(), HistoryWriter(opened.lock)
            step = writer.rewind(steps)["step"]
            resumed = time.perf_counter()
            shown = subprocess.check_output([sys.executable, "-c", REPORT, str(opened.dir)], text=True)
            rows.append(
                {
                    "steps": steps,
                    "record, kB": opened.history.path.parts().size / steps / 1000,
                    "resume, s": resumed - start,
                    "report, s": time.perf_counter() - resumed,
                    "report, MiB": int(shown.split()[-1]) * 1024 / MIB,
                }
            )
    notes = ["The records are drawn at random, and written as a run writes them. A resume forgets 100 steps."]
    targets = [
        Target("A late resume, over an early one", rows[1]["resume, s"] / rows[0]["resume, s"], "at most", 2),
        Target("The report of the whole run", rows[1]["report, s"], "at most", 10, " s"),
    ]
    return Result(notes, {"Metrics on a disk": rows}, targets)


def _layers(rng: np.random.Generator) -> dict[str, object]:
    keys: dict[str, object] = {}
    for layer in range(LAYERS):
        keys |= {f"layer{layer}/{name}": rng.random() for name in OF_A_LAYER}
        keys[f"layer{layer}/load"] = np.rint(100 * EXPERTS * rng.dirichlet([8] * EXPERTS)).astype(int).tolist()
    return keys
