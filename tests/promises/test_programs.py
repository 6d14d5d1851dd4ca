"""The commands, snippets and examples of the user docs of 1bf46f1, on today's code. A few added keys make them tiny.

- On Ray itself: the README's first command, and the snippet of running.md.
- With all of `launch` but its actors, whose work is done here or by the tests' workers: the other trainings, sweeps
  and checks. Tiny local folders with the same names stand for the Hub's models.
- Only parsed and composed: what needs a running cluster, S3, GPUs, Slurm or Docker, and the benchmarks. test_nodes.py,
  test_submit.py, test_recipes.py and test_s3.py run those commands with other values.
"""

import csv
import gzip
import importlib.util
import json
import math
import os
import re
import runpy
import shutil
import socket
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from torch.distributed import run as torchrun

import raymoe
from raymoe.config import Config
from raymoe_launch.cli import main
from tests.data.samples import jsonl, save_tokenizer
from tests.hf.published import publish
from tests.launch.commands import TEXT, Launch
from tests.promises.pages import PROGRAMS, blocks, commands, composed, launch

ROOT = Path(__file__).parents[2]
SHAPES = {"model.layers": 2, "model.width": 16, "model.heads": 2, "model.moe.hidden": 8}
SHORT = {"model.seq_len": 16, "train.steps": 2, "train.global_batch": 2, "eval.sequences": 2, "train.peak_tflops": 1}
METRICS = "step lr loss val_loss aux_loss grad_norm tokens_per_s step_s mfu layer1/load/expert7 layer1/max_load"
METRICS += " layer1/drop_rate layer1/pad_share layer1/router_entropy layer1/dead_experts"
OF_TWO_WORKERS = "traffic/token_bytes traffic/gradient_bytes worker1/token_share worker1/wait_s"


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """The files that the pages take the reader to have."""
    folder = tmp_path_factory.mktemp("belongings")
    for name in ("book.txt", "corpus.txt", "input.txt", "tinyshakespeare.txt", "text.txt", "a.txt", "b.txt"):
        (folder / name).write_text(TEXT)
    (folder / "held.txt").write_text("Nobody trains on this line. " * 9)
    lines = TEXT.splitlines()
    (folder / "a.jsonl").write_bytes(jsonl({"text": line} for line in lines))
    (folder / "web.jsonl.gz").write_bytes(gzip.compress(jsonl({"content": line} for line in lines)))
    (folder / "chat.jsonl").write_bytes(jsonl({"question": f"{n}+1=", "answer": f"{n + 1}"} for n in range(200)))
    for name, ids in zip(("train", "val"), np.random.default_rng(0).integers(50257, size=(2, 999)), strict=True):
        ids.astype("<u2").tofile(folder / f"{name}.bin")
    (folder / "openai-community/gpt2").mkdir(parents=True)
    save_tokenizer("byte-level", folder / "openai-community/gpt2")
    save_tokenizer("byte-level", publish(folder / "HuggingFaceTB/SmolLM2-135M", "llama", vocab_size=300))
    shutil.copytree(PROGRAMS / "examples", folder / "examples")
    return folder


@pytest.fixture(autouse=True)
def _at_the_readers_desk(belongings, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(belongings, tmp_path / "desk"))
    monkeypatch.setattr(sys, "path", [*sys.path])  # a router's folder is added to it


@pytest.fixture
def run(without_actors):
    """Runs a `launch` command."""

    def run(command, *more, code=0):
        program, *words = [*command, *more]
        assert program == "launch"
        if words[0] == "train":
            words += shrinking(words, {"wandb.mode": "disabled"})
        return launch(*words, code=code)

    return run


def shrinking(words, more=()):
    """Only keys that the command leaves open. A published model has its own shapes."""
    given = {word.partition("=")[0] for word in words}
    keys = ({} if "model.init_from" in given else SHAPES) | SHORT | {"cluster.device": "cpu", "cluster.threads": 1}
    return [f"{key}={value}" for key, value in (keys | dict(more)).items() if key not in given]


def execute(code, **prelude):
    exec(compile(code, "<snippet>", "exec"), names := {"__name__": "snippet", **prelude})
    return SimpleNamespace(**names)


@pytest.fixture
def tiny_configs(monkeypatch):
    """The prelude of a snippet that trains."""
    from_flat, tiny = Config.from_flat, SHAPES | SHORT | {"data.path": "book.txt", "cluster.device": "cpu"}
    monkeypatch.setattr(Config, "from_flat", lambda values: from_flat(tiny | dict(values)))


def folder_of(output):
    return Path(re.search(r"(?:Results are|trials) in (\S+?):?\s", output)[1])


def records(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def settings(folder):
    return json.loads((Path(folder) / "run.json").read_text())["config"]


def table(folder):
    with open(folder / "results.csv", newline="") as stream:
        return list(csv.DictReader(stream))


def assert_holds(config, words):
    """Each `key=value` among the words is in the config. Presets are held by test_names.py."""
    for key, value in (word.split("=", 1) for word in words if re.match(r"(seed|\w+\.[\w.]+)=", word)):
        assert str(config[key]).lower().endswith(value.lower()), key  # a path has become absolute


def assert_trained(output, words):
    folder = folder_of(output)
    assert_holds(settings(folder), words)
    assert records(folder)[-1]["step"] == settings(folder)["train.steps"]
    assert 0 < records(folder)[-1]["val_loss"] < 1.5 * math.log(settings(folder)["model.vocab"])
    return folder


def assert_composes(command):
    assert_holds(composed(*command[1:]), command)


def assert_right(output):
    assert re.search(r"^Shrunk to .*^experts .* ok$.*^The gradients of all \d+ groups are right", output, re.M | re.S)


def assert_installable(command):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert command[1:3] == ["install", "-e"] and set(re.findall(r"\w+", command[3])) <= set(extras)


def assert_reaches_for_the_cluster(*words):
    """It gets as far as the dashboard, which is a closed port of this test's."""
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", "as the page exports it")
        closed.bind(("127.0.0.1", 0))
        address = f"cluster.address=http://127.0.0.1:{closed.getsockname()[1]}"
        assert "Connection refused" in launch(*words, address, code=2)


def under_torchrun(command):
    """Returns what it printed. It meets on a free port, and forks its processes from the one that has torch."""
    program, processes, *rest = command
    assert program == "torchrun"
    kind, (target, *arguments) = ("module", rest[1:]) if rest[0] == "-m" else ("path", rest)
    # A fork takes only a script, and is too late for torchrun's OMP_NUM_THREADS=1.
    script = f"import runpy, torch; torch.set_num_threads(1); runpy.run_{kind}({target!r}, run_name='__main__')"
    Path("forked.py").write_text(script)
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    forked = ["--start-method=forkserver", "--run-path", "--redirects=1", "--log-dir=logs"]
    with mock.patch.dict(os.environ), ThreadPoolExecutor(1) as thread:  # in the main one, it would keep the signals
        thread.submit(torchrun.main, [processes, *local, *forked, "forked.py", *arguments]).result()
    return "".join(log.read_text() for log in Path("logs").rglob("stdout.log"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_readmes_first_command_on_ray_leaves_the_files_and_metrics_of_runs_md():
    _, install, first, _, for_tests, *_ = commands("README.md")
    assert_installable(install)
    assert_installable(for_tests)
    program = [Path(sys.executable).with_name(Path(first[0]).name)]
    words = [*first[2:], *shrinking(first), "model.depth.skip=0.5", "train.profile_step=1"]
    with Launch(Path.cwd(), *words, program=program) as command:
        assert command.finish().code == 0, command.output
    folder = assert_trained(command.output + "\n", first)
    assert folder.parent == Path("runs").absolute() and "wandb sync" in command.output
    assert {"config.yaml", "tokens", "wandb", "turn.json"} <= {path.name for path in folder.iterdir()}
    assert len(list(folder.glob("traces/*"))) == 2 and "raymoe." in next(folder.glob("traces/*")).read_text()
    assert composed("train", "--config-name", str(folder / "config.yaml"))["parallel.expert"] == 2
    assert {*f"{METRICS} {OF_TWO_WORKERS} layer1/skip_share".split()} <= set(records(folder)[-1])
    assert "format" in json.loads((folder / "run.json").read_text())

    (checkpoint,) = folder.glob("checkpoints/step-*2")
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    assert {"format", "progress", "label", "files", "checksum"} <= set(manifest)
    shapes = {
        "mlp.moe.experts.w_in": (8, 16, 16),
        "mlp.moe.experts.w_out": (8, 16, 8),
        "attention.qkv.weight": (48, 16),
    }
    tensors = {
        f"{kind}.blocks.1.{name}": torch.zeros(shape)
        for kind in ("model", "adam1", "adam2")
        for name, shape in shapes.items()
    }
    dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
    assert all(tensor.any() for tensor in tensors.values())


@pytest.mark.slow
def test_the_readmes_other_commands(run):
    book, reversible, gradcheck, plan, sweep, submit, upcycle, export = commands("README.md")[6:]
    folder = assert_trained(run(book), book)
    assert "already finished: step 2" in run(book) and list(Path("runs").absolute().iterdir()) == [folder]
    assert_trained(run(reversible), reversible)
    assert_right(run(gradcheck))
    assert re.search(r"cluster.workers=64\.\n.*H100.*Peak.*Sent.*Step", run(plan), re.S)
    assert [row["status"] for row in table(folder_of(run(sweep)))] == ["finished"] * 4
    assert_composes(submit)
    assert_trained(run(upcycle, "data.path=book.txt"), upcycle[:2] + upcycle[3:])
    assert "MixtralForCausalLM" in run(export) and Path("smol-moe/config.json").exists()
    line = execute(*blocks("README.md", "python"), raymoe=raymoe, x=torch.randn(1, 3, 512))
    assert (line.y.shape, line.aux_loss.shape, line.stats.tokens) == ((1, 3, 512), (), 3)


@pytest.mark.slow
def test_running(run, capsys):
    two_workers, on_gpus, show_help, cfg = commands("running.md")
    assert_trained(run(two_workers), two_workers)
    assert_composes(on_gpus)
    assert yaml.safe_load(launch(*cfg[1:-1], "seed=5"))["seed"] == 5
    with pytest.raises(SystemExit, match="0"):
        main(show_help[1:])
    assert re.search("model=7b.*optim.lr=", capsys.readouterr().out, re.S)
    assert Path(sys.executable).with_name("raymoe").exists()

    Path("mine/exp").mkdir(parents=True)
    Path("mine/exp/mine.yaml").write_text("# @package _global_\nseed: 3\n")
    Path("mine/dotted.yaml").write_text("train.steps: 7\n")
    Path("mine/listed.yaml").write_text("defaults: [raymoe, _self_, override model: small]\n")
    config = composed("train", "--config-dir", "mine", "--config-name", "dotted", "+exp=mine", r"wandb.name=a, \${b}")
    assert (config["seed"], config["train.steps"]) == (3, 7)
    assert composed("train", "--config-name", "mine/listed.yaml") == composed("train", "model=small")


@pytest.mark.slow
def test_running_from_python_on_ray(tiny_configs):
    snippet = execute(*blocks("running.md", "python"))
    assert snippet.last_record["step"] == 20 and "worker1/token_share" in snippet.last_record


@pytest.mark.slow
def test_runs(run, tiny_configs):
    base, cool, _keys, _endpoint, in_s3, eval_in_s3, _torchrun = commands("runs.md")
    parent = assert_trained(run(base, "model.layers=1"), base)
    fork = assert_trained(run(cool, "model.layers=1"), cool)
    rates = {record["step"]: record["lr"] for record in records(parent)}
    assert records(fork)[0]["step"] == 310 and records(fork)[0]["lr"] < rates[310] == rates[300]
    for number, source in enumerate(["runs/base", "runs/base/checkpoints/best"]):
        longer = [f"run.fork_from={source}", "train.steps=401", f"run.dir=runs/{number}"]
        assert_trained(run(cool[:2], "model.layers=1", *longer), longer)
    assert_composes(in_s3)
    best = min(record["val_loss"] for record in records(parent) if "val_loss" in record)
    assert f"loss        {best:.6f}" in run(eval_in_s3, "run.dir=runs/base")
    record = execute(*blocks("runs.md", "python")).last_record
    assert record["step"] == 20 and {*METRICS.split(), "layer1/load/expert15"} <= set(record)


@pytest.mark.slow
def test_runs_under_torchrun():
    command = commands("runs.md")[-1]
    under_torchrun([*command, *shrinking(command)])
    (folder,) = Path("runs").iterdir()
    assert_holds(settings(folder), [*command, "cluster.workers=2"])
    assert records(folder)[-1]["step"] == 20


@pytest.mark.slow
def test_data(run):
    plain, web, chat, flat, mixed, listed = commands("data.md")
    assert settings(assert_trained(run(plain), plain))["model.vocab"] == 256
    folder = assert_trained(run(web), web)
    assert settings(folder)["model.vocab"] == 300 and (folder / "tokenizer/tokenizer.json").exists()
    assert_trained(run(chat), chat)
    assert_trained(run(flat), flat)
    Path("mix.yaml").write_text(*blocks("data.md", "yaml"))
    for command, names in [(mixed, ["web.jsonl.gz", "chat.jsonl"]), (listed, ["a.jsonl", "b.txt"])]:
        sources = settings(assert_trained(run(command), []))["data.sources"]
        assert ([Path(source["path"]).name for source in sources], sources[0]["weight"]) == (names, 3)


@pytest.mark.slow
def test_weights_and_the_keys_of_export(run, capsys):
    upcycle, export, capped = commands("weights.md")
    assert_trained(run(upcycle), upcycle)
    run(export)
    snippet = execute(*blocks("weights.md", "python"))
    assert capsys.readouterr().out.startswith("What news")
    assert (type(snippet.model).__name__, snippet.model.config.num_local_experts) == ("MixtralForCausalLM", 4)
    assert {"generation_config.json", "tokenizer.json"} <= {path.name for path in Path("smol-moe").iterdir()}

    run(["launch", "train", "run.dir=runs/capped", "model.moe.capacity_factor=1.0"])
    shown = r"capacity_factor=1.0, as trained: \d.*dropless, as exported: \d.*capped as Qwen3MoeForCausalLM, in fp32"
    assert re.search(shown, run(capped), re.S)
    assert re.search("step 2 to half .* in bf16", run(capped, "to=half", "step=best", "precision=bf16"))


@pytest.mark.slow
def test_inference_and_the_keys_of_its_commands(run, capsys):
    train, evaluate, generate, report = commands("inference.md")
    folder = assert_trained(run(train), train)
    loss = records(folder)[-1]["val_loss"]
    assert re.match(rf"step +2\ntokens +32\nloss +{loss:.6f}\nperplexity +\d", run(evaluate))
    assert run(generate).startswith("ROMEO:")
    assert "Expert load" in Path(run(report).strip()).read_text() and (folder / "report.html").exists()
    snippet = execute(*blocks("inference.md", "python"))
    assert (snippet.loss, snippet.tokens) == (pytest.approx(loss), 32) and len(capsys.readouterr().out) > 25

    keys = ["step=2", "cluster.device=cpu", "model.moe.capacity_factor=null", "train.precision=fp64"]
    assert re.search(r"tokens +25\d\n", run(evaluate, *keys, "data.path=held.txt", "eval.sequences=null"))
    sampling = [*keys, "tokens=9", "temperature=0.8", "top_p=0.95"]
    assert run(generate, *sampling, "seed=1") == run(generate, *sampling, "seed=1") != run(generate, *sampling)
    run(report, "tokens=0", "step=last", "cluster.device=cpu")


@pytest.mark.slow
def test_routing(run):
    loss_free, deepseek, sweep, gradcheck, check_deep, train_deep, eval_deep = commands("routing.md")
    assert settings(assert_trained(run(loss_free), loss_free))["model.moe.bias_rate"] > 0
    assert settings(assert_trained(run(deepseek), deepseek))["model.moe.shared"] == 1
    assert {row["router"] for row in table(folder_of(run(sweep)))} == {"softmax", "sigmoid", "loss_free"}
    assert_right(run(gradcheck))

    Path("mine.py").write_text(*blocks("routing.md", "python"))
    assert_right(run(check_deep))
    folder = assert_trained(run(train_deep), [])
    assert f"loss        {records(folder)[-1]['val_loss']:.6f}" in run(eval_deep)
    deep = sys.modules.pop("mine").Deep
    assert raymoe.MoE(8, 4, 4, 2, router=deep)(torch.ones(1, 3, 8))[0].shape == (1, 3, 8)


def test_the_example_of_a_router(run):
    """Under a name that today's example cannot have."""
    Path("examples").rename("frozen_examples")
    (line,) = re.findall("^launch .*", Path("frozen_examples/cosine_router.py").read_text(), re.M)
    folder = assert_trained(run(line.replace("=examples.", "=frozen_examples.").split()), [])
    saved = dcp.FileSystemReader(next(folder.glob("checkpoints/step-*"))).read_metadata().state_dict_metadata
    assert saved["model.blocks.0.mlp.moe.router.project.weight"].size == (16, 16)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Unable to enable fault handler")
def test_the_example_of_a_trainer(capsys):
    alone, on_two = re.findall(r"^(\w+ .*?\.py) ", Path("examples/own_trainer.py").read_text(), re.M)
    runpy.run_path(alone.split()[1], run_name="__main__")
    printed = capsys.readouterr().out + under_torchrun(on_two.split())
    curves = np.array(re.findall(r"loss (\d\.\d+) -> (\d\.\d+)", printed), dtype=float)
    assert curves.shape == (3, 2) and np.ptp(curves, axis=0).max() < 0.01 and curves[0, 1] < curves[0, 0] / 2


@pytest.mark.slow
def test_sweeps(run):
    grid, wider, optuna, interval, from_file, seeds, models, routers, texts, install = commands("sweeps.md")
    output = run(grid, "model.layers=1")
    folder, ranked = folder_of(output), table(folder_of(output))
    assert folder.name.startswith("sweep-") and re.search(r"\nrank +val_loss +step +status +model.moe.top_k", output)
    assert set(ranked[0]) >= {"rank", "val_loss", "step", "status", "model.moe.top_k", "optim.lr", "folder", "error"}
    assert [float(row["val_loss"]) for row in ranked] == sorted(
        records(trial)[-1]["val_loss"] for trial in folder.glob("model.moe.top_k=[12],optim.lr=0.00[13]")
    )
    trial = json.loads((folder / "sweep.json").read_text())["trials"][0]
    assert set(trial) >= {"folder", "overrides", "status", "step", "val_loss", "error"}
    output = run(wider, "model.layers=1", code=1)
    assert (folder_of(output), output.count("Already finished: step 40")) == (folder, 4)
    assert "Error: 2 of 6 trials failed" in output
    run(["launch", "report", f"run.dir={folder}", "tokens=0"])
    assert (folder / "report.html").exists() and (folder / "tokens").exists()

    assert_installable(install)
    for command, searched in [(optuna, {"optim.lr", "optim.weight_decay", "optim.warmup"}), (interval, {"optim.lr"})]:
        folder = folder_of(run(command, "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=2"))
        best = yaml.safe_load((folder / "optimization_results.yaml").read_text())
        assert (set(best["best_params"]), best["best_value"]) == (searched, float(table(folder)[0]["val_loss"]))
    assert f"optim.lr={best['best_params']['optim.lr']}" == table(folder)[0]["folder"]
    assert run(interval, "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=2").count("Already finished") == 2

    Path("mine/model").mkdir(parents=True)
    Path("mine/model/narrow.yaml").write_text("moe: {experts: 3}\n")
    Path("mine/study.yaml").write_text(*blocks("sweeps.md", "yaml"))
    trials = [settings(trial) for trial in sorted(folder_of(run(from_file)).glob("optim.lr=*"))]
    assert [(trial["optim.lr"], trial["model.moe.experts"]) for trial in trials] == [(0.001, 3), (0.003, 3)]
    assert [row["status"] for row in table(folder_of(run(texts)))] == ["finished"] * 2
    for command in (seeds, models, routers):
        assert_reaches_for_the_cluster("submit", *command[2:])


@pytest.mark.slow
def test_gradcheck(run):
    (command,) = commands("gradcheck.md")
    output = run(command)
    assert_right(output)
    assert re.search(r"model.memory=reversible: .*\d+\s+pads,\s+\d+\s+dropped\s+routes", output, re.S)


def test_plan(run):
    large, on_small_cards = commands("plan.md")
    output = run(large)
    assert output.startswith("6.92B parameters, 1.28B active") and re.search(r"fits +NO +yes", output)
    assert_composes(re.search(r"launch train .*", output)[0].split())
    assert "20.4 GiB for tensors, 4 to a node" in run(on_small_cards)


def test_the_layer():
    usage, rebalancing = blocks("layer.md", "python")
    snippet = execute(usage)
    assert (snippet.y.shape, snippet.stats.load.sum()) == ((4, 256, 512), 4 * 256 * 8)
    assert all(parameter.grad.any() for parameter in snippet.layer.parameters())
    layer = raymoe.MoE(8, 4, 2, 1, bias_rate=0.5)
    execute(rebalancing, layer=layer, layout=raymoe.Layout(), load=torch.tensor([3, 1]))
    assert [-0.5, 0.5] in [tensor.tolist() for tensor in layer.state_dict().values()]


def test_primitives_and_memory():
    assert execute(*blocks("primitives.md", "python")).y == 9
    x1, x2 = y1, y2 = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
    snippet = execute(*blocks("memory.md", "python"), x1=x1, x2=x2, f=torch.ones_like, g=torch.tanh)
    for _ in range(24):
        y1 = y1 + 1
        y2 = y2 + y1.tanh()
    torch.testing.assert_close((snippet.y1, snippet.y2), (y1, y2))
    assert snippet.block(x1) is None


def test_clusters_are_only_composed():
    _token, _head, _node, doctor, train, elastic = commands("clusters.md")
    for command in (doctor, train, elastic):
        assert_composes(command)


def test_jobs_are_only_composed():
    _, submit, status, stop, sbatch, cuda, cpu, _, up, submit_to_compose, copy = commands("jobs.md")
    for words in (submit[1:], status[1:], stop[1:], ["status", stop[-1]], ["logs"], ["logs", "-f", stop[-1]]):
        assert_reaches_for_the_cluster(*words)
    assert_composes(submit_to_compose)
    script, *keys = (word for word in sbatch[1:] if not word.startswith("--"))
    assert_composes(["launch", "train", *keys])
    for path in (script, cuda[3], cpu[3], up[3], "launch/rayjob.yaml", "configs/sweep/optuna.yaml"):
        assert (ROOT / path).is_file()
    assert "ARG TORCH_INDEX" in (ROOT / cpu[3]).read_text()
    compose = (ROOT / copy[3]).read_text()
    assert "head" in yaml.safe_load(compose)["services"]
    assert all(f"${{{name}" in compose for name in ("RAYMOE_DATA", "RAYMOE_WORKER_CPUS", "TORCH_INDEX"))


def test_benchmarks_are_only_parsed(monkeypatch):
    install, *benchmarks = commands("performance.md")
    assert_installable(install)
    for _python, _m, module, *words in [*benchmarks, *commands("gpu.md")]:
        assert importlib.util.find_spec(module)
        monkeypatch.setattr(sys, "argv", [module, *words])
        if module == "benchmarks":
            assert importlib.import_module("benchmarks.__main__")._parse().names == words[:1]
