import base64
import html
import json
import random
import re
import shutil
import struct
import zlib
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from raymoe.inference import load_model
from raymoe.inference.preferences import count_requests, favourites
from raymoe.run import history
from raymoe.run.history import History, HistoryWriter
from raymoe.run.lock import RunLock
from raymoe.run.saved import read_run
from raymoe.storage import StoragePath
from raymoe.train.loss import validation_batches
from raymoe_launch.report.charts import COLUMNS, SHADES, Line, chart, ticks
from raymoe_launch.report.metrics import CURVES, SAMPLES, Curve, read_metrics
from raymoe_launch.report.run import run_page
from raymoe_launch.sweep_folder import SweepFolder
from tests.inference.trained import launch, train_run, write_tokenizer
from tests.run.test_history import counted_reads
from tests.runs import outcome

HOSTILE = "\"'><script>alert(1)</script><u>&amp;"
TIME, BALANCE = "Where a step's time goes", "Workers' balance"
BRANCHING = {"model.moe.capacity_factor": 0.5, "model.depth.skip": 0.4, "model.layer_drop": 0.3, "data.packing": False}


class Page(HTMLParser):
    """Each element as (tag, attributes, all the text within it)."""

    def __init__(self, source):
        super().__init__()
        self.source, self.elements, self._open = source, [], []
        self.feed(source)
        assert not self._open

    def handle_starttag(self, tag, attributes):
        self.elements.append(element := (tag, dict(attributes), []))
        assert tag not in ("script", "u", "link", "a") and element[1].get("src", "data:").startswith("data:")
        assert not re.search(r"\b(nan|inf)\b", " ".join(element[1].get(name, "") for name in ("d", "points", "style")))
        if tag not in ("img", "meta"):
            self._open.append(element)

    def handle_endtag(self, tag):
        assert self._open.pop()[0] == tag

    def handle_data(self, data):
        for _, _, texts in self._open:
            texts.append(data)

    def texts(self, tag):
        return ["".join(texts) for name, _, texts in self.elements if name == tag]

    @property
    def figures(self):
        return dict(zip(self.texts("dt"), self.texts("dd"), strict=True))

    def section(self, title):
        return Page(re.search(f"<section><h2>{html.escape(title)}</h2>.*?</section>", self.source)[0])

    @property
    def rows(self):
        cells, width = self.texts("td"), len(self.texts("th"))
        return [cells[at : at + width] for at in range(0, len(cells), width)]

    def drawn(self, tag, chart=0):
        """The (step, value) points of each line or band in a chart, last first, as its axes' labels tell them."""
        figure = Page(re.findall("<figure>.*?</figure>", self.source)[chart])
        (x, steps), (y, values) = (
            np.array(
                [
                    (10 * float(re.search(r"[\d.]+", attributes["style"])[0]), float(texts[0].rstrip("%")))
                    for _, attributes, texts in figure.elements
                    if attributes.get("class") == axis
                ]
            ).T
            for axis in "xy"
        )
        marks = (each for name, each, _ in figure.elements if name == tag and "class" not in each)
        pairs = (re.findall(r"(\d+) (\d+)", each.get("d") or each["points"]) for each in marks)
        slopes, offsets = np.transpose([np.polyfit(x, steps, 1), np.polyfit(y, values, 1)])
        return [np.array(each, float) * slopes + offsets for each in pairs]

    def pictures(self):
        for attributes in (attributes for tag, attributes, _ in self.elements if tag == "img"):
            png = base64.b64decode(attributes["src"].partition(",")[2])
            width, height = struct.unpack(">II", png[16:24])
            pixels = zlib.decompressobj().decompress(png.partition(b"IDAT")[2])
            yield np.frombuffer(pixels, np.uint8).reshape(height, width + 1)[:, 1:]


def report(capsys, folder, *arguments):
    code, out, err = launch(capsys, "report", f"run.dir={folder}", *arguments)
    assert (code, out) == (0, f"{folder}/report.html\n"), err
    return Page((StoragePath(folder) / "report.html").read_bytes().decode())


@pytest.fixture(scope="module")
def finished(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train_run(folder, text, BRANCHING, {"train.steps": 8, "eval.every": 4})
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def write_metrics(folder, records):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def layer_keys(layer, shares, dropped=0.0):
    loads = {f"layer{layer}/load/expert{expert}": share for expert, share in enumerate(shares)}
    return {f"layer{layer}/drop_rate": dropped, f"layer{layer}/max_load": max(shares) * len(shares), **loads}


def test_a_runs_page_has_every_part(run, capsys):
    page, last = report(capsys, run), read_run(str(run)).records()[-1]
    assert page.figures["Validation loss"] == f"{last['val_loss']:.4f}" and page.figures["Steps"] == "8"
    assert {"Loss", "Requests dropped", "Dead experts", "Tokens that skip the MoE"} <= set(page.texts("figcaption"))
    assert [picture.shape for picture in page.pictures()] == [(4, COLUMNS)] * 2
    assert page.texts("kbd") and set(page.texts("kbd")) <= set("thekingrdsoasailp␣↵")
    parts = [row[0] for row in page.section(TIME).rows]
    assert parts == ["Data", "Forward", "Backward", "Update", "Other", "Validation", "Saving", *parts[-2:]]
    assert BALANCE not in page.texts("h2") and not any("_s" in caption for caption in page.texts("figcaption"))


def test_the_metrics_have_the_curves_of_whole_records_and_skip_a_cut_line(run):
    content, records = (run / "metrics.jsonl").read_bytes(), read_run(str(run)).records()
    last = content.splitlines()[-1]
    for cut in range(0, len(last) - 1, 7):
        (run / "metrics.jsonl").write_bytes(content + b"\n" + last[:cut])
        metrics = read_metrics(History(run))
        assert [sample["step"] for sample in metrics.samples] == [record["step"] for record in records]
        for name in CURVES:
            assert list(zip(*metrics.curves[name], strict=True)) == [(r["step"], r[name]) for r in records if name in r]


def test_above_2048_experts_the_loads_are_lists_and_the_page_draws_them(text, tmp_path, capsys):
    keys = {"model.moe.experts": 1025, "model.moe.hidden": 2, "train.steps": 1, "eval.sequences": 1}
    compact = train_run(tmp_path / "a", text, keys)
    named = train_run(tmp_path / "b", text, keys, {"model.layers": 1})  # whose first layer has the same weights
    assert not [name for name in compact if "/expert" in name] and "layer0/load" not in named
    percents = [102_500 * named[f"layer0/load/expert{expert}"] for expert in range(1025)]
    assert sum(compact["layer0/load"]) == pytest.approx(sum(percents), rel=0.01)
    for layer in (0, 1):
        loads = compact[f"layer{layer}/load"]
        assert (max(loads), loads.count(0)) == (
            round(100 * compact[f"layer{layer}/max_load"]),
            compact[f"layer{layer}/dead_experts"],
        )
    page = report(capsys, tmp_path / "a", "tokens=0")
    assert (
        page.figures["Dead experts"] == f"{compact['layer0/dead_experts'] + compact['layer1/dead_experts']:,} of 2,050"
    )
    assert [len(picture) for picture in page.pictures()] == [1025] * 2


def test_a_run_whose_loads_became_lists_midway_has_one_map(run, capsys):
    shares, percents = layer_keys(0, [0.5, 0.5, 0, 0]), {"layer0/drop_rate": 0, "layer0/load": [200, 200, 0, 0]}
    write_metrics(run, ({"step": step} | (shares if step < 60 else percents) for step in range(1, 121)))
    (picture,) = report(capsys, run, "tokens=0").pictures()
    assert (picture.T == [18, 18, SHADES, SHADES]).all()


def test_loads_drops_and_dead_experts_are_those_of_the_metrics(run, capsys):
    even, collapsed = [0.25] * 4, [0.49, 0.5, 0, 0.01]
    write_metrics(
        run,
        (
            {"step": step} | layer_keys(0, even, 0.1) | layer_keys(1, collapsed if step > 60 else even, step / 1000)
            for step in range(1, 121)
        ),
    )
    page = report(capsys, run, "tokens=0")
    assert (page.figures["Dead experts"], page.figures["Requests dropped"]) == ("1 of 8", "10.7%")
    assert page.texts("td")[6:12] == ["1", "11.4%", "2.00", "0.00", "2", "3"]
    first, second = page.pictures()
    assert (first == SHADES // 2).all() and (second[:, :60] == SHADES // 2).all()
    assert (second[:, 60:].T == [18, 18, SHADES, SHADES]).all()  # twice an even share is 3/4 of the way up


def test_a_users_model_has_the_layers_and_experts_of_its_metrics_and_extra_metrics_are_drawn(run, capsys):
    record = json.loads((run / "run.json").read_text())
    record["config"]["model.custom"] = {"_target_": "absent.Model"}
    (run / "run.json").write_text(json.dumps(record))
    layers = layer_keys(3, [0.5, 0.5, 0]) | layer_keys(10, [0.2] * 5)
    after = {"val_loss": 1.5, "layer_norm": 7, "layer3/mine": 1, HOSTILE: None}
    write_metrics(run, ({"step": step, "loss": 2, "kl": 0.1} | layers | after for step in range(1, 9)))
    page = report(capsys, run)
    assert (page.figures["Validation loss"], page.figures["Dead experts"]) == ("1.5000", "1 of 8")
    assert [len(picture) for picture in page.pictures()] == [3, 5]
    assert {"Layer 3", "Layer 10", "kl", "layer_norm", HOSTILE} <= set(page.texts("figcaption"))
    assert page.texts("p")[0].startswith("absent.Model · ") and "Parameters" not in page.figures


def test_a_validation_loss_of_an_earlier_step_says_so(run, capsys):
    write_metrics(run, [{"step": 4, "val_loss": 3}, {"step": 5, "loss": 2}])
    assert report(capsys, run, "tokens=0").figures["Validation loss at 4"] == "3.0000"


def test_a_forks_page_shows_no_step_before_its_own(run, capsys):
    loads = enumerate([[0.25] * 4] * 60 + [[0.5, 0.5, 0, 0]] * 60, 100_001)
    write_metrics(run, ({"step": step, "loss": 2} | layer_keys(0, shares) for step, shares in loads))
    page = report(capsys, run, "tokens=0")
    assert (next(page.pictures())[0] == [SHADES // 2] * 60 + [18] * 60).all()
    steps = {"".join(texts) for _, attributes, texts in page.elements if attributes.get("class") == "x"}
    assert steps == {"100k", "100.05k", "100.1k"}


def test_requests_are_counted_under_the_token_that_made_them(finished):
    trained = load_model(str(finished))
    requests = count_requests(trained, 4 * 16)
    expected = {layer: np.zeros_like(counts) for layer, counts in requests.counts.items()}
    for batch in validation_batches(trained.held_out(), 4, 1):  # a prefix's load, less that of the one before
        before = dict.fromkeys(expected, 0)
        for end in range(1, batch.counts[0] + 1):
            for layer, stats in outcome(trained.model, torch.from_numpy(batch.inputs[:, :end])).stats.items():
                expected[layer][requests.ids.searchsorted(batch.inputs[0, end - 1])] += (
                    stats.load - before[layer]
                ).numpy()
                before[layer] = stats.load
    assert 0 < expected[1].sum() < 2 * requests.tokens  # the depth gate skips some
    np.testing.assert_equal(requests.counts, expected)


def test_an_expert_prefers_loyal_tokens_to_common_ones_and_to_flukes():
    counts = np.array([[5000, 5000], [90, 10], [1, 0], [0, 40], [700, 300], [300, 700]])
    assert favourites(counts, top_k=1, limit=3) == [[(1, 90, 100), (4, 700, 1000)], [(3, 40, 40), (5, 700, 1000)]]


def test_text_from_the_corpus_and_from_paths_stays_text(tmp_path, capsys):
    words, rng = [HOSTILE, "a\x00\x1b\u202e", "b\t\r\n"], random.Random(0)
    corpus = tmp_path / "<u>&.jsonl"
    corpus.write_text("".join(json.dumps({"text": " ".join(rng.choices(words, k=30))}) + "\n" for _ in range(200)))
    changes = {"data.tokenizer": str(write_tokenizer(tmp_path / "pieces", words)), "wandb.name": HOSTILE}
    train_run(tmp_path / '<u>"run', corpus, changes)
    page = report(capsys, tmp_path / '<u>"run')
    assert {f"␣{HOSTILE}", "␣a\\x00\\x1b\\u202e", "␣b⇥\\r↵"} <= set(page.texts("kbd"))
    assert page.texts("h1") == ['<u>"run'] and {HOSTILE, str(corpus)} <= set(page.texts("code"))


def test_a_dense_model_has_curves_and_no_routing(text, tmp_path, capsys):
    train_run(tmp_path, text, {"model.dense_layers": 2})
    page = report(capsys, tmp_path)
    assert "Loss" in page.texts("figcaption") and "Dead experts" not in page.source and not page.texts("kbd")


@pytest.mark.parametrize("steps", [0, 1, 300])
def test_an_unfinished_run_with_no_checkpoint_and_values_that_are_not_finite(run, steps, capsys):
    shutil.rmtree(run / "checkpoints")
    records = ({"step": step, "loss": None if step % 2 else 1e307, "grad_norm": None} for step in range(1, steps + 1))
    write_metrics(run, records)
    page = report(capsys, run)
    assert page.figures["Steps so far, of 8"] == str(steps) and "Left out" in page.source
    assert page.figures["Training loss"] == {0: "none yet", 1: "not finite", 300: "1e+307"}[steps]
    assert ("150 not finite" in page.source) == (steps == 300)


def test_any_values_are_drawn_within_the_plot_and_a_lone_spike_shows():
    rng = np.random.default_rng(0)
    for _ in range(60):
        count, scale = rng.choice([1, 2, 50, 999]), 10.0 ** rng.integers(-320, 305)
        values = scale * rng.choice([0, 1]) + scale * rng.choice([0, 1e-15, 1]) * rng.normal(size=count)
        page = Page(chart("", [Line("", Curve(np.arange(1, count + 1), values))]))
        drawn = " ".join(attributes.get("d", attributes.get("points", "")) for _, attributes, _ in page.elements)
        assert all(0 <= int(number) <= 1000 for number in re.findall(r"-?\d+", drawn))
    spike = Curve(np.arange(100_000), np.where(np.arange(100_000) == 777, 10.0, 2.0))
    (band,) = (attributes for tag, attributes, _ in Page(chart("", [Line("", spike)])).elements if tag == "polygon")
    assert ticks(2, 10) == [2, 4, 6, 8, 10] and set(band["points"].split()[1::2]) == {"0", "1000"}


@pytest.mark.slow
def test_a_long_run_of_a_large_model_is_hardly_read_and_gives_a_small_page(finished, tmp_path, monkeypatch):
    rng, count = np.random.default_rng(0), 6000
    layers = {f"layer{layer}/load": rng.integers(0, 200, 256).tolist() for layer in range(16)}
    monkeypatch.setattr(history, "INDEX_FROM", 2**20)
    writer = HistoryWriter(RunLock(StoragePath(tmp_path)))
    for step in range(1, count + 1):
        writer.append({"step": step, "loss": step / 2} | layers | {"val_loss": 3})
    with counted_reads() as reads:
        metrics = read_metrics(History(tmp_path))
    assert sum(reads) < (tmp_path / "metrics.jsonl").stat().st_size / 5 and len(metrics.samples) == SAMPLES
    assert metrics.step == count and metrics.curves["loss"].values.tolist() == [
        step / 2 for step in range(1, count + 1)
    ]
    page = Page("".join(run_page("", read_run(str(finished)), metrics, "")))
    assert len(list(page.pictures())) == 16 and len(page.source) < 300_000


def speed_keys(step, step_s, routes=(), waits=(), **parts):
    record = {"step": step, "step_s": step_s, "tokens_per_s": 1 / step_s}
    for rank, (share, wait) in enumerate(zip(routes, waits, strict=True)):
        record |= {f"worker{rank}/token_share": share, f"worker{rank}/wait_s": wait}
    return record | {f"{'pause' if name == 'validation' else 'step'}_s/{name}": each for name, each in parts.items()}


def test_times_and_shares_are_means_over_the_steps_on_the_newest_layout_after_its_first_record(run, capsys):
    records = [
        speed_keys(10, 70, [0.25] * 4, [9] * 4, forward=61, all_to_all=9, validation=0),
        speed_keys(20, 50, [0.9, 0.1], [7, 7], forward=43, all_to_all=7, validation=0),
        speed_keys(50, 0.4, [0.7, 0.3], [0, 0.2], forward=0.3, all_to_all=0.1, pipeline=0, validation=0),
        speed_keys(60, 0.8, [0.5, 0.5], [0.2, 0.4], forward=0.5, all_to_all=0.3, pipeline=0, validation=2),
    ]
    write_metrics(run, records)
    page = report(capsys, run, "tokens=0")
    assert [row[:3] for row in page.section(TIME).rows] == [
        ["Forward", "350 ms", "35.0%"],  # (30 * 0.3 + 10 * 0.5) / 40
        ["Waiting for all-to-all", "150 ms", "15.0%"],
        ["Validation", "500 ms", "50.0%"],
        ["In all", "1 s", ""],
    ]
    assert page.section(TIME).texts("p")[0].startswith("Means over steps 21 to 60 and 2 workers.")
    balance = page.section(BALANCE)
    assert balance.rows == [["0", "65.0%", "50 ms", "10.0%", ""], ["1", "35.0%", "250 ms", "50.0%", ""]]
    np.testing.assert_allclose(balance.drawn("path", 1)[0], [(20, 14), (50, 50), (60, 50)], atol=0.1)


def test_an_older_releases_run_has_its_workers_and_gains_the_parts_once_it_is_resumed(run, capsys):
    old = [speed_keys(step, 1, [0.5, 0.5], [0.1, 0.3]) for step in (1, 2, 3)]
    write_metrics(run, old)
    page = report(capsys, run, "tokens=0")
    assert "did not log" in page.source and [row[3] for row in page.section(BALANCE).rows] == ["10.0%", "30.0%"]
    write_metrics(run, [*old, speed_keys(4, 2, [0.5, 0.5], [0, 0], forward=2)])
    time = report(capsys, run, "tokens=0").section(TIME)
    assert time.rows[0][:3] == ["Forward", "2 s", "100.0%"] and "steps 4 to 4" in time.source


def test_of_many_workers_those_are_listed_that_wait_least_and_most_with_their_stages(run, capsys):
    record = json.loads((run / "run.json").read_text())
    record["config"] |= {"parallel.pipeline": 2, "cluster.workers": 2}
    (run / "run.json").write_text(json.dumps(record))
    waits = np.roll(np.arange(64) / 100, 36).tolist()
    write_metrics(run, [speed_keys(1, 1, [0] * 64, waits)])  # a dense model computes no routes
    balance = report(capsys, run, "tokens=0").section(BALANCE)
    assert [row[:3] for row in balance.rows[7:9]] == [["35", "1", "630 ms"], ["36", "1", "0 s"]]
    assert [int(row[0]) for row in balance.rows] == list(range(28, 44)) and "Routes" not in balance.source
    assert [row[1] for row in balance.rows] == ["0"] * 4 + ["1"] * 12
    assert [line[0, 1] for line in balance.drawn("path")] == pytest.approx([0, 31.5, 63], abs=0.1)


def write_sweep(folder, finished, trials):
    """Each trial is its overrides, its status, and its validation loss at every tenth step."""
    sweep, record = SweepFolder(RunLock(StoragePath(folder)), {}), json.loads((finished / "run.json").read_text())
    for overrides, status, losses, *length in trials:
        trial = sweep.claim({key: str(value) for key, value in overrides.items()}, None)
        trial.status, trial.error = status, "Traceback\n  at length\nIt diverged." if status == "failed" else None
        if losses:
            (folder / trial.folder).mkdir()
            record["config"]["train.steps"] = length[0] if length else 30
            (folder / trial.folder / "run.json").write_text(json.dumps(record))
            records = [{"step": 10 * at, "val_loss": loss} for at, loss in enumerate(losses, 1)]
            write_metrics(folder / trial.folder, records)
            trial.step, trial.val_loss = (0, None) if status == "running" else (10 * len(losses), losses[-1])
    sweep.save()


def test_settings_are_ranked_and_drawn_by_the_mean_of_their_finished_seeds(finished, tmp_path, capsys):
    trials = [
        ({"optim.lr": 0.1, "seed": 0}, "finished", [5, 4, 1]),  # the best trial, but not of the best setting
        ({"optim.lr": 0.1, "seed": 1}, "finished", [5, 5, 5]),
        ({"optim.lr": 0.2, "seed": 0}, "finished", [4, 3, 2]),
        ({"optim.lr": 0.2, "seed": 1}, "finished", [5, 3, 2]),
        ({"optim.lr": 0.2, "seed": 2}, "finished", [3, 3.5]),  # which a callback stopped
        ({"optim.lr": 0.2, "seed": 3}, "failed", [0.5, None]),
        ({"optim.lr": 0.2, "seed": 4}, "stopped", [0.5]),
        ({"optim.lr": 0.2, "seed": 5}, "finished", [5, 5, 5, 4], 40),  # of another command
        ({"optim.lr": 0.3, "seed": 0}, "running", [2, 1]),
        ({"optim.lr": 0.3, "seed": 1}, "running", []),
        ({"optim.lr": HOSTILE, "seed": 0}, "failed", []),
    ]
    write_sweep(tmp_path, finished, trials)
    page = report(capsys, tmp_path, "tokens=0")
    assert page.section("Over the seeds").rows == [
        ["1", "2.5000", "0.8660", "0.2", "30", "3 finished, 1 stopped, 1 failed", "2.0000", "3.5000"],
        ["2", "3.0000", "2.8284", "0.1", "-", "2 finished", "1.0000", "5.0000"],
        ["3", "4.0000", "-", "0.2", "40", "1 finished", "4.0000", "4.0000"],
        ["-", "-", "-", "0.3", "-", "2 running", "-", "-"],
        ["-", "-", "-", HOSTILE, "-", "1 failed", "-", "-"],
    ]
    curves = page.section("Curves")
    names = ["1. optim.lr=0.2 train.steps=30", "2. optim.lr=0.1", "3. optim.lr=0.2 train.steps=40"]
    assert curves.texts("span")[:4] == [*names, "optim.lr=0.3 (running)"]
    np.testing.assert_allclose(curves.drawn("path")[-1], [(10, 4), (20, 9.5 / 3)], atol=0.04)
    np.testing.assert_allclose(curves.drawn("polygon")[-1], [(10, 3), (20, 3), (20, 3.5), (10, 5)], atol=0.04)
    np.testing.assert_allclose(curves.drawn("polygon", 1)[0], [(30, 1), (30, 5)], atol=0.04)
    assert page.texts("h1")[1] == "Best seed of the best setting: optim.lr=0.2 seed=0 train.steps=30"
    rows = {tuple(row[2:4]): row[4:6] for row in page.section("Trials").rows}
    assert rows["0.3", "0"] == ["20", "running"] and rows["0.2", "3"] == ["20", "failedTraceback ... It diverged."]


def test_of_a_search_every_trial_is_listed_and_the_best_are_drawn_under_short_names(finished, tmp_path, capsys):
    rates = (10 ** np.random.default_rng(0).uniform(-6, -2, 40)).tolist()
    write_sweep(tmp_path, finished, [({"optim.lr": rate}, "finished", [3, 1 + rate]) for rate in rates])
    page = report(capsys, tmp_path, "tokens=0")
    assert [float(row[2]) for row in page.section("Trials").rows] == pytest.approx(sorted(rates), rel=0.005)
    assert all(f'title="{rate}"' in page.source for rate in rates)
    names = [f"{rank}. optim.lr={rate:.3g}" for rank, rate in enumerate(sorted(rates)[:8], 1)]
    assert page.section("Curves").texts("span")[:8] == names and len(page.drawn("path")) == 8


def test_a_sweeps_page_ranks_its_trials_and_overlays_their_curves(text, tmp_path, capsys):
    sweep, losses = SweepFolder(RunLock(StoragePath(tmp_path)), {}), {}
    for rate in (0.0001, 0.02):
        trial = sweep.claim({"optim.lr": str(rate)}, None)
        last = train_run(tmp_path / trial.folder, text, {"optim.lr": rate})
        trial.status, trial.step, trial.val_loss, losses[rate] = "finished", 4, last["val_loss"], last["val_loss"]
    failed = sweep.claim({"optim.lr": HOSTILE}, None)
    failed.status, failed.error = "failed", HOSTILE
    sweep.save()
    page = report(capsys, tmp_path)
    assert [row[:5] for row in page.section("Trials").rows] == [
        ["1", f"{losses[0.02]:.4f}", "0.02", "4", "finished"],
        ["2", f"{losses[0.0001]:.4f}", "0.0001", "4", "finished"],
        ["-", "-", HOSTILE, "-", "failed" + HOSTILE],
    ]
    assert page.texts("svg")[:4] == ["2. optim.lr=0.00011. optim.lr=0.02"] * 4 and "Over the seeds" not in page.source
    assert page.texts("h1")[1] == "Best trial: optim.lr=0.02" and page.texts("kbd")
