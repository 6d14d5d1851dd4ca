"""A published MoE at its full size: on 2 Ray workers with split experts, exported, and generating in `transformers`."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.nn.functional as F
import transformers

from benchmarks.result import MIB, Result, Row, Target
from benchmarks.tiny_families import publish
from benchmarks.workloads import Keys, Options
from raymoe.data import make_sampler
from raymoe.data.tokenizer import ByteTokenizer
from raymoe.run.keys import architecture
from raymoe.run.saved import read_run

SOURCE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "KING HENRY:\nWhat news, my lord, from"
KEYS: Keys = {"model.seq_len": 128, "train.global_batch": 4, "cluster.workers": 2, "parallel.expert": 2}
KEYS |= {
    "cluster.device": "cpu",
    "train.log_every": 1,
    "optim.warmup": 2,
    "eval.sequences": 8,
    "wandb.mode": "disabled",
}
KEYS |= {
    "train.freeze": "['*.layers.?.*.experts.*', '*.layers.1?.*.experts.*', '*embed*']"
}  # all but the last four layers'


def run(options: Options) -> Result:
    source, keys, folder, exported = SOURCE, KEYS, options.scratch / "run", options.scratch / "exported"
    if options.quick:
        ByteTokenizer().save(source := str(publish(options.scratch / "tiny", "granitemoe")))
        keys = KEYS | {"train.freeze": "*embed*"}
    keys = keys | {"model.init_from": source, "train.steps": 2 if options.quick else options.steps or 10}
    arguments = [f"{name}={value}" for name, value in keys.items()]
    commands = [
        launch("train", *arguments, f"data.path={options.data}", f"run.dir={folder}"),
        launch("export", f"run.dir={folder}", f"to={exported}"),
    ]
    saved = read_run(folder)
    config, records = saved.config, saved.records()
    rows = make_sampler(config, saved.corpus(), "train")
    first = rows.take(rows.order(config.seed, 0, config.train.global_batch))
    (before, text), (after, tuned) = (_in_transformers(name, first) for name in (source, exported))
    shapes = architecture(config)
    step_s = sorted(record["step_s"] for record in records)[len(records) // 2]
    notes = [
        f"`launch train {' '.join(arguments)}` trains {sum(shapes.tuned(config).trained):,} of {shapes.sizes.total:,}"
        f" parameters, in fp32, at {step_s:.1f} s a step. Its first loss is {records[0]['loss']:.7f}."
    ]
    models = [
        {"model": name, "loss on the first batch": f"{loss:.7f}", "text": repr(written)}
        for name, loss, written in (("source", before, text), ("export", after, tuned))
    ]
    gap = Target(
        "Step 0's loss against that of transformers", 1e6 * abs(records[0]["loss"] - before), "at most", 100, "e-6"
    )
    return Result(notes, {"Commands": commands, "In transformers": models}, [gap])


def launch(*arguments: str) -> Row:
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "raymoe_launch", *arguments], env=os.environ) as command:
        while command.poll() is None:
            peak = max([peak, *map(_peak_resident, psutil.Process().children(recursive=True))])
            time.sleep(0.2)
    if command.returncode:
        raise RuntimeError(f"launch {arguments[0]} failed")
    return {"command": arguments[0], "seconds": time.perf_counter() - start, "largest process, MiB": peak / MIB}


def _peak_resident(process: psutil.Process) -> int:
    try:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    except OSError:
        return 0
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


@torch.no_grad()
def _in_transformers(name: str | Path, batch: Any) -> tuple[float, str]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    logits, tokenizer = model(torch.from_numpy(batch.inputs)).logits, transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch.targets).flatten()).item(), tokenizer.decode(
        written
    )
