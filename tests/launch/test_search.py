"""Hydra's real sweepers, with a formula in place of training."""

import importlib.util
import math

import pytest
import yaml
from hydra.core.config_store import ConfigStore

from raymoe.config import ConfigError
from raymoe_launch.search import Search, swept_values
from raymoe_launch.sweep import sweep_dir_of

OPTUNA = ["hydra/sweeper=optuna", "optim.lr=tag(log,interval(1e-4,1e-2))"]


@pytest.fixture(autouse=True)
def _writes_nothing_here(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(here := tmp_path_factory.mktemp("here"))
    yield
    assert list(here.iterdir()) == []


def trials(search, loss=lambda values: 1.0):
    seen = []

    def run_batch(batch):
        seen.extend(batch)
        return [loss(swept_values(swept)) for swept in batch]

    return seen, search.run(run_batch)


def test_a_grid_covers_lists_ranges_choices_and_presets():
    search = Search(["model=tiny,dense", "train.steps=choice(1e2,200)", "seed=range(2)", "optim.lr=7"])
    every, _ = trials(search)
    assert [tuple(swept_values(swept).values()) for swept in every] == [
        (model, seed, steps) for model in ("tiny", "dense") for steps in ("100", "200") for seed in ("0", "1")
    ]
    last = search.config(every[-1])
    assert (search.trials, last.model.moe_layers, last.train.steps, last.seed, last.optim.lr) == (8, 0, 200, 1, 7)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("007,données (1)/*.txt", ["007", "données (1)/*.txt"]),
        ("'a,b',it's, c", ["a,b", "it's", "c"]),
        ("null,${oc.select:absent,x}/y", [None, "x/y"]),
        ("choice(a\\ b,'c,d')", ["a b", "c,d"]),
    ],
)
def test_commas_separate_text_which_is_otherwise_taken_as_typed(typed, meant):
    search = Search([f"data.path={typed}", "run.dir=one, only"])
    configs = [search.config(swept) for swept in trials(search)[0]]
    assert [(config.data.path, config.run.dir) for config in configs] == [(path, "one, only") for path in meant]


def test_lists_and_a_mappings_inner_keys_are_swept_too():
    router = ["model.moe.router._target_=pkg.Class", "model.moe.router.size=1,2"]
    search = Search(["data.sources=[{path:a}],[{path:a},{path:b,weight:2}]", *router])
    last = search.config(trials(search)[0][-1])
    assert (search.trials, last.data.sources) == (4, [{"path": "a"}, {"path": "b", "weight": 2}])
    assert last.model.moe.router == {"_target_": "pkg.Class", "size": 2}


@pytest.mark.parametrize("opening", ["", "defaults: [raymoe, _self_]\n"])
def test_a_users_file_may_hold_the_grid_and_the_command_line_wins(tmp_path, opening):
    (tmp_path / "model").mkdir()
    for layers in (2, 3):
        (tmp_path / "model" / f"my{layers}.yaml").write_text(f"layers: {layers}")
    params = "      model: glob(my*)\n      model.memory: store, recompute\n      optim.lr: 1e-3,3e-3\n"
    (tmp_path / "study.yaml").write_text(f"{opening}seed: 4\nhydra:\n  sweeper:\n    params:\n{params}")
    search = Search(["optim.lr=0.5"], tmp_path, "study")
    configs = [search.config(swept) for swept in trials(search)[0]]
    assert [(each.model.layers, each.model.memory, each.optim.lr, each.seed) for each in configs] == [
        (layers, memory, 0.5, 4) for layers in (2, 3) for memory in ("store", "recompute")
    ]


def test_the_time_is_read_once_and_other_references_for_each_trial():
    search = Search(["seed=1,2", "wandb.group=${now:%f}", "wandb.project=p${seed}"])
    named = [search.config(swept).wandb for swept in trials(search)[0]]
    group = search.values["wandb.group"]
    assert [(each.group, each.project) for each in named] == [(group, "p1"), (group, "p2")]


def test_the_default_folder_survives_a_new_value_and_not_a_new_experiment():
    def place(*overrides):
        return sweep_dir_of(Search(overrides))

    first = place("seed=1,2", "optim.lr=1,2")
    assert first == place("optim.lr=3,1,2", "seed=1,2", "train.log_every=1")
    assert len({first, place("seed=1,2"), place("seed=1,2", "optim.lr=1,2", "model.layers=7")}) == 3


@pytest.mark.slow
def test_optuna_finds_a_minimum_beside_failures_and_asks_for_the_same_trials_again(capfd):
    def loss(values):
        rate = float(values["optim.lr"])
        return math.inf if rate > 2e-3 else math.log10(rate / 5e-4) ** 2

    few, _ = trials(Search([*OPTUNA, "hydra.sweeper.n_trials=13"]), loss)
    many, results = trials(Search([*OPTUNA, "hydra.sweeper.n_trials=40"]), loss)
    losses = [loss(swept_values(swept)) for swept in many]
    assert (len(many), many[:13]) == (40, few)
    assert losses[:10].count(math.inf) > 2 * losses[-10:].count(math.inf)
    best = yaml.safe_load(results)
    assert best["best_value"] == min(losses)
    assert best["best_params"]["optim.lr"] == pytest.approx(5e-4, rel=0.1)
    assert capfd.readouterr() == ("", "")


def test_the_shipped_search_gives_valid_trials_even_if_all_fail():
    search = Search(["sweep=optuna", "hydra.sweeper.n_trials=3", "optim.weight_decay=0", "model=tiny,dense"])
    configs = [search.config(swept) for swept in trials(search, lambda _: math.inf)[0]]
    assert search.keys == ["model", "optim.lr", "optim.warmup"]
    assert len({each.optim.lr for each in configs if 1e-4 < each.optim.lr < 1e-2 and not each.optim.weight_decay}) == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hydra.sweeper.n_jobs=-1", "n_jobs=-1 must be at least 1"),
        ("hydra.sweeper.n_trials=1001", "more than 1,000 trials"),
        ("hydra.sweeper.n_trails=3", "n_trails"),
        ("hydra.sweeper.direction=maximize", "must be minimize"),
        ("hydra.sweeper.storage=sqlite:///study.db", "the sweep's folder keeps the study"),
        ("optim.lr=1", "nothing to search"),
        ("optim.lr=tag(log,interval(0,1))", "Optuna cannot search optim.lr"),
    ],
)
def test_a_study_that_cannot_work_is_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        trials(Search([*OPTUNA, override]))


def test_without_the_sweeper_the_message_says_what_to_install(monkeypatch):
    store = ConfigStore.instance().repo["hydra"]["sweeper"]
    Search(OPTUNA)  # Hydra looks for its plugins once
    monkeypatch.delitem(store, "optuna.yaml")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    for overrides in (OPTUNA, ["sweep=optuna"]):
        with pytest.raises(ConfigError, match="pip install 'hydra-optuna-sweeper"):
            Search(overrides)
