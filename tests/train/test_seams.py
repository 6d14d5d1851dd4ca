"""The user's own model, loss, dataset, optimizer and callbacks, through the names that docs/extending.md shows."""

import contextlib
import copy
import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import raymoe
from examples.own_model import ConvMoE
from raymoe.cluster import train_on_ray
from raymoe.config import ConfigError, MoEConfig
from raymoe.config.optim import learning_rate
from raymoe.inference import generate, load_model
from raymoe.run.folder import open_run
from raymoe.testing import check_gradients
from raymoe.train import train
from raymoe.train.events import Logged
from raymoe.train.loop import run_worker
from raymoe.train.trainer import Trainer
from tests.inference.trained import launch, train_run
from tests.runs import CPU, small
from tests.train.own import named
from tests.whole_runs import Crash, checkpoint

ROOT = Path(__file__).parents[2]
CONV = {"model.custom": {"_target_": "examples.own_model.ConvMoE", "window": 3}, "model.heads": 4}
PLAIN = {"model.custom": named("Plain"), "model.heads": 4, "model.layers": 4}
PLAIN |= {"model.moe.experts": 8, "model.moe.hidden": 128}  # the defaults, since it is not given these keys
WEIGHTED = {"data.path": None, "data.dataset": named("WeightedRows"), "train.loss": named("Weighted")}
WEIGHTED |= {"model.vocab": 300, "data.packing": True}
LION = {"optim.custom": {"_target_": "examples.own_optimizer.Lion"}, "optim.lr": 1e-3, "optim.weight_decay": 0.5}
EARLY = {"train.callbacks": [{"_target_": "examples.early_stopping.EarlyStopping", "patience": 2, "min_gain": 9}]}
SPLIT = {"cluster.workers": 2, "parallel.expert": 2}
SHARDED = {"cluster.workers": 2, "parallel.shard": True}
SPEED = ("tokens_per_s", "step_s", "pause_s", "mfu", "traffic", "worker")


def torch_optim(name, **arguments):
    return {"optim.custom": {"_target_": f"torch.optim.{name}", **arguments}}


@pytest.fixture(scope="module")
def distillation(text, tmp_path_factory):
    train_run(teacher := tmp_path_factory.mktemp("teacher"), text, {"model.width": 24, "seed": 5})
    return {"train.loss": {"_target_": "examples.distillation.Distillation", "teacher": str(teacher), "weight": 0.25}}


@pytest.fixture
def keyed(text, tmp_path):
    def config(*changes, name="run"):
        defaults = {"data.path": str(text), "data.packing": False, "eval.every": 2, "train.steps": 8}
        return small(defaults, {"run.dir": str(tmp_path / name)}, *changes)

    return config


def quietly(config):
    return train(config, lambda event: None)


def records(config):
    lines = Path(config.run.dir, "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if not key.startswith(SPEED)} for line in lines]


def assert_same_curve(actual, expected):
    for got, wanted in zip(records(actual), records(expected), strict=True):
        assert got == pytest.approx(wanted, rel=1e-8)


def train_until(opened, last):
    steps = itertools.count(1)
    return run_worker(opened, CPU, lambda event: None, lambda: next(steps) >= last)["step"]


@pytest.mark.parametrize(
    ("own", "layout"),
    [
        (CONV | {"model.moe.capacity_factor": 0.75}, SPLIT | {"model.memory": "recompute", "train.micro_batch": 2}),
        (CONV, SHARDED | {"model.memory": "recompute"}),
        (CONV | {"model.custom": named("on_meta")}, SHARDED | SPLIT),
        (CONV | {"model.custom": named("frozen")}, SPLIT),
        (PLAIN, SPLIT),
        (WEIGHTED, SPLIT | {"train.micro_batch": 1}),
        (LION, SHARDED),
        (torch_optim("SGD", momentum=0.9), SHARDED | SPLIT),
        (torch_optim("NAdam"), SHARDED),
        (torch_optim("Adafactor"), SPLIT),
        ({"optim.custom": named("Trust")}, SPLIT),
        (EARLY, SPLIT),
    ],
)
def test_each_seam_gives_one_curve_across_a_change_of_layout(workers, keyed, own, layout):
    quietly(unbroken := keyed(own, name="unbroken"))
    with open_run(keyed(own, layout)) as opened:
        assert workers(2).run(train_until, opened, 5) == [5, 5]
    quietly(keyed(own))
    assert_same_curve(keyed(own), unbroken)
    assert records(unbroken)[-1]["val_loss"] < records(unbroken)[1]["val_loss"]


@pytest.mark.slow
def test_all_five_examples_train_on_two_ray_workers_and_resume_on_one(ray_cluster, keyed, distillation, monkeypatch):
    monkeypatch.chdir(ROOT)
    sums = {"data.path": None, "data.packing": True, "data.dataset": {"_target_": "examples.own_dataset.Sums"}}
    own = CONV | distillation | sums | LION | EARLY | {"checkpoint.every": 3, "checkpoint.background": False}
    quietly(unbroken := keyed(own, name="unbroken"))
    train_on_ray(config := keyed(own, ray_cluster.keys, SPLIT))
    assert_same_curve(config, unbroken)
    shutil.rmtree(checkpoint(config.run.dir, 6))  # back to step 3, after one validation
    events = []
    train_on_ray(keyed(own, ray_cluster.keys), lambda run: contextlib.nullcontext(events.append))
    assert [event.record["step"] for event in events if isinstance(event, Logged)] == [4, 5, 6]
    assert_same_curve(config, unbroken)


def test_our_own_parts_can_be_named_through_the_seams(keyed):
    ours = {"model.custom": {"_target_": "raymoe.model.decoder.Decoder"}, "train.loss": {"_target_": "raymoe.Loss"}}
    quietly(through := keyed(ours, torch_optim("AdamW", betas=[0.9, 0.95]), name="through"))
    quietly(keyed())
    for got, wanted in zip(records(through), records(keyed()), strict=True):
        assert got == pytest.approx(wanted | {"objective": wanted["loss"]}, rel=1e-8)


def first_step(config, corpus):
    """The trainer, a copy of its model, and the whole first batch. The trainer's gradients are those of that batch."""
    trainer = Trainer(config, corpus, CPU)
    twin, batches = copy.deepcopy(trainer.model), trainer.micro_batches(1)
    trainer.gradients(batches, 1)
    fields = ("inputs", "targets", "padding")
    return trainer, twin, *(torch.cat([torch.from_numpy(getattr(each, name)) for each in batches]) for name in fields)


def test_distillation_has_the_raw_gradients_of_its_formula(keyed, corpus, distillation):
    keys = {"train.micro_batch": 2, "model.moe.balance_weight": 0, "model.moe.z_weight": 0}
    config = keyed(distillation, keys)
    trainer, student, inputs, targets, padding = first_step(config, corpus)
    teacher = load_model(config.train.loss["teacher"]).model
    ours, theirs = (model(inputs, padding).logits[~padding] for model in (student, teacher))
    p, q = (theirs.detach() / 2).softmax(-1), (ours / 2).softmax(-1)
    kl, plain = (p * (p / q).log()).sum(-1).mean(), F.cross_entropy(ours, targets[~padding])
    (objective := 0.25 * 4 * kl + 0.75 * plain).backward()
    assert_close([each.grad for each in trainer.model.parameters()], [each.grad for each in student.parameters()])
    quietly(config)
    logged = records(config)[0]
    assert [logged["loss"], logged["kl"], logged["objective"]] == pytest.approx(
        [plain.item(), kl.item(), objective.item()]
    )


def test_every_call_of_a_layer_and_every_further_loss_counts_once(keyed, corpus):
    trainer, model, inputs, targets, padding = first_step(keyed(PLAIN, {"train.micro_batch": 4}), corpus)
    x = model.embedding(inputs) / 4
    y, first, _ = model.moe(x, padding)
    z, second, _ = model.moe(x + y, padding)
    real = (x + y + z)[~padding]
    further = 0.1 * real.square().sum(1).mean()
    (F.cross_entropy(model.head(real), targets[~padding]) + first + second + further).backward()
    assert_close([each.grad for each in trainer.model.parameters()], [each.grad for each in model.parameters()])


def test_a_branch_that_cond_only_probes_adds_no_loss_and_no_load(keyed):
    record = quietly(keyed(CONV, {"model.custom": named("Branching"), "train.steps": 1}))
    assert (record["layer0/dead_experts"] < 4, record["layer1/dead_experts"]) == (True, 4)


def test_an_optimizer_gets_our_groups_and_follows_our_schedule(keyed, corpus):
    config = keyed(torch_optim("SGD"), {"optim.lr": 0.5, "optim.weight_decay": 0.2, "optim.clip": None})
    stepping, rate = Trainer(config, corpus, CPU), learning_rate(config.optim, 1, 8)
    before = first_step(config, corpus)[0].model
    stepping.step()
    assert rate == 0.25
    for new, old in zip(stepping.model.parameters(), before.parameters(), strict=True):
        assert_close(new, old - rate * (old.grad + 0.2 * (old.dim() > 1) * old))


def test_with_every_norm_and_bias_frozen_the_matrices_train(keyed, corpus):
    trainer = Trainer(keyed(CONV, {"model.custom": named("frozen")}), corpus, CPU)
    before = copy.deepcopy(trainer.model)
    trainer.step()
    for new, old in zip(trainer.model.parameters(), before.parameters(), strict=True):
        assert torch.equal(new, old) == (new.dim() == 1)


def test_a_stop_on_one_worker_ends_all_and_each_hears_the_same(workers, keyed, tmp_path):
    keys = {"train.callbacks": [named("Recorder", file=str(tmp_path / "heard"), stop_at=3)], "train.log_every": 5}
    with open_run(config := keyed(keys, SPLIT, {"checkpoint.keep_best": False})) as opened:
        assert workers(2).run(train_until, opened, 99) == [3, 3]
    heard = [line.split() for line in (tmp_path / "heard0").read_text().splitlines()]
    assert (tmp_path / "heard1").read_text() == (tmp_path / "heard0").read_text()
    assert [" ".join(words[:2]) for words in heard] == [
        *("1 step", "2 step", "2 validation", "3 step", "3 validation", "3 save")
    ]
    assert [(each["step"], each["twice"]) for each in records(config)] == [(2, 4), (3, 6)]
    assert [float(words[2]) for words in heard[3:5]] == [records(config)[-1][name] for name in ("loss", "val_loss")]


def test_a_save_between_records_comes_with_its_steps_metrics(keyed, tmp_path):
    keys = {"train.steps": 3, "checkpoint.every": 1, "eval.every": 3, "train.log_every": 3}
    quietly(keyed(keys, {"train.callbacks": [named("SaveRecorder", file=str(tmp_path / "heard"))]}))
    quietly(logged := keyed(keys, {"train.log_every": 1}, name="logged"))
    assert [*map(float, (tmp_path / "heard").read_text().split())] == [each["loss"] for each in records(logged)]


def test_a_stopped_run_is_finished_until_its_callback_goes_and_can_be_forked(keyed):
    config = keyed(EARLY)
    assert quietly(config)["step"] == 6
    curve = records(config)
    assert quietly(config)["step"] == 6 and records(config) == curve
    assert quietly(keyed({"run.fork_from": config.run.dir}, name="fork"))["step"] == 8
    assert quietly(keyed())["step"] == 8


def test_a_callbacks_state_is_that_of_the_checkpoint_after_a_crash(keyed):
    def crash(event):
        if isinstance(event, Logged) and event.record["step"] == 4:
            raise Crash

    with pytest.raises(Crash):
        train(config := keyed(EARLY), crash)
    quietly(config)
    assert [each.get("validations_without_gain") for each in records(config)] == [None, 0, None, 1, None, 2]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (CONV | {"model.heads": 2}, "model.heads=2 would have no effect"),
        (CONV | {"model.stream": "coupled"}, "model.stream=coupled would have no effect"),
        (CONV | {"data.packing": True, "data.isolate_documents": True}, "takes no `documents`"),
        (CONV | {"train.compile": True, "model.memory": "recompute"}, "train.compile=true would have no effect"),
        (CONV | {"model.memory": "recompute", "model.recompute": "experts"}, "name two `branches`"),
        (CONV | {"model.custom": {"_target_": "examples.own_model.ConvMoE", "windo": 3}}, "cannot be built.*windo"),
        (CONV | {"model.custom": named("frozen", up_to_axes=9)}, "nothing to train"),
        (PLAIN | {"model.memory": "recompute"}, "needs a model that has `blocks`"),
        (PLAIN | {"model.custom": named("Plain", fault="flat")}, "must return logits of shape"),
        (PLAIN | {"model.custom": named("Plain", fault="routes pads")}, "routes its pads"),
        (
            PLAIN
            | {"model.custom": named("coupled"), "model.width": 128}
            | {"model.stream": "coupled", "model.memory": "reversible"},
            "model.memory=reversible would have no effect",
        ),
        (PLAIN | {"model.custom": named("unset"), "model.width": 128}, "Nothing initialises scale"),
        (PLAIN | {"model.custom": named("no_module"), "model.width": 128}, "must give a torch.nn.Module, not str"),
        ({"train.loss": named("Plain")}, "not a subclass of raymoe.Loss"),
        ({"train.loss": named("Faulty", fault="learns")}, "parameter scale, which would not be trained"),
        ({"train.loss": named("Faulty", fault="vector")}, "must return a scalar tensor"),
        ({"train.loss": named("Faulty", fault="our metric")}, "logs 'lr'"),
        (torch_optim("LBFGS"), "cannot step on this model's parameter groups"),
        ({"optim.custom": named("Trust", remember=1)}, "only tensors and numbers can be saved"),
        ({"optim.custom": named("Trust"), "optim.weight_decay": 0.1}, "weight_decay=0.1 would have no effect"),
        ({"train.callbacks": [named("Plain")]}, r"train.callbacks\[0\].* not a subclass of raymoe.Callback"),
        ({"train.callbacks": [named("OtherHook")]}, "`on_step_end`, which is never called. The hooks are on_step, "),
        ({"train.callbacks": [named("KeepsATensor")]}, "must be plain data"),
    ],
)
def test_what_cannot_work_is_refused_by_name_before_anything_is_saved(keyed, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        quietly(config := keyed(keys))
    assert not list(Path(config.run.dir).glob("checkpoints/*"))


def refusal(opened):
    with pytest.raises(ConfigError) as caught:
        run_worker(opened, CPU, print)
    return str(caught.value)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (torch_optim("Adafactor") | SHARDED, "needs whole matrices"),
        ({"optim.custom": named("Trust", coupled=True)} | SPLIT, "no worker has them all"),
    ],
)
def test_an_optimizer_whose_result_would_depend_on_the_layout_is_refused(workers, keyed, keys, cause):
    with open_run(keyed(keys)) as opened:
        assert all(cause in told for told in workers(2).run(refusal, opened))


def failures(config):
    findings = check_gradients(config)
    return findings.failed, " ".join(findings.causes)


@pytest.mark.parametrize("own", [CONV | {"model.memory": "recompute"}, PLAIN, WEIGHTED, "distillation"])
def test_the_gradient_check_passes_a_right_model_or_loss(workers, keyed, own, distillation):
    config = keyed(distillation if own == "distillation" else own, SPLIT)
    assert workers(2).run(failures, config) == [([], "")] * 2


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (PLAIN | {"model.custom": named("Plain", fault="detached")}, "it may detach a tensor"),
        (PLAIN | {"model.custom": named("Plain", fault="mixes rows")}, "each row must stand alone"),
        ({"train.loss": named("Faulty", fault="mean")}, "a loss must return a sum"),
        ({"train.loss": named("Faulty", fault="half backward")}, "have a wrong backward"),
    ],
)
def test_the_gradient_check_finds_a_fault_in_the_users_code(keyed, keys, cause):
    failed, causes = failures(keyed(keys))
    assert failed and cause in causes


def test_a_run_of_an_own_model_is_evaluated_sampled_and_reported_once_it_is_named_again(keyed, capsys, tmp_path):
    record, target = quietly(config := keyed(CONV)), {"model.custom._target_": "examples.own_model.ConvMoE"}
    folder, trusted = f"run.dir={config.run.dir}", "model.custom._target_=examples.own_model.ConvMoE"
    code, _, told = launch(capsys, "eval", folder)
    assert code == 2 and "never runs code that it names" in told
    assert f"{record['val_loss']:.6f}" in launch(capsys, "eval", folder, trusted)[1]
    assert launch(capsys, "report", folder, trusted, "tokens=64")[0] == 0
    code, _, told = launch(capsys, "export", folder, f"to={tmp_path / 'out'}")
    assert code == 2 and "model.custom" in told
    trained, ids = load_model(config.run.dir, changes=target), list(b"the king")
    for _ in range(4):
        ids.append(trained.model(torch.tensor([ids])).logits[0, -1].argmax().item())
    assert "".join(generate(trained, "the king", tokens=4, temperature=0)) == bytes(ids[8:]).decode(errors="replace")


def conv_gradients(expert=1, shard=False, whole=False):
    torch.manual_seed(0)
    model, inputs = ConvMoE(11, 8, 2, MoEConfig(4, 6), None).double(), torch.randint(11, (4, 5))
    names, layout = [name for name, _ in model.named_parameters()], None if whole else raymoe.Layout(expert)
    if whole:
        model(inputs).logits.sin().sum().backward()
    else:
        assert raymoe.parallelize(model, layout, shard=shard) is model
        raymoe.GradientSync(model, layout).backward(model(inputs.chunk(2)[layout.rank]).logits.sin().sum())
    grads = [each.grad.full_tensor() if hasattr(each.grad, "full_tensor") else each.grad for each in model.parameters()]
    assert [name for name, _ in model.named_parameters()] == names
    return dict(zip(names, grads, strict=True))


@pytest.mark.parametrize(("expert", "shard"), [(2, False), (2, True), (1, True)])
def test_parallelize_shards_a_whole_model_in_the_users_own_trainer(workers, expert, shard):
    expected = conv_gradients(whole=True)
    for rank, grads in enumerate(workers(2).run(conv_gradients, expert, shard)):
        own = {
            name: each.chunk(expert)[rank % expert] if "experts" in name else each for name, each in expected.items()
        }
        assert_close(grads, own, rtol=1e-10, atol=1e-12)
