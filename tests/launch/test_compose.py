import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from raymoe.config import Config, ConfigError
from raymoe.config.sizes import sizes
from raymoe.config.yaml import to_yaml
from raymoe.hf.export_family import family_config
from raymoe_launch.cli import parse_options
from raymoe_launch.compose import PRESETS, compose
from raymoe_launch.generate import GenerateOptions
from raymoe_launch.yaml_files import find_presets


def test_the_default_presets_are_the_dataclass_defaults():
    assert compose([]) == Config()


@pytest.mark.parametrize("name", find_presets(PRESETS)["model"])
def test_a_preset_has_the_sizes_that_it_claims(name):
    size = sizes(compose([f"model={name}"]).model)
    claims = re.findall(r"([\d.]+)([MB]) (?:parameters|active)", (PRESETS / "model" / f"{name}.yaml").read_text())
    claimed = [float(number) * {"M": 1e6, "B": 1e9}[unit] for number, unit in claims]
    assert claimed == pytest.approx([float(f"{count:.2g}") for count in (size.total, size.active)])


def test_the_dense_baseline_matches_the_active_size_at_any_depth():
    dense, sparse = (sizes(compose([f"model={name}", "model.layers=7"]).model) for name in ("dense", "tiny"))
    assert dense.experts == 0
    assert dense.total == pytest.approx(sparse.active, rel=0.01)


def test_presets_combine_and_keys_win_wherever_they_stand():
    config = compose(["optim.warmup=7", "model=7b", "optim=wsd"])
    assert (config.optim.warmup, config.optim.lr, config.optim.schedule) == (7, 4e-4, "wsd")


@pytest.mark.parametrize("text", ["007", "1e3", "true", "a b/données (1), x=[ab]*.txt", "it's", "~/x", "end\\"])
def test_text_stays_as_it_was_typed(text):
    assert compose([f"data.path={text}"]).data.path == text


def test_text_can_be_null_quoted_or_interpolated_once(monkeypatch):
    monkeypatch.setenv("CORPUS", "${seed}")
    config = compose(["data.path=${oc.env:CORPUS}", "run.dir=a ${seed}", "wandb.name='x,y'", "data.cache=null"])
    assert (config.data.path, config.run.dir, config.wandb.name, config.data.cache) == ("${seed}", "a 0", "x,y", None)


def test_a_whole_number_may_be_written_as_a_float_and_null_as_none(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCH", "32")
    monkeypatch.setenv("SEED", str(2**62 + 1))
    (tmp_path / "optim").mkdir()
    (tmp_path / "optim" / "mine.yaml").write_text("warmup: 2e2\nclip: None\nlr: 1")
    overrides = ["optim=mine", "train.steps=1e3", "cluster.address=None", "train.global_batch=${oc.env:BATCH}"]
    config = compose([*overrides, "seed=${oc.env:SEED}"], tmp_path)
    values = [config.train.steps, config.optim.warmup, config.train.global_batch, config.optim.lr, config.seed]
    assert list(map(repr, values)) == ["1000", "200", "32", "1.0", str(2**62 + 1)]
    assert config.cluster.address is config.optim.clip is None


def test_a_list_and_a_mapping_survive_the_command_line_and_the_saved_config(tmp_path):
    sources = "data.sources=[{path:a.txt,weight:3},{path:'b é,.jsonl'}]"
    config = compose([sources, "model.moe.router._target_=pkg.Class", "model.moe.router.inner.size=3"])
    assert config.data.sources == [{"path": "a.txt", "weight": 3}, {"path": "b é,.jsonl"}]
    assert config.model.moe.router == {"_target_": "pkg.Class", "inner": {"size": 3}}
    saved = tmp_path / "config.yaml"
    saved.write_text(to_yaml(config))
    assert compose([], name=str(saved)) == config
    changed = compose(["model.moe.router={more:1}", "data.sources=[{path:c}]"], name=str(saved))
    assert (changed.model.moe.router, changed.data.sources) == (config.model.moe.router | {"more": 1}, [{"path": "c"}])
    assert compose(["model.moe.router=null"], name=str(saved)).model.moe.router is None


def test_a_router_preset_is_laid_over_the_models():
    moe = compose(["router=sigmoid", "model=small"]).model.moe
    assert (moe.scores, moe.experts) == ("sigmoid", 32)


def test_a_users_own_presets_and_files_compose_with_ours(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.yaml").write_text("layers: 3")
    (tmp_path / "model" / "typo.yaml").write_text("layer: 3")
    (tmp_path / "study.yaml").write_text("defaults: [raymoe, _self_, override model: mine]\nseed: 4")
    (tmp_path / "plain.yaml").write_text("seed: 5\nmodel: {width: 64}")
    assert compose(["model=mine"], tmp_path).model.layers == 3
    study, plain = compose([], tmp_path, "study"), compose(["seed=6"], name=str(tmp_path / "plain.yaml"))
    assert (study.seed, study.model.layers, plain.seed, plain.model.width) == (4, 3, 6, 64)
    with pytest.raises(ConfigError, match=r"Unknown key model\.layer\. Did you mean model\.layers"):
        compose(["model=typo"], tmp_path)


@pytest.mark.parametrize("name", ["mine.yaml", "mine.yml", "mine.YAML"])
def test_a_file_may_have_dotted_keys_and_come_from_windows(tmp_path, name):
    text = "train.steps: 7\nmodel.moe: {top_k: 1}\nmodel: {width: 64}\nrun.dir: é${train.steps}\n"
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    config = compose([], name=str(tmp_path / name))
    assert (config.train.steps, config.model.moe.top_k, config.model.width, config.run.dir) == (7, 1, 64, "é7")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("mine.yaml", b"model: small", "model is a section.*model=small"),
        ("mine.yaml", "seed: 1".encode("utf-16"), "mine.yaml is not UTF-8"),
        ("mine.yaml", b"defaults: [raymoe, _self_]\ntrain.steps: 3", "Nest the key train.steps"),
        ("mine.yaml", b"optim: {lr: [1e-3, 3e-3]}", "optim.lr=.* must be of type float"),
        ("mine.yaml", b"seed: " + b"[" * 1000 + b"]" * 1000, "nests too deeply"),
        ("mine.yaml", b"seed: " + b"9" * 5000, "seed='9+' must be of type int"),
        ("mine.yaml", b"hydra: {mode: '${seed}'}", "hydra.mode: "),
        ("mine.yaml", rb'run.dir: "runs\01"', "run.dir=.* has a NUL character"),
        ("mine.yaml", b"seed: '1e-400'", "seed=.* must be of type int"),
        ("mine.yaml", b"seed: 0x10", "seed='0x10' must be of type int"),
        ("mine.yaml", b"train: {steps: 1}\ntrain.steps: 2", "line 2: train.steps is set a second time"),
        ("mine.yaml", b"hydra: {run: {dir: out}}", "hydra.run has no effect here"),
        ("mine.yaml", b"run: {dir: !!python/object:os.system x}", "run.dir has the tag"),
        (
            "mine.yaml",
            b"0: &0 []\n" + b"".join(b"%d: &%d [*%d, *%d]\n" % (n + 1, n + 1, n, n) for n in range(40)),
            "10,000 values",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_file_that_cannot_be_used_is_named_with_the_fix(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        compose([], name=str(tmp_path / name))


@pytest.mark.parametrize("opening", ["\ufeff", "---\r\n", "\ufeff\r\n# Mine.\r\n"])
def test_a_preset_keeps_its_package_line_and_a_section_may_be_commented_out(tmp_path, opening):
    files = {
        "exp/mine.yaml": f"{opening}# @package _global_\r\nseed: 4\r\nwandb:\r\n  # name: a\r\noptim: {{clip: null}}",
        "model/mine.yaml": f"{opening}layers: 3\r\nmoe:\r\n",
        "plain.yaml": f"{opening}train:\r\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    expected = Config.from_flat({"seed": 4, "model.layers": 3, "optim.clip": None})
    assert compose(["+exp=mine", "model=mine"], tmp_path, "plain") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("mine.yaml", "# é".encode("cp1252"), "exp/mine.yaml is not UTF-8"),
        ("mine.yaml", b"seed: 1\nrun: [", "exp/mine.yaml, line 2 is not valid YAML"),
        ("mine.yaml", b"seed: 1", "must start with `# @package _global_`"),
        ("mine.YML", b"", "exp/mine.YML to end in .yaml"),
    ],
)
def test_a_preset_that_cannot_be_used_is_named_with_the_fix(tmp_path, name, content, message):
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp" / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        compose(["+exp=mine"], tmp_path)


def test_a_choice_may_be_in_any_letter_case_and_other_text_keeps_its_own(tmp_path):
    (tmp_path / "mine.yaml").write_text("optim: {schedule: WSD}\nwandb: {name: WSD}")
    expected = Config.from_flat({"optim.schedule": "wsd", "wandb.name": "WSD", "train.precision": "bf16"})
    assert compose(["train.precision=BF16"], tmp_path, "mine") == expected


def test_a_config_is_printed_whole_where_the_locale_lacks_its_letters():
    command = [sys.executable, "-m", "raymoe_launch", "train", "--cfg", "wandb.name=café 字 ✅"]
    printed = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert yaml.safe_load(printed.stdout)["wandb"]["name"] == "café 字 ✅"


def test_the_other_commands_read_values_as_train_does():
    options = parse_options(
        GenerateOptions, "generate", ["run.dir=a", "tokens=1e3", "cluster.device=CPU", "data.tokenizer=007"]
    )
    assert (options.tokens, options.changes["cluster.device"], options.changes["data.tokenizer"]) == (
        1000,
        "cpu",
        "007",
    )


def test_a_preset_on_the_command_line_wins_over_a_saved_config(tmp_path):
    saved = compose(["model=small", "router=sigmoid", "optim.lr=0.5", "seed=3"]).resolved()
    (tmp_path / "config.yaml").write_text(to_yaml(saved))
    assert compose([], tmp_path, "config") == saved
    config = compose(["optim=wsd", "optim.decay_share=0.5"], tmp_path, "config")
    wsd = {"optim.schedule": "wsd", "optim.final_lr_ratio": 0.0, "optim.decay_share": 0.5}
    assert config.flat() == saved.flat() | wsd
    config = compose(["model=tiny", "router=softmax"], tmp_path, "config")
    assert (config.model.resolved(), config.optim.lr, config.seed) == (compose([]).model.resolved(), 0.5, 3)


def test_a_key_that_refers_to_an_auto_key_gets_its_number():
    config = compose(["run.dir=lr-${optim.lr}", "optim.weight_decay=${optim.lr}", "checkpoint.keep=Auto"])
    assert (config.run.dir, config.optim.weight_decay) == ("lr-0.003", 3e-3)
    assert (config.optim.lr, config.checkpoint.keep) == ("auto", "auto")


def test_what_auto_chose_for_a_saved_config_is_chosen_again_for_other_data_groups_or_weights(tmp_path):
    (tmp_path / "config.yaml").write_text(to_yaml(compose(["data.documents=file", "data.holdout=tail"]).resolved()))
    assert compose([], tmp_path, "config").data.holdout == "tail"
    assert compose(["data.path=records.jsonl"], tmp_path, "config").data == compose(["data.path=records.jsonl"]).data
    assert compose(["router=deepseek"], tmp_path, "config").resolved().model.moe.group_scores == 2
    (tmp_path / "config.json").write_text(json.dumps(family_config(compose([]).model)))
    assert compose([f"model.init_from={tmp_path}"], tmp_path, "config").resolved().optim.lr == 5e-5


@pytest.mark.parametrize(
    ("kept", "old", "new"),
    [
        (["model=dense", "model.moe.capacity_factor=1.0"], "router=sigmoid", "router=softmax"),
        ([], "router=deepseek", "router=grouped"),
    ],
)
def test_a_preset_takes_the_place_of_the_one_that_a_saved_config_had(tmp_path, kept, old, new):
    (tmp_path / "config.yaml").write_text(to_yaml(compose([*kept, old]).resolved()))
    assert compose([new], tmp_path, "config").resolved() == compose([*kept, new]).resolved()


@pytest.mark.parametrize("opening", ["", "defaults: [raymoe, _self_]\n"])
def test_a_value_in_a_file_is_read_as_on_the_command_line(tmp_path, opening):
    text = """seed: 0100
run: {dir: 1.10}
data: {field: no, chat_date: 2025-01-31, packing: off, cache: ~}
optim: {lr: 1e-3}
train: {loss: {<<: &mine {_target_: a.B, at: 1:30, mask: 0x10, rate: 1}, rate: 1e-3, quoted: '7'}, callbacks: [*mine]}
"""
    (tmp_path / "mine.yaml").write_text(opening + text)
    mine = "_target_:a.B,at:1:30,mask:0x10"
    typed = f"""seed=0100 run.dir=1.10 data.field=no data.chat_date=2025-01-31 data.packing=off optim.lr=1e-3
    train.loss={{{mine},rate:1e-3,quoted:'7'}} train.callbacks=[{{{mine},rate:1}}]"""
    config = compose([], tmp_path, "mine")
    assert config == compose(typed.split()) and (config.seed, config.run.dir) == (100, "1.10")


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "mine.yaml", "wb") as file:
        file.truncate(10**9)
    with pytest.raises(ConfigError, match=r"mine\.yaml has 1,000,000,000 bytes, and a config at most 1,048,576"):
        compose([], tmp_path, "mine")


def test_hydras_resolver_gives_the_working_folder_and_the_presets_and_nothing_else():
    config = compose(["data.path=${hydra:runtime.cwd}/t.txt", "run.dir=${hydra:runtime.choices.model}", "model=dense"])
    assert (config.data.path, config.run.dir) == (f"{os.getcwd()}/t.txt", "dense")
    with pytest.raises(ConfigError, match=r"run.dir: .*hydra:runtime.output_dir\} has no value here"):
        compose(["run.dir=${hydra:runtime.output_dir}/run"])


def test_a_preset_on_the_command_line_wins_over_a_file_with_a_defaults_list_and_over_those_that_it_names(tmp_path):
    (tmp_path / "base.yaml").write_text("optim: {final_lr_ratio: 0.5, beta1: 0.5}")
    (tmp_path / "mine.yaml").write_text(
        "defaults: [raymoe, base, _self_, override optim: finetune]\noptim: {schedule: cosine}\nmodel: {layers: 3}"
    )
    assert compose(["optim=wsd"], tmp_path, "mine") == compose(["optim=wsd", "optim.beta1=0.5", "model.layers=3"])
    config = compose(["model=small", "model.width=64"], tmp_path, "mine")
    assert (config.model.layers, config.model.width, config.optim.lr) == (8, 64, 5e-5)


def test_a_files_grid_is_not_passed_over_in_silence(tmp_path, capsys):
    (file := tmp_path / "study.yaml").write_text("hydra: {sweeper: {params: {seed: '1,2'}}}")
    assert compose([], name=str(file)).seed == 0
    assert "hydra.sweeper.params has no effect without -m" in capsys.readouterr().err
