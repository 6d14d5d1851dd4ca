"""Whatever the user sets takes effect or is refused by name: each key, from each source. A new key needs a row."""

import contextlib
import functools
import itertools
import json
import os
import pkgutil
import shutil
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
import yaml

from raymoe.cluster import Cluster, train_on_ray
from raymoe.cluster.failures import WorkerLost
from raymoe.config import Config, ConfigError, RaymoeError
from raymoe.config.keys import Role
from raymoe.config.overrides import parse_overrides, spelled
from raymoe.config.presets import GROUPS, STANDS_FOR, with_presets
from raymoe.config.yaml import to_yaml
from raymoe.run.folder import open_run, previewed
from raymoe.run.lock import locked
from raymoe.storage import StoragePath
from raymoe.train import train
from raymoe.train.__main__ import parse
from raymoe.train.events import Logged, Started
from raymoe_launch.compose import PRESETS, _nested, compose, resolve
from raymoe_launch.search import Search
from raymoe_launch.sweep_folder import SweepFolder
from raymoe_launch.tracking import Tracker
from raymoe_launch.yaml_files import KEYS, find_presets
from tests.data import chats, samples
from tests.hf.published import publish
from tests.launch.commands import environment
from tests.runs import SMALL, write_text
from tests.train.own import named
from tests.whole_runs import notices

pytestmark = pytest.mark.slow


class Row(NamedTuple):
    value: Any
    beside: dict[str, Any] = {}  # noqa: RUF012
    shows_in: str = "result"  # which of the things that `observe` returns must differ from the run without the key


BASE = SMALL | {"model.layers": 1, "train.steps": 3, "optim.warmup": 1, "train.global_batch": 4, "eval.sequences": 4}
BASE |= {"data.path": "../a.txt", "run.dir": "run", "checkpoint.background": False}
SHAPELESS = {name: None for name in BASE if name.startswith("model.") and name != "model.seq_len"}  # None leaves it out
NO_PATH, RECORDS = {"data.path": None}, {"data.path": "../records.jsonl"}
PAIRS = RECORDS | {"data.prompt_field": "a", "data.response_field": "b"}
TOKENIZER = {"data.tokenizer": "../tokenizer"}
CHATS = TOKENIZER | {"data.path": "../chats.jsonl", "data.chat_date": "2025-01-31"}
PUBLISHED, TWO_BLOCKS = SHAPELESS | {"model.init_from": "../mixtral"}, {"model.layers": 2}
GROUPED = {"model.moe.experts": 16, "model.moe.groups": 4}
LORA, RECOMPUTE, TWO = {"lora.rank": 2}, {"model.memory": "recompute"}, {"cluster.workers": 2}
SPLIT, SAVING = TWO | {"parallel.expert": 2}, {"checkpoint.every": 1}
ROWS = {
    "seed": Row(1),
    "run.dir": Row("other", shows_in="files"),
    "run.fork_from": Row("../parent"),
    "data.path": Row("../b.txt"),
    "data.dataset": Row(named("WeightedRows"), {"model.vocab": 300, "data.path": "../a.txt"}),
    "data.sources": Row([{"path": "../a.txt"}, {"path": "../b.txt"}]),
    "data.validation": Row("../b.txt"),
    "data.validation_dataset": Row(named("WeightedRows"), {"model.vocab": 300, "data.tokenizer": "bytes"}),
    "data.validation_sets": Row({"b": "../b.txt"}),
    "data.splits": Row(False, {"data.path": "../splits"}),
    "data.field": Row("a", RECORDS),
    "data.prompt_field": Row("text", PAIRS),
    "data.response_field": Row("text", PAIRS),
    "data.messages_field": Row("others", CHATS),
    "data.chat_template": Row("../plain.jinja", CHATS | {"data.chat_date": None}),
    "data.chat_date": Row("1999-05-05", CHATS),
    "data.max_bad_records": Row(1, {"data.path": "../torn.jsonl"}, "ending"),
    "data.bin_dtype": Row("uint16", {"data.path": "../ids.bin", "data.bin_dtype": "uint8", "model.vocab": 2048}),
    "data.packing": Row(False),
    "data.isolate_documents": Row(True, {"data.documents": "paragraph"}),
    "data.cache": Row("cache", shows_in="files"),
    "data.tokenizer": Row("../tokenizer", {"model.vocab": 400}),
    "data.special_tokens": Row(True, TOKENIZER | {"data.path": "../b.txt"}),
    "data.new_tokens": Row(["king"]),
    "data.documents": Row("paragraph", TOKENIZER),
    "data.holdout": Row("tail", RECORDS),
    "data.too_long": Row("drop", PAIRS),
    "model.init_from": Row("../other-mixtral", PUBLISHED),
    "model.implementation": Row("transformers", PUBLISHED, "work"),
    "model.pretrained": Row(False, PUBLISHED),
    "model.layers": Row(2),
    "model.width": Row(8),
    "model.heads": Row(4),
    "model.kv_heads": Row(1),
    "model.head_dim": Row(4),
    "model.seq_len": Row(8),
    "model.vocab": Row(300),
    "model.tie_embeddings": Row(True),
    "model.qk_norm": Row("none"),
    "model.rope_theta": Row(100.0),
    "model.norm_eps": Row(0.1),
    "model.dropout": Row(0.5),
    "model.dense_layers": Row(1),
    "model.dense_hidden": Row(4, {"model.dense_layers": 1}),
    "model.stream": Row("coupled"),
    "model.memory": Row("recompute", shows_in="work"),
    "model.recompute": Row("attention", RECOMPUTE, "work"),
    "model.keep_delivered": Row(True, SPLIT | RECOMPUTE, "work"),
    "model.layer_drop": Row(0.5),
    "model.custom": Row(named("Plain"), SHAPELESS),
    "model.moe.experts": Row(6),
    "model.moe.hidden": Row(4),
    "model.moe.top_k": Row(3),
    "model.moe.capacity_factor": Row(0.5),
    "model.moe.renormalize": Row(False),
    "model.moe.balance_weight": Row(0.5),
    "model.moe.z_weight": Row(0.5),
    "model.moe.kernel": Row("grouped", {"train.precision": "fp32", "model.moe.kernel": "looped"}, "work"),
    "model.moe.scores": Row("sigmoid"),
    "model.moe.balance_over": Row("batch"),
    "model.moe.bias_rate": Row(0.5),
    "model.moe.groups": Row(2),
    "model.moe.top_groups": Row(2, GROUPED),
    "model.moe.group_scores": Row(4, GROUPED),
    "model.moe.shared": Row(1),
    "model.moe.noise": Row(1.0),
    "model.moe.truncate": Row("score", {"model.moe.capacity_factor": 0.5}),
    "model.moe.router": Row({"_target_": "examples.cosine_router.CosineRouter"}),
    "model.depth.skip": Row(0.5),
    "model.depth.loss_weight": Row(5.0, {"model.depth.skip": 0.5}),
    "lora.rank": Row(2),
    "lora.alpha": Row(1.0, LORA),
    "lora.targets": Row(["attention"], LORA),
    "lora.unfrozen": Row(["*norm*"], LORA),
    "cluster.address": Row("auto", shows_in="placement"),
    "cluster.workers": Row(2, shows_in="work"),
    "cluster.min_workers": Row(2, {"cluster.workers": 4096, "train.global_batch": 4096}, "placement"),
    "cluster.device": Row("cuda", shows_in="placement"),
    "cluster.threads": Row(3, {"cluster.threads": 1}, "placement"),
    "cluster.timeout_s": Row(7.0, shows_in="placement"),
    "cluster.max_restarts": Row(1, shows_in="placement"),
    "cluster.wait_s": Row(7.0, shows_in="placement"),
    "parallel.expert": Row(2, TWO, "work"),
    "parallel.context": Row(2, TWO, "work"),
    "parallel.pipeline": Row(2, TWO | TWO_BLOCKS, "work"),
    "parallel.stage_layers": Row([1, 2], TWO | {"model.layers": 3, "parallel.pipeline": 2}, "work"),
    "parallel.shard": Row(True, TWO, "work"),
    "parallel.spare_experts": Row(1, SPLIT | {"train.global_batch": 64, "model.seq_len": 64}, "work"),
    "parallel.loan_price": Row(0, SPLIT | {"parallel.spare_experts": 1}, "work"),
    "parallel.overlap": Row(False, SPLIT, "work"),
    "parallel.bucket_mb": Row(0.001, TWO, "work"),
    "train.steps": Row(5),
    "train.epochs": Row(0.05, {"train.steps": None, "train.epochs": 0.03}),
    "train.tokens": Row(400, {"train.steps": None, "train.tokens": 150}),
    "train.global_batch": Row(2),
    "train.micro_batch": Row(2, shows_in="work"),
    "train.precision": Row("fp32"),
    "train.log_every": Row(2),
    "train.max_skipped": Row(1, {"optim.lr": 1e300}, "ending"),
    "train.compile": Row(True, shows_in="work"),
    "train.profile_step": Row(2, shows_in="files"),
    "train.peak_tflops": Row(2.0, shows_in="work"),
    "train.freeze": Row(["*.experts.*"]),
    "train.frozen_precision": Row("bf16", LORA),
    "train.loss": Row(named("Faulty", fault="half backward")),
    "train.callbacks": Row([named("Recorder", file="calls")]),
    "optim.algorithm": Row("muon"),
    "optim.lr": Row(0.01),
    "optim.beta1": Row(0.5),
    "optim.beta2": Row(0.5),
    "optim.eps": Row(0.1),
    "optim.momentum": Row(0.5, {"optim.algorithm": "muon"}),
    "optim.weight_decay": Row(0.5),
    "optim.clip": Row(0.001),
    "optim.schedule": Row("wsd"),
    "optim.warmup": Row(2),
    "optim.warmup_share": Row(0.7, {"optim.warmup": None, "optim.warmup_share": 0.3}),
    "optim.decay_share": Row(0.9, {"optim.schedule": "wsd"}),
    "optim.final_lr_ratio": Row(0.5),
    "optim.custom": Row({"_target_": "torch.optim.SGD"}),
    "eval.every": Row(2),
    "eval.sequences": Row(2),
    "checkpoint.every": Row(1, shows_in="files"),
    "checkpoint.keep": Row(1, SAVING, "files"),
    "checkpoint.keep_best": Row(False, {"eval.every": 1}, "work"),
    "checkpoint.background": Row(True, SAVING, "work"),
    "wandb.mode": Row("disabled", {"wandb.mode": "offline"}, "wandb"),
    **{
        f"wandb.{name}": Row("1.10", {"wandb.mode": "offline"}, "wandb")
        for name in ("project", "entity", "name", "group")
    },
}
ROLES = Config.roles()
SPIED = [f"torch.distributed.{name}" for name in ("all_reduce", "all_to_all_single")]
SPIED += ["raymoe.ops.experts.looped_experts"]
SPIED += [
    "raymoe.run.tensors.Snapshot.take",
    "raymoe.run.store.CheckpointStore.commit",
    "torch.nn.functional.grouped_mm",
]


def keys_of(name=None, changed=False):
    row = ROWS[name] if name else Row(None)
    keys = BASE | row.beside | ({name: row.value} if changed else {})
    keys |= NO_PATH if changed and name in ("data.dataset", "data.sources") else {}
    return {key: value for key, value in keys.items() if value is not None}


def trained(keys, folder):
    """On this worker. Compiling is left to the tests of the trainer."""
    events, work, ending = [], Counter(), None

    def spy(target):
        original = pkgutil.resolve_name(target)

        def counted(*arguments, **options):
            work[target, options.get("async_op")] += 1
            return original(*arguments, **options)

        return mock.patch(target, counted)

    def before_forward(module, _):
        work[type(module).__name__, *{type(each).__name__ for each in module.parameters(recurse=False)}] += 1

    with contextlib.chdir(folder), contextlib.ExitStack() as stack:
        for target in SPIED:
            stack.enter_context(spy(target))
        stack.enter_context(mock.patch("torch.compile", lambda function, **_: work.update(["compile"]) or function))
        stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(before_forward))
        try:
            train(Config.from_flat(keys), events.append)
        except RaymoeError as error:
            ending = str(error).replace(str(folder), "")
    records = [event.record for event in events if isinstance(event, Logged)]
    shown = ("step", "loss", "aux_loss", "grad_norm", "lr", "val_loss", "val_loss/b", "twice")
    work["peak"] = {f"{record['tokens_per_s'] / record['mfu']:.6g}" for record in records}
    files = (str(path.relative_to(folder)) for path in Path(folder).rglob("*"))
    return {
        "result": [[record.get(name) for name in shown] for record in records],
        "work": (work, [event for event in events if isinstance(event, Started)]),
        "files": sorted(files),
        "ending": ending,
    }


def placed(keys):
    """What Ray would be asked for, by a training whose workers are lost each time."""
    asked = []

    def lose(cluster, *choices):
        asked.append(choices[:1])
        raise WorkerLost(f"Lost at {cluster._address}.")

    with (
        mock.patch.multiple(Cluster, start=lambda _: None, _group=lose, _connect=lose),
        pytest.raises(RaymoeError) as end,
    ):
        train_on_ray(Config.from_flat(keys))
    return {"placement": (asked, not asked and str(end.value))}


def tracked(keys):
    with mock.patch.dict(os.environ, environment(Path.cwd()), clear=True), mock.patch("wandb.init") as init:
        init.return_value.summary = {}
        with open_run(Config.from_flat(keys)) as run, Tracker(run, print) as tracker:
            tracker.log(Started(0, 2, 1, "cpu", "fp32", 1, 1))
    return {
        "wandb": [
            [call.kwargs[name] for name in ("project", "entity", "name", "group")] for call in init.call_args_list
        ]
    }


@pytest.fixture(scope="module")
def observe(tmp_path_factory, workers):
    """`observe(keys)` trains once, in a folder beside the files that the rows name."""
    root = tmp_path_factory.mktemp("keys")
    write_text(root / "a.txt")
    (root / "b.txt").write_text("".join(f"{number}<|end|>" for number in range(300)))
    (root / "splits").mkdir()
    for name, split in ("a", "train"), ("b", "test"):
        shutil.copy(root / f"{name}.txt", root / "splits" / f"{split}.txt")
    records = samples.jsonl({"text": f"{n} kings", "a": f"{n}+1=", "b": f"{n + 1}" * (n % 9 + 1)} for n in range(200))
    (root / "records.jsonl").write_bytes(records)
    (root / "torn.jsonl").write_bytes(records + b"{\n")
    talks = ({"messages": chats.talk(f"{n}", "a"), "others": chats.talk("b", f"{n}")} for n in range(40))
    (root / "chats.jsonl").write_bytes(samples.jsonl(talks))
    (root / "plain.jinja").write_text(chats.PLAIN)
    (root / "tokenizer").mkdir()
    chats.save_tokenizer(root / "tokenizer", "{{ strftime_now('%y') }}" + chats.PLAIN)
    np.random.default_rng(0).integers(1, 8, 998, "u1").tofile(root / "ids.bin")
    publish(root / "mixtral", "mixtral")
    publish(root / "other-mixtral", "mixtral", torch.bfloat16)

    @functools.cache
    def observe_once(text, kind, copied):
        keys, folder = json.loads(text), root / f"{len(os.listdir(root))}"
        shutil.copytree(copied, folder) if copied else folder.mkdir()
        if kind:
            with contextlib.chdir(folder):
                return {"placement": placed, "wandb": tracked}[kind](keys)
        seen = workers(2).run(trained, keys, folder)[0] if keys.get("cluster.workers") else trained(keys, folder)
        return seen | {"folder": folder}

    def observe(keys, shows_in="result", copied=None):
        return observe_once(json.dumps(keys, sort_keys=True), shows_in in ("placement", "wandb") and shows_in, copied)

    observe(keys_of() | {"run.dir": "../parent", "train.steps": 1})
    return observe


def test_every_key_has_a_row():
    assert ROWS.keys() == KEYS.keys()


@pytest.mark.parametrize("keys", [keys_of(), keys_of() | SPLIT], ids=["alone", "split"])
def test_what_is_observed_stays_the_same_where_no_key_changes(observe, keys):
    first, again = observe(keys), observe(keys | {"seed": 0})
    assert first["folder"] != again["folder"] and first | {"folder": None} == again | {"folder": None}


@pytest.mark.parametrize("name", ROWS)
def test_a_key_takes_effect(name, observe):
    part = ROWS[name].shows_in
    without, changed = observe(keys_of(name), part), observe(keys_of(name, changed=True), part)
    assert part == "ending" or (without.get("ending"), changed.get("ending")) == (None, None)
    assert changed[part] != without[part]


@pytest.mark.parametrize(
    ("name", "way"),
    [
        (name, way)
        for name, row in ROWS.items()
        if row.shows_in != "ending" and not name.startswith("run.")
        for way in (("resume", "fork") if ROLES[name].decides_result else ("resume",))
    ],
)
def test_a_stored_run_goes_on_with_a_changed_key_or_refuses_it(name, way, observe, tmp_path, monkeypatch):
    trains = ROWS[name].shows_in not in ("placement", "wandb")
    stored = observe(keys_of(name if trains else None))["folder"]
    monkeypatch.chdir(stored)
    keys = keys_of(name, changed=True) if trains else keys_of() | TWO | {name: ROWS[name].value}
    keys |= {"run.dir": str(tmp_path / "run")}
    keys |= {"train.steps": 5} if "train.steps" in keys else {}
    if way == "fork":
        keys |= {"run.fork_from": "run"}
    else:
        shutil.copytree("run", tmp_path / "run")
    try:
        with open_run(Config.from_flat(keys)) as run:
            kept = spelled(run.config.flat()[name])
    except ConfigError as refusal:
        assert ROLES[name].decides_result and ROLES[name] is not Role.FREE
        assert name in str(refusal) or (name.startswith("data.") and "other text" in str(refusal))
    else:
        assert way == "fork" or ROLES[name] in (Role.NEUTRAL, Role.MEASURE, Role.FREE)
        assert kept == spelled(ROWS[name].value).replace("..", str(stored.parent)).replace("cache", f"{stored}/cache")


@pytest.mark.parametrize("name", [name for name in ROWS if name.startswith("optim.") and ROLES[name] is Role.FREE])
def test_a_checkpoint_brings_back_no_setting_of_the_optimizer(name, observe):
    stored, longer = observe(keys_of(name))["folder"], {"train.steps": 6}
    without, changed = (observe(keys_of(name, each) | longer, copied=stored)["result"] for each in (False, True))
    assert [len(without), len(changed)] == [3, 3] and changed != without


def test_every_source_gives_every_key_its_value(tmp_path, monkeypatch):
    values = {name: row.value for name, row in ROWS.items()}
    words, tree = [f"{name}={spelled(value)}" for name, value in values.items()], _nested(values)
    for number, value in enumerate(values.values()):
        monkeypatch.setenv(f"KEY{number}", spelled(value))
    scalars = {name: number for number, name in enumerate(values) if not isinstance(values[name], list | dict)}
    files = {
        "dotted": yaml.safe_dump(values),
        "nested": yaml.safe_dump(tree),
        "listed": "defaults: [raymoe, _self_]\n" + yaml.safe_dump(tree),
        "saved": to_yaml(Config.from_stored(values)),
        "exp/mine": "# @package _global_\n" + yaml.safe_dump(tree),
    }
    (tmp_path / "exp").mkdir()
    for name, text in files.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    sweep = Search([*words, "seed=0,1"])
    found = {name: resolve([], tmp_path, name) for name in files if "/" not in name} | {
        "command line": resolve(words),
        "over presets": resolve([*words, "model=7b", "router=deepseek", "optim=wsd"]),
        "own preset": resolve(["+exp=mine"], tmp_path),
        "environment": resolve([*words, *(f"{name}=${{oc.env:KEY{number}}}" for name, number in scalars.items())]),
        "sweep": list(sweep.variants())[-1],
        "python -m": parse_overrides(words, KEYS),
        "from_flat": with_presets(tree, KEYS),
    }
    for source, each in found.items():  # a whole config's steps are counted again from its epochs
        derived = {name: KEYS[name].default for name in STANDS_FOR.values() if source in ("dotted", "nested", "saved")}
        assert each == values | derived, source


def test_each_preset_sets_its_keys_over_any_file(tmp_path):
    groups = {group: list(find_presets(PRESETS)[group]) for group in GROUPS}
    contrary = {key: 7 for group in groups for name in groups[group] for key in with_presets({group: name}, KEYS)}
    contrary["model.layers"] = 4  # which `model=dense` refers to
    (tmp_path / "plain.yaml").write_text(yaml.safe_dump(contrary))
    (tmp_path / "listed.yaml").write_text("defaults: [raymoe, _self_]\n" + yaml.safe_dump(_nested(contrary)))
    for at, names in enumerate(itertools.zip_longest(*groups.values())):
        chosen = {group: name for group, name in zip(groups, names, strict=True) if name}
        for file in ("listed", "plain") if at < 3 else ("listed",):
            found = resolve([f"{group}={name}" for group, name in chosen.items()], tmp_path, file)
            assert with_presets(chosen, KEYS).items() <= found.items(), (file, chosen)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("optim.decay_share", 0.5),
        ("data.special_tokens", True),
        ("model.moe.truncate", "score"),
        ("model.moe.balance_over", "batch"),
        ("model.depth.loss_weight", 2.0),
        ("model.dense_hidden", 8),
    ],
)
def test_a_key_that_needs_another_is_refused_alone(name, value):
    with pytest.raises(ConfigError, match=f"^{name}={spelled(value)} has no effect while .* Leave it out, or change"):
        Config.from_flat({"model.moe.balance_weight": 0, name: value})


def test_an_idle_key_is_refused_from_any_source_but_a_preset_a_stored_run_or_a_sweep_that_needs_it(tmp_path):
    word = "optim.decay_share=0.5"
    (tmp_path / "mine.yaml").write_text("optim: {decay_share: 0.5}")
    for read in (
        lambda: compose([word]),
        lambda: parse([word]),
        lambda: compose([], tmp_path, "mine"),
        lambda: Search([word, "seed=1,2"]).config({"seed": 1}),
    ):
        with pytest.raises(ConfigError, match=f"{word} has no effect while optim.schedule=cosine"):
            read()
    trial = Search([word, "optim=cosine,wsd"]).config({"optim": "cosine"})
    (tmp_path / "config.yaml").write_text(to_yaml(trial))
    for config in trial, compose([], tmp_path, "config"), compose(["model=shakespeare", "optim=cosine"]):
        assert [notice[:19] for notice in config.idle_notices()] == [word[:19]]


@pytest.mark.parametrize(
    ("keys", "notice"),
    [
        ({"model": "dense"}, "model.moe.experts=4 has no effect while every block is dense."),
        ({"parallel.shard": True}, "parallel.shard=true has no effect on one worker."),
        ({"wandb.project": "mine"}, "wandb.project=mine has no effect without `launch train`."),
        ({"optim.warmup": 100}, "ends within optim.warmup=100, so the rate only rises to 9e-05, of optim.lr=0.003."),
        ({"run.fork_from": "../parent", "train.profile_step": 1}, "train.profile_step=1 has no effect"),
    ],
)
def test_a_key_that_stays_without_effect_gets_a_notice(keys, notice, observe, monkeypatch, tmp_path):
    monkeypatch.chdir(observe(keys_of())["folder"])
    train(Config.from_flat(keys_of() | keys | {"run.dir": tmp_path}), (events := []).append)
    assert notice in notices(events)


def test_a_longer_cosine_tells_of_its_jump_and_a_longer_plateau_has_none(observe, monkeypatch, tmp_path):
    for name, level in ("cosine", {}), ("plateau", {"optim.final_lr_ratio": 1.0}):
        monkeypatch.chdir(observe(keys_of() | level)["folder"])
        longer = {"train.steps": 40, "run.dir": shutil.copytree("run", tmp_path / name)}
        with open_run(Config.from_flat(keys_of() | level | longer)) as run:
            told = [text.partition(",")[0] for text in run.notices]
        assert told == ([] if level else ["The rate jumps from 0.0003 at step 3 to 0.00296"])


def test_a_sweep_shares_a_data_key_among_its_trials_and_refuses_a_swept_one_that_is_idle(
    observe, tmp_path, monkeypatch
):
    monkeypatch.chdir(observe(keys_of())["folder"])
    with locked(StoragePath(tmp_path)) as lock:
        sweep = SweepFolder(lock, {"data.documents": "line"})
        sweep.claim({"data.too_long": "auto"}, None)
        sweep.save()
        keys = keys_of() | RECORDS | {"run.dir": tmp_path / "trial", "data.documents": "line"}
        for name, value in ("data.too_long", "drop"), ("data.documents", "paragraph"):
            with (
                pytest.raises(ConfigError, match=f"{name}={value} has no effect"),
                open_run(Config.from_flat(keys | {name: value})),
            ):
                pass
        with open_run(Config.from_flat(keys)) as run:
            assert run.config.data.documents == "line"


def test_conversations_are_fitted_to_a_context_group_that_the_default_length_does_not_divide_by(observe, monkeypatch):
    monkeypatch.chdir(observe(keys_of())["folder"])
    thirds = {"cluster.workers": 3, "parallel.context": 3, "model.heads": 6, "model.head_dim": 2}
    with previewed(compose([f"{name}={value}" for name, value in (thirds | CHATS).items()])) as found:
        assert found.config.model.seq_len % 24 == 0
    with pytest.raises(ConfigError, match="seq_len=128 does not divide"), previewed(Config.from_flat(thirds | RECORDS)):
        pass


def test_under_torchrun_a_layout_needs_no_count_of_workers(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert Config.from_flat({"parallel.expert": 2}).replicas == 2
    assert Config.from_flat({"parallel.expert": 2, "cluster.workers": 2}).replicas == 1
