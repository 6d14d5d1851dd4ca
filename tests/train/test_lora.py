"""LoRA and freezing, from the keys to the exports."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.families import lora_round_trip, tensors_in
from benchmarks.tiny_families import publish as publish_family
from raymoe.config import Config, ConfigError
from raymoe.data import prepare_corpus
from raymoe.hf.published import architecture_of
from raymoe.inference import load_model
from raymoe.plan import PlanConfig, predict
from raymoe.run.derived_keys import derive_keys
from raymoe.run.folder import open_run
from raymoe.run.keys import resolve_auto
from raymoe.run.saved import read_run
from raymoe.testing import check_gradients
from raymoe.train.trainer import Trainer
from tests.hf.published import publish, theirs, word_tokenizer
from tests.hf.test_training import BRIEF, SPLIT, run, train_until
from tests.inference.trained import launch
from tests.runs import CPU, small
from tests.whole_runs import curve, flip_a_bit, notices, saved_tensors

LORA = {"lora.rank": 3}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """All in bf16. Our decoder holds the first two."""
    folder = tmp_path_factory.mktemp("sources")
    found = {family: publish(folder / family, family, torch.bfloat16) for family in ("qwen3_moe", "llama")}
    return found | {each: publish_family(folder / each, each, torch.bfloat16) for each in ("gpt_oss", "deepseek_v3")}


@pytest.fixture
def keyed(sources, text, tmp_path):
    def config(source, *changes, name="run"):
        keys = BRIEF | {"data.path": str(text), "run.dir": str(tmp_path / name)}
        keys |= {"model.init_from": str(sources.get(source, source))} if source else {}
        return Config.from_flat(derive_keys(keys | dict(pair for each in changes for pair in each.items())))

    return config


def trainer_of(config, tmp_path):
    config = resolve_auto(config, None)
    return Trainer(config, prepare_corpus(config.data, tmp_path / "tokens"), CPU)


def learning(model):
    return {name for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"lora.targets": ["qkv", "w_out"], "lora.alpha": 1.5}),
        ("llama", {"model.dense_layers": 2}),
        ("gpt_oss", {"lora.targets": ["v_proj", "*.1.mlp.experts.gate_up_proj"]}),
    ],
)
def test_the_merged_export_and_the_adapter_in_peft_give_the_trained_logits(source, keys, sources, tmp_path):
    assert lora_round_trip(sources[source], tmp_path, keys) <= 1e-5


@pytest.mark.parametrize("source", ["qwen3_moe", "gpt_oss"])
def test_only_the_factors_train_and_no_step_makes_a_tensor_of_the_experts_size(source, keyed, tmp_path):
    trainer = trainer_of(keyed(source, LORA, {"model.seq_len": 2, "train.global_batch": 1}), tmp_path)
    wide = trainer_of(keyed(source, {"model.seq_len": 2, "train.global_batch": 1}), tmp_path)
    stacks = [each for name, each in trainer.model.named_parameters() if each.dim() == 3 and "lora" not in name]
    assert {each.dtype for each in stacks} == {torch.bfloat16} and trainer.config.train.frozen_precision == "bf16"
    made = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not func.is_view:
                made.add(tuple(sorted(result.shape)))
            return result

    with Noting():
        first = trainer.step()
    assert made and made.isdisjoint(tuple(sorted(each.shape)) for each in stacks)
    assert_close(first.losses[0], wide.step().losses[0])  # the model starts as it was, and bf16 lost nothing
    moments = {name.partition(".")[2] for name in trainer.tensors() if name.startswith("adam")}
    assert moments == learning(trainer.model) and all("_lora_" in name for name in moments)


@pytest.mark.parametrize("source", ["qwen3_moe", "deepseek_v3"])
def test_the_plan_counts_the_weights_and_moments_that_a_worker_holds(source, keyed, tmp_path):
    trainer = trainer_of(keyed(source, LORA, {"train.freeze": "*.0.*att*"}), tmp_path)
    memory = predict(trainer.config, PlanConfig()).memory
    assert memory.weights == pytest.approx(sum(each.nbytes for each in trainer.model.parameters()))
    assert memory.optimizer == sum(each.nbytes for name, each in trainer.tensors().items() if name.startswith("adam"))
    architecture = architecture_of(trainer.config.model)
    assert architecture.tuned(trainer.config).flops_per_token < architecture.sizes.flops_per_token


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "layout"),
    [
        ("qwen3_moe", SPLIT | {"model.memory": "recompute", "model.keep_delivered": True}),
        ("qwen3_moe", {"cluster.workers": 2, "parallel.shard": True}),
        ("gpt_oss", SPLIT | {"parallel.shard": True, "model.memory": "recompute"}),
    ],
)
def test_a_run_changes_its_layout_and_loses_its_source_and_stores_its_base_once(
    source, layout, sources, keyed, workers, tmp_path
):
    source = shutil.copytree(sources[source], tmp_path / "source")
    keys = LORA | {"train.precision": "fp64", "checkpoint.every": 1, "checkpoint.keep": 9, "optim.lr": 0.01}
    run(unbroken := keyed(source, keys, name="unbroken"))
    with open_run(keyed(source, keys, layout, {"train.micro_batch": 1})) as opened:
        assert workers(2).run(train_until, opened, 3) == [3, 3]
    shutil.rmtree(source)
    (base,) = (tmp_path / "run/frozen").iterdir()
    run(config := keyed(source, keys))
    for got, wanted in zip(curve(config.run.dir), curve(unbroken.run.dir), strict=True):
        assert got == pytest.approx(wanted, rel=1e-8)
    assert list((tmp_path / "run/frozen").iterdir()) == [base]
    assert all("_lora_" in name or each.dim() < 2 for name, each in saved_tensors(config.run.dir, 6).items())
    assert_close(*(load_model(each.run.dir).model.state_dict() for each in (config, unbroken)), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    "keys",
    [
        {"model.memory": "reversible", "model.stream": "coupled", "model.moe.shared": 1, "model.dense_layers": 1},
        {"model.memory": "recompute", "lora.unfrozen": "blocks.1.*router*", "lora.alpha": 1.0},
    ],
)
def test_the_gradient_check_covers_the_factors(keys):
    findings = check_gradients(small({"lora.rank": 8}, keys))
    assert not findings.failed and {"attention", "experts"} <= {group.name for group in findings.groups}


@pytest.mark.slow
def test_the_gradient_check_covers_the_factors_of_a_transformers_model_on_two_workers(keyed, workers):
    findings = workers(2).run(check_gradients, keyed("gpt_oss", LORA, SPLIT))[0]
    assert not findings.failed and {group.name for group in findings.groups} == {"attention", "experts"}


def test_an_upcycled_model_trains_its_new_weights_and_has_no_adapter(keyed, tmp_path, capsys):
    config = keyed("llama", LORA, {"model.moe.shared": 1})
    whole = {name.split(".", 2)[2] for name in learning(trainer_of(config, tmp_path).model) if "lora" not in name}
    assert whole == {"mlp.moe.router.weight", "mlp.moe.shared.up.weight", "mlp.moe.shared.out.weight"}
    run(config := keyed("llama", LORA))
    code, _, told = launch(capsys, "export", f"run.dir={config.run.dir}", f"to={tmp_path / 'out'}", "merge=false")
    assert code and "is no published model" in told


@pytest.mark.parametrize(("keys", "moves"), [(LORA, False), (LORA | {"lora.unfrozen": "*.gate.weight"}, True)])
def test_a_routing_bias_moves_only_with_its_router(keys, moves, keyed, tmp_path):
    trainer = trainer_of(keyed("deepseek_v3", keys, {"model.moe.bias_rate": 0.01}), tmp_path)
    bias = next(each for name, each in trainer.model.named_buffers() if name.endswith("correction_bias"))
    before = bias.clone()
    trainer.step()
    assert torch.equal(bias, before) != moves


@pytest.mark.parametrize("source", ["qwen3_moe", "gpt_oss"])
def test_new_tokens_grow_the_tables_which_then_train(source, sources, keyed, tmp_path, capsys):
    source = word_tokenizer(shutil.copytree(sources[source], tmp_path / "source"), 256)
    config = keyed(source, LORA, {"data.new_tokens": ["<tool>", "</tool>"]})
    model, old = trainer_of(config, tmp_path).model, theirs(source).get_input_embeddings().weight
    tables = [model.get_parameter(name) for name in sorted(learning(model)) if "lora" not in name]
    assert [len(each) for each in tables] == [258, 258]
    assert any(torch.allclose(each, torch.cat([old, old.mean(0).expand(2, -1)])) for each in tables)
    run(config)
    assert not launch(capsys, "export", f"run.dir={config.run.dir}", f"to={tmp_path / 'out'}", "precision=fp32")[0]
    ids, trained = torch.tensor([[256, 5, 257, 9]]), load_model(config.run.dir).model
    assert_close(theirs(tmp_path / "out")(ids).logits, getattr(trained, "predict", trained)(ids).logits)


def test_a_fork_adds_lora_to_what_its_parent_trained_and_rounds_none_of_it(keyed, tmp_path, capsys):
    run(parent := keyed("qwen3_moe", {"train.freeze": "*.experts.*"}, name="parent"))
    run(fork := keyed("qwen3_moe", LORA, {"run.fork_from": parent.run.dir, "train.steps": 8, "checkpoint.keep": 1}))
    before, after = (load_model(each.run.dir).model.state_dict() for each in (parent, fork))
    assert_close({name: after[name] for name in before}, before, rtol=0, atol=0, check_dtype=False)
    assert len(list((tmp_path / "run/frozen").iterdir())) == 1
    code, _, told = launch(capsys, "export", f"run.dir={fork.run.dir}", f"to={tmp_path / 'out'}", "merge=false")
    assert code and "has trained too" in told
    with pytest.raises(ConfigError, match=r"repeat them: lora\.rank=3"):
        run(keyed("qwen3_moe", {"run.fork_from": fork.run.dir, "train.steps": 9}, name="again"))


def test_an_export_keeps_untouched_tensors_and_a_damaged_base_is_noticed(sources, keyed, tmp_path, capsys):
    run(config := keyed("gpt_oss", LORA, {"lora.targets": "q_proj", "optim.lr": "auto"}))
    assert read_run(config.run.dir).config.optim.lr == 2e-4
    assert not launch(capsys, "export", f"run.dir={config.run.dir}", f"to={tmp_path / 'out'}")[0]
    before, after = tensors_in(sources["gpt_oss"]), tensors_in(tmp_path / "out")
    assert all(name.endswith("q_proj.weight") for name in before if not torch.equal(before[name], after[name]))
    flip_a_bit(next((tmp_path / "run/frozen").glob("*/*.distcp")))
    with pytest.raises(ConfigError, match=r"frozen.*cut or altered"):
        load_model(config.run.dir)


def test_a_source_that_is_wider_than_its_config_says_is_not_rounded(keyed, tmp_path):
    source = publish(tmp_path / "source", "qwen3_moe")
    written = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(written | {"dtype": "bfloat16"}))
    with open_run(keyed(source, LORA)) as opened:
        assert opened.config.train.frozen_precision == "full"


def test_lora_on_drawn_weights_gets_a_notice(keyed):
    assert "drawn at random" in notices(run(keyed(None, LORA, {"model.layers": 1, "train.steps": 1})))


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        (
            "qwen3_moe",
            LORA | {"lora.targets": ["attention", "q_proj"]},
            r"has q_proj, which matches no.*attention\.qkv",
        ),
        ("gpt_oss", LORA | {"lora.targets": "mlp"}, "has mlp, which matches no"),
        ("gpt_oss", LORA | {"lora.targets": "router"}, "has router, which matches no"),
        ("gpt_oss", LORA | {"lora.unfrozen": "*.nrom.*"}, "lora.unfrozen has .*matches no parameter"),
        ("gpt_oss", LORA | {"train.freeze": "*embed*"}, "matches no parameter that trains"),
        ("gpt_oss", {"lora.alpha": 16}, "lora.alpha has no effect"),
        ("gpt_oss", {"train.frozen_precision": "bf16"}, "has no effect without"),
        ("gpt_oss", LORA | {"model.moe.kernel": "triton"}, "has no LoRA"),
    ],
)
def test_what_cannot_take_effect_is_refused_before_a_worker_starts(source, keys, message, keyed):
    with pytest.raises(ConfigError, match=message), open_run(keyed(source, keys)):
        pass


def test_a_run_with_muon_forks_into_lora_which_leaves_nothing_to_adamw(keyed):
    run(parent := keyed(None, {"optim.algorithm": "muon"}, name="parent"))
    run(fork := keyed(None, LORA, {"optim.algorithm": "muon", "run.fork_from": parent.run.dir, "train.steps": 8}))
    assert any(each.any() for name, each in load_model(fork.run.dir).model.state_dict().items() if "lora_b" in name)


def test_no_adapter_is_written_for_a_base_that_was_rounded(keyed, tmp_path, capsys):
    source = publish(tmp_path / "source", "mixtral")
    run(config := keyed(source, LORA, {"train.frozen_precision": "bf16"}))
    code, _, told = launch(capsys, "export", f"run.dir={config.run.dir}", f"to={tmp_path / 'out'}", "merge=false")
    assert code and "was rounded" in told
