"""Writes format_1.tar.gz. It runs only with commit 1bf46f1 installed, from the root of that checkout:

    PYTHONPATH=. python PATH/TO/make_format_1.py

Each run is trained to step 8, and then loses that checkpoint, so that it has to go on from step 4 along its own curve.
One more has diverged.
"""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from raymoe.config import Config, TrainingError
from raymoe.inference import load_model
from raymoe.train import changes, train
from raymoe_launch.cli import main
from raymoe_launch.compose import compose, resolve
from tests.hf.published import edit, publish, word_tokenizer
from tests.runs import write_text

ROOT = Path("/tmp/raymoe-format-1")
STEPS = "train.steps=8 train.global_batch=4 train.log_every=1 train.precision=fp64 train.peak_tflops=1 optim.warmup=2"
STEPS += " checkpoint.every=4 eval.every=4 eval.sequences=6 model.seq_len=16 cluster.device=cpu wandb.mode=disabled"
TINY = f"{STEPS} model.layers=1 model.width=4 model.heads=1 model.tie_embeddings=true model.moe.hidden=2"
COMMANDS = {
    "run": f"{TINY} data.path=words.txt",
    "routed": f"{TINY} router=deepseek model.layers=2 data.path=records.jsonl data.cache=cache run.dir=routed",
    "pairs": f"{TINY} data.path=pairs.jsonl data.prompt_field=q data.response_field=a run.dir=pairs",
    "table": f"{TINY} data.path=table.csv data.packing=false run.dir=table",
    "splits": f"{TINY} data.path=splits run.dir=both",
    "fork": f"{TINY} data.path=words.txt run.fork_from=parent/checkpoints/step-2 train.global_batch=2",
    "tuned": f"{STEPS} model.init_from=published data.path=words.txt",
}
LAYOUTS = {"run": "cluster.workers=2 parallel.expert=2", "routed": "cluster.workers=2 parallel.shard=true"}
SWEEP = f"{TINY} data.path=words.txt"


def write_sources():
    rng = random.Random(1)
    lines = write_text(ROOT / "words.txt", 120).read_text().split("\n\n")
    Path("records.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    Path("pairs.jsonl").write_text("".join(json.dumps({"q": q, "a": rng.choice(lines)}) + "\n" for q in lines))
    Path("table.csv").write_text("id,text\n" + "".join(f'{id_},"{line}, too"\n' for id_, line in enumerate(lines)))
    Path("splits").mkdir()
    for name, part in ("train", lines[:80]), ("test", lines[80:]):
        Path(f"splits/{name}.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in part))
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "num_local_experts": 4}
    word_tokenizer(publish(ROOT / "published", "mixtral", **sizes), 16)
    edit(ROOT / "published/generation_config.json", eos_token_id=[2, 0], temperature=0.6, do_sample=True)


def launch(*arguments):
    subprocess.run([sys.executable, "-m", "raymoe_launch", "train", *arguments], check=True)


def deciding(values):
    """What the name of a default folder is the hash of."""
    defaults = Config().flat()
    values = changes.absolute(values).items()
    return {name: value for name, value in values if value != defaults[name] and not name.startswith(changes._NEUTRAL)}


def described(folder, exports):
    shutil.rmtree(folder / "checkpoints/step-00000008")
    if exports:
        assert main(["export", f"run.dir={folder}", f"to=exports/{folder.name}"]) == 0
    return {"folder": str(folder), "val_loss": load_model(str(folder)).evaluate().loss}


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("format_1.tar.gz")
    ROOT.mkdir()
    os.chdir(ROOT)
    write_sources()
    train(compose(f"{TINY} data.path=words.txt run.dir=parent train.steps=2".split()))
    expected = {}
    for name, command in COMMANDS.items():
        config = compose(command.split())
        launch(*command.split(), *LAYOUTS[name].split()) if name in LAYOUTS else train(config)
        folder = Path(config.run.dir or f"runs/{changes.default_name(config.flat())}")
        expected[name] = {"command": command} | described(folder, name in ("run", "fork", "tuned"))
        expected[name]["hashed"] = None if config.run.dir else deciding(config.flat())
    launch("-m", *SWEEP.split(), "seed=0,1")
    (sweep,) = Path("runs").glob("sweep-*")
    expected["sweep"] = {"command": SWEEP, "folder": str(sweep), "hashed": deciding(resolve(SWEEP.split()))}
    expected["sweep"]["val_loss"] = described(sweep / "seed=1", True)["val_loss"]
    train(compose(f"{SWEEP} seed=2 run.dir=third".split()))
    shutil.rmtree("third/checkpoints")
    dead = f"{TINY} data.path=words.txt run.dir=dead train.precision=fp32 train.max_skipped=2 checkpoint.every=1"
    train(compose(f"{dead} checkpoint.keep=null train.steps=2".split()))
    with contextlib.suppress(TrainingError):
        train(compose(f"{dead} checkpoint.keep=null optim.lr=1e30".split()))
    expected["dead"] = {"command": dead, "folder": "dead", "hashed": None}
    Path("expected.json").write_text(json.dumps(expected, indent=2))

    def anonymous(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:gz") as stream:
        stream.add(ROOT, ".", filter=anonymous)
    shutil.rmtree(ROOT)
