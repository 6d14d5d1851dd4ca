"""Strikes runs with seeded faults, and compares what they end with to an unbroken run's, bit for bit.

It needs SeaweedFS's `weed` on the PATH, and the right to mount a tmpfs.
"""

import contextlib
import random
import shutil
import statistics
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp

from benchmarks.faults import Driver, Fault, Losses, Striker, arguments, small_disk
from benchmarks.result import Result, Row, Target
from benchmarks.workloads import Keys, Options
from raymoe.run.saved import SavedRun, read_run
from raymoe.run.store import CheckpointStore
from raymoe.storage import StoragePath
from tests.cluster.nodes import Nodes
from tests.hf.published import publish
from tests.launch.commands import read_wandb
from tests.s3 import proxy, s3_server

KEYS: Keys = {
    "cluster.workers": 2,
    "cluster.threads": 1,
    "cluster.device": "cpu",
    "cluster.timeout_s": 15,
    "model.seq_len": 16,
    "train.global_batch": 4,
    "train.micro_batch": 2,
    "train.log_every": 1,
    "train.peak_tflops": 1,
    "checkpoint.every": 4,
    "checkpoint.keep": 2,
    "eval.every": 25,
    "eval.sequences": 4,
    "wandb.mode": "disabled",
}
# The bias is state beside the weights and moments, and dropout draws numbers.
DECODER: Keys = {"model.layers": 2, "model.width": 32, "model.moe.experts": 4, "model.moe.hidden": 32}
DECODER |= {"model.moe.bias_rate": 0.001, "model.dropout": 0.1, "optim": "muon"}
PUBLISHED: Keys = {"model.implementation": "transformers", "data.tokenizer": "bytes", "lora.rank": 4}
BORROWING: Keys = {"parallel.expert": 2, "parallel.spare_experts": 1, "parallel.loan_price": 0}
PIPELINE: Keys = {"parallel.pipeline": 2}  # which leaves no second worker to borrow from
PATHS = {
    "muon-borrowing": DECODER | BORROWING | {"wandb.mode": "offline"},
    "muon-pipeline": DECODER | PIPELINE,
    "transformers-lora-borrowing": PUBLISHED | BORROWING,
    "transformers-lora-pipeline": PUBLISHED | PIPELINE,
}


class Share(NamedTuple):
    """How often a fault strikes each path's two runs."""

    kind: str
    disk: int
    bucket: int


FAULTS = {
    "kill_worker": Share("kill", 2, 2),
    "kill_node": Share("kill", 1, 0),
    "kill_driver": Share("kill", 1, 1),
    "sighup_worker": Share("SIGHUP", 1, 2),
    "sighup_driver": Share("SIGHUP", 1, 1),
    "stall": Share("stall", 1, 1),
    "pause": Share("stall", 4, 4),
    "full_disk": Share("full disk", 5, 0),
    "lose_requests": Share("lost requests", 0, 22),
    "outage": Share("lost requests", 0, 1),
}
RESTARTING = ("kill_worker", "kill_node", "kill_driver", "sighup_worker", "sighup_driver", "stall", "full_disk")
STEPS_APART, STEPS_AFTER = 10, 80
RESULTS = ("step", "loss", "aux_loss", "grad_norm", "lr", "val_loss")


def run(options: Options) -> Result:
    if options.only not in (None, *PATHS):
        raise ValueError(f"--only {options.only} is no path. Choose from {', '.join(PATHS)}.")
    if not shutil.which("weed"):
        raise FileNotFoundError("SeaweedFS's `weed` is not on the PATH. conda-forge has it as seaweedfs.")
    paths = [options.only] if options.only else [*PATHS][: 1 if options.quick else None]
    losses, rows = Losses(), []
    with contextlib.ExitStack() as stack:
        disk = stack.enter_context(small_disk(options.scratch / "disk", mib=32))
        (options.scratch / "s3").mkdir()
        s3 = stack.enter_context(stack.enter_context(s3_server(options.scratch / "s3")).in_use())
        endpoint = f"http://127.0.0.1:{stack.enter_context(proxy(s3, losses))}"
        nodes = stack.enter_context(Nodes(cores=(1, 1, 1)))
        for path in paths:
            folders = {"disk": StoragePath(disk / path), "bucket": StoragePath(s3.url())}
            plans = {folder: draw(path, store, options.quick) for store, folder in folders.items()}
            found = compare(PATHS[path], plans, options.scratch / path, nodes, losses, endpoint)
            rows += [{"path": path} | row for row in found]
            folders["disk"].remove()
    return _result(rows)


def draw(path: str, store: str, quick: bool = False) -> list[Fault]:
    """Of the faults that follow one which takes new workers, half come as those start. A stall would take minutes."""
    rng = random.Random(f"{path} {store}")
    counts = {name: getattr(share, store) for name, share in FAULTS.items()}
    names = [name for name, count in counts.items() for _ in range(min(count, 1) if quick else count)]
    rng.shuffle(names)
    plan: list[Fault] = []
    for name in names:
        may_follow = plan and plan[-1].name in RESTARTING and plan[-1].moment != "start" and name != "stall"
        moment = "start" if may_follow and rng.random() < 0.5 else rng.choice(["step", "save"])
        plan.append(Fault(name, moment, len(plan) * STEPS_APART + rng.randint(1, STEPS_APART), rng.getrandbits(32)))
    return plan


def compare(
    keys: Keys, plans: dict[StoragePath, list[Fault]], folder: Path, nodes: Nodes, losses: Losses, endpoint: str = ""
) -> list[Row]:
    """Trains `folder`/unbroken and a run for each plan, and raises unless they end alike. A row is a fault."""
    folder.mkdir(exist_ok=True)
    (folder / "text").write_text("".join(f"{number} times 7 is {7 * number}.\n" for number in range(3000)))
    steps = max(plan[-1].step for plan in plans.values()) + STEPS_AFTER
    keys = KEYS | keys | {"cluster.address": nodes.address, "data.path": folder / "text", "train.steps": steps}
    if "model.implementation" in keys:
        keys["model.init_from"] = publish(folder / "published", "qwen3_moe", torch.bfloat16, tie_word_embeddings=True)
    environment = {"TMPDIR": str(folder), "AWS_ENDPOINT_URL_S3": endpoint}
    with Driver(nodes, keys | {"run.dir": folder / "unbroken", "wandb.mode": "disabled"}, environment) as driver:
        driver.ends((0,), "^Finished")
    rows = []
    for location, plan in plans.items():
        with Driver(nodes, keys | {"run.dir": location}, environment) as driver:
            striker = Striker(driver, losses)
            for fault, following in zip(plan, [*plan[1:], None], strict=True):
                row = striker.strike(fault, recover=not following or following.moment != "start")
                rows.append({"store": "bucket" if location.remote else "disk"} | row)
                print(f"{folder.name}, at step {driver.step}: {rows[-1]}", flush=True)
            striker.finish()
        check_equal(read_run(folder / "unbroken"), broken := read_run(location))
        if keys["wandb.mode"] == "offline" and not location.remote:
            _check_wandb(broken)
    return rows


def check_equal(unbroken: SavedRun, broken: SavedRun) -> None:
    """Each step's results, and every tensor of the last checkpoint: weights, moments, biases and frozen matrices."""
    expected, found = (_last_tensors(saved) for saved in (unbroken, broken))
    if unequal := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
        raise AssertionError(f"In {broken.dir}, these differ from the unbroken run's: {unequal}")
    curves = [[[record.get(name) for name in RESULTS] for record in saved.records()] for saved in (unbroken, broken)]
    if curves[0] != curves[1]:
        raise AssertionError(f"In {broken.dir}, metrics.jsonl does not hold the unbroken run's steps, each once.")


def _check_wandb(saved: SavedRun) -> None:
    shown = [(entry["item"]["_step"], entry["item"]["loss"]) for entry in read_wandb(Path(saved.dir))["history"]]
    if shown != [(record["step"], record["loss"]) for record in saved.records()]:
        raise AssertionError(f"In {saved.dir}, W&B's file does not hold the steps of metrics.jsonl, each once.")


def _last_tensors(saved: SavedRun) -> dict[str, bytes]:
    """As PyTorch's own reader finds them."""
    found = {}
    for folder in CheckpointStore(saved.dir).folders(saved.config.train.steps):
        with tempfile.TemporaryDirectory() as copy, warnings.catch_warnings(action="ignore"):
            for file in folder.children():
                file.copy_to(StoragePath(copy) / file.name)
            described = dcp.FileSystemReader(copy).read_metadata().state_dict_metadata
            state = {name: torch.empty(each.size, dtype=each.properties.dtype) for name, each in described.items()}
            dcp.load(state, checkpoint_id=copy, no_dist=True)
        found |= {name: each.flatten().view(torch.uint8).numpy().tobytes() for name, each in state.items()}
    return found


def _result(rows: list[Row]) -> Result:
    kinds = [*dict.fromkeys(share.kind for share in FAULTS.values())]
    paths = [*dict.fromkeys(row["path"] for row in rows)]
    counts = Counter((row["path"], FAULTS[row["fault"]].kind) for row in rows)
    by_path = [{"path": path} | {kind: counts[path, kind] for kind in kinds} for path in paths]
    by_fault = []
    for name in FAULTS:
        own = [row for row in rows if row["fault"] == name]
        seconds = [row["seconds"] for row in own if row["seconds"] is not None]
        during = {moment: sum(row["during"] == moment for row in own) for moment in ("a step", "a save", "a start")}
        times = {"median s": statistics.median(seconds) if seconds else None, "worst s": max(seconds, default=None)}
        by_fault.append({"fault": name} | during | {"restarts": sum(row["restarts"] for row in own)} | times)
    notes = [
        f"A head and three one-core nodes, of which one is spare, with `{' '.join(arguments(KEYS))}`. Each path has a"
        " run on a tmpfs, and one in SeaweedFS behind a proxy. Whenever a command ends, the same is run again. All"
        " tensors of the last checkpoint, and each step's results, equal those of an unbroken run, bit for bit.",
        "A time runs to the next step: from a kill, a signal or the beginning of a stall, and from the end of the other"
        " faults. There is none where the next fault came first.",
        *(f"- {path}: `{' '.join(arguments(PATHS[path]))}`" for path in paths),
    ]
    tables = {"Faults that struck": by_path, "When they struck, and the recovery": by_fault, "Each fault": rows}
    return Result(notes, tables, [Target("Faults that struck, and changed no bit", len(rows), "at least", 200, "")])
