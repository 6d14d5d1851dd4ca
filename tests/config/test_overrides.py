"""One way to give a config: in `launch`, in `python -m raymoe.train`, in a file and from Python."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from raymoe.config import Config, ConfigError
from raymoe.config.presets import GROUPS
from raymoe.config.yaml import to_yaml
from raymoe.inference import load_model
from raymoe.run.keys import default_name, folder_of
from raymoe.train import train
from raymoe.train.__main__ import parse
from raymoe_launch.compose import PRESETS, compose
from raymoe_launch.search import Search
from raymoe_launch.yaml_files import KEYS, find_presets
from tests.inference.trained import write_tokenizer
from tests.runs import small

WORDS = r"""1 -1_000 007 1e3 .5 1. -2.5E-3 1.2.3 NULL True none a.b/c-d s3://b/k a:b '' [] {} $x
'1' "it's" 'a\'b' 'a\\' 'a\b' 'a\\\'b' a\,b a\b a\\b ['a,b',"]"] [[1,[2]],{a:[]}]"""
either = pytest.mark.parametrize("read", [parse, compose])


@pytest.mark.parametrize(
    "text",
    [*WORDS.split(), "a b", "[ 1 , a b ]", "{ a : 1, b-c: {d: e:f} }", ""],
)
def test_a_value_is_read_as_hydra_reads_it(text):
    (override,) = OverridesParser.create().parse_overrides([f"key={text}"])
    loss = parse(["train.loss._target_=a.B", f"train.loss.value={text}"]).train.loss
    assert repr(loss["value"]) == repr(override.value())


@either
def test_a_value_may_be_json_and_text_stays_as_typed(read):
    loss = {"_target_": "a.B", "names": ['é "x"\n', None], "weights": {"a.b": 1e-9}}
    config = read([f"train.loss={json.dumps(loss)}", "wandb.name=007", "data.packing=False", "optim.clip=null"])
    assert (config.train.loss, config.wandb.name, config.data.packing, config.optim.clip) == (loss, "007", False, None)


@pytest.mark.parametrize("key", Config.target_keys())
def test_own_code_is_named_alike_everywhere(key, tmp_path):
    entry, is_list = {"_target_": "a.B", "depth": 3, "betas": [0.9, 0.95]}, "list" in str(KEYS[key].type)
    value, inside = ([entry], f"{key}.0") if is_list else (entry, key)
    whole = [f"{key}={yaml.safe_dump(value, default_flow_style=True).strip()}"]
    parts = [f"{inside}._target_=a.B", f"{inside}.depth=3", f"{inside}.betas=[0.9,0.95]"]
    expected = Config.from_flat({key: value})
    assert expected.flat()[key] == value
    assert parse(whole) == parse(parts) == compose(whole) == compose(parts) == expected
    assert Config.from_flat({f"{inside}.{name}": each for name, each in entry.items()}) == expected
    for text in to_yaml(expected), f"{key}: {json.dumps(value)}", f"defaults: [raymoe, _self_]\n{to_yaml(expected)}":
        (tmp_path / "mine.yaml").write_text(text)
        assert compose([], tmp_path, "mine") == expected
        search = Search([f"{inside}.depth=3,4"], tmp_path, "mine")
        assert [search.config(point).own_code()[0].entry for point in search.grid()] == [entry, entry | {"depth": 4}]


@either
def test_a_mapping_merges_unless_it_names_other_code(read):
    first = "train.loss={_target_: a.B, alpha: 1}"
    assert read([first, "train.loss={beta: 2}"]).train.loss == {"_target_": "a.B", "alpha": 1, "beta": 2}
    assert read([first, "train.loss={_target_: c.D}"]).train.loss == {"_target_": "c.D"}
    assert read([first, "train.loss=null", "train.callbacks[0]._target_=a.B"]).train.loss is None


@either
@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.callbacks.patience=2", "is a list of 0, so it has no patience. Its first entry is train.callbacks.0"),
        ("train.callbacks.1._target_=a.B", "is a list of 0, so it has no 1"),
        ("train.loss.alpha=1", "has no _target_"),
        ("train.loss={_target_: a.B", "Cannot read the value"),
        ("train.loss={_target_: a.B,}", "Cannot read the value"),
        ("train.loss={a}", "Cannot read the value"),
        ("seed=[1]]", "Cannot read the value"),
        ("seed=1,2", "several values"),
        ("seed.x=1", "Unknown key seed.x"),
        ("model=huge", "Unknown preset model=huge"),
        ("run.dir=s3://name:secret@bucket/x", "^run.dir is a URL with keys"),
    ],
)
def test_a_mistake_is_refused_alike(read, argument, message):
    with pytest.raises(ConfigError, match=message):
        read([argument])


@pytest.mark.parametrize(
    "presets",
    [
        *({group: name} for group in GROUPS for name in find_presets(PRESETS)[group]),
        {"optim": "wsd", "router": "deepseek", "model": "shakespeare"},
        {"router": "dense_first", "model": "dense"},
    ],
    ids=str,
)
def test_presets_and_paths_give_from_python_what_they_give_on_the_command_line(presets):
    values = {"model.layers": 6, "data.path": Path("a.txt"), "optim.weight_decay": 0.0, **presets}
    arguments = [f"{name}={value}" for name, value in values.items()]
    from_python, launched = Config.from_flat(values), compose(arguments)
    assert repr(from_python) == repr(parse(arguments)) == repr(launched)
    assert folder_of(from_python) == folder_of(launched)


def test_a_whole_number_names_the_folder_of_its_float_unless_a_run_is_under_its_own_name(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    as_int, as_float = (small({"data.path": text, "train.steps": 1, "optim.clip": clip}) for clip in (2, 2.0))
    assert folder_of(as_int) == folder_of(as_float)
    older = tmp_path / "runs" / default_name(as_int.flat())
    assert str(older) != str(folder_of(as_float))
    train(as_int.with_keys({"run.dir": older}), lambda event: None)
    assert str(folder_of(as_int)) == str(folder_of(as_float)) == str(older)


def test_every_path_may_be_a_path_object(text, tmp_path):
    tokenizer = write_tokenizer(tmp_path / "pieces", ["the", "king"])
    paths = {"data.path": text, "data.tokenizer": tokenizer, "data.cache": tmp_path / "cache", "train.steps": 1}
    train(small(paths, {"run.dir": tmp_path / "a"}), lambda event: None)
    fork = {"run.dir": tmp_path / "b", "run.fork_from": tmp_path / "a", "train.steps": 2}
    train(small(paths, fork), lambda event: None)
    given = {"data.path": text, "data.tokenizer": tokenizer}
    as_text = load_model(str(tmp_path / "b"), changes={name: str(path) for name, path in given.items()})
    assert load_model(tmp_path / "b", changes=given).evaluate() == as_text.evaluate()
    loss = Config.from_flat({"train.loss": {"_target_": "a.B", "teachers": (tmp_path,)}}).train.loss
    assert loss["teachers"] == [str(tmp_path)]


def test_keys_need_no_library_and_a_preset_says_what_it_needs():
    code = "import sys; sys.modules.update(yaml=None, hydra=None, omegaconf=None); from raymoe.config import Config"
    code += "; print(Config.from_flat({'train.loss._target_': 'a.B'}).train.loss); Config.from_flat({'model': 'small'})"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ended.stdout == "{'_target_': 'a.B'}\n"
    assert "model=small is a preset, and those need PyYAML" in ended.stderr
