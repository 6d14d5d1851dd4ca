"""The names, arguments, keys and presets that the user docs of 1bf46f1 show."""

import functools
import importlib
import inspect
import json
import re

import pytest
import torch

import raymoe
from raymoe.config import Config, MoEConfig
from raymoe.moe.router import Decision
from raymoe.testing import check_gradients
from tests.promises.pages import composed, launch, rows

KEYS = rows("config.md", r"`([\w.]+)` \| `(.*)` \| (.*)")
CHOICES = [(key, choice) for key, _, takes in KEYS for choice in re.findall(r"`(\w+)`", takes)]
PRESETS = dict(rows("config.md", r"`(\w+=\w+)` \| (.*)"))
SIGMOID, GROUPED = {"scores": "sigmoid"}, {"groups": 4, "top_groups": 2}
LOSS_FREE = SIGMOID | {"bias_rate": 0.001, "balance_weight": 0, "z_weight": 0}
ROUTERS = {
    "softmax": {"scores": "softmax", "balance_over": "sequence"},
    "sigmoid": SIGMOID,
    "loss_free": LOSS_FREE,
    "global_batch": {"balance_over": "batch"},
    "grouped": GROUPED,
    "shared": {"shared": 1},
    "dense_first": {},
    "noisy": {"noise": 0.1},
    "by_score": {"truncate": "score", "capacity_factor": 1.25},
    "deepseek": LOSS_FREE | GROUPED | {"shared": 1, "balance_weight": 0.0001},
}


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("raymoe:MoE.forward", lambda self, x, padding=None: ...),
        ("raymoe:MoE.rebalance", lambda self, load: ...),
        ("raymoe:Router", lambda width, config: ...),
        ("raymoe:Router.logits", lambda self, tokens: ...),
        ("raymoe:Router.select", lambda self, scores: ...),
        ("raymoe:Router.rebalance", lambda self, load: ...),
        ("raymoe:Layout", lambda expert: ...),
        ("raymoe:GradientSync", lambda model, layout: ...),
        ("raymoe:clip_grad_norm", lambda model, max_norm, layout: ...),
        ("raymoe:TruncatingDispatcher", lambda requests, capacity: ...),
        ("raymoe:cond", lambda pred, true_fn=None, false_fn=None, name=None, *, check=True, group=None: ...),
        ("raymoe:gradients", lambda ys, xs, grad_ys=None, name=None: ...),
        ("raymoe:rev_block", lambda x1, x2, f, g, *, num_layers, f_side_input, g_side_input, is_training: ...),
        ("raymoe.train:train", lambda config: ...),
        ("raymoe.testing:check_gradients", lambda config, device: ...),
        ("raymoe.testing:compute_gradient", lambda f, xs, delta=None: ...),
        ("raymoe.testing:max_error", lambda analytical, numerical: ...),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_name_takes_its_arguments_in_their_order_with_their_defaults(name, shown):
    module, path = name.split(":")
    signature = inspect.signature(functools.reduce(getattr, path.split("."), importlib.import_module(module)))
    documented = inspect.signature(shown).parameters.values()
    positional = [each.name for each in documented if each.kind != each.KEYWORD_ONLY]
    assert list(signature.parameters)[: len(positional)] == positional
    signature.bind(**{each.name: None for each in documented})
    for each in documented:
        assert each.default in (each.empty, signature.parameters[each.name].default)


def test_the_layer_takes_every_argument_and_returns_its_stats():
    class Mine(raymoe.Router):
        def __init__(self, width, config, unit):
            super().__init__(width, config)
            assert isinstance(config, MoEConfig) and self.weight.shape == (config.experts, width)

    sizes = {"width": 8, "hidden": 4, "experts": 4, "top_k": 2, "capacity": 1, "group": None, "seed": 3}
    routing = {"renormalize": True, "balance_weight": 0.01, "z_weight": 0.001, "scores": "sigmoid", "bias_rate": 0.1}
    routing |= {"balance_over": "batch", "groups": 2, "top_groups": 1, "shared": 1, "noise": 0.1, "truncate": "score"}
    layer = raymoe.MoE(**sizes, **routing, router=functools.partial(Mine, unit=1), kernel="looped", overlap=False)
    padding = torch.arange(7) >= torch.tensor([[7], [3]])
    y, aux_loss, stats = layer(torch.randn(2, 7, 8), padding=padding)
    assert (y.shape, aux_loss.shape, y[padding].count_nonzero()) == ((2, 7, 8), (), 0)
    assert (stats.positions, stats.tokens, stats.load.sum(), stats.requests.shape) == (14, 10, 20, (2, 4))
    assert stats.dropped == (stats.requests - 1).clamp(min=0).sum() and stats.entropy > 0
    assert list(layer.experts.ids) == [0, 1, 2, 3]

    layout, before = raymoe.Layout(expert=1), {name: each.clone() for name, each in layer.state_dict().items()}
    assert (layout.expert_group, layout.rank, layout.workers) == (None, 0, 1)
    raymoe.GradientSync(layer, layout).backward(1000 * y.sum() + aux_loss, last=True, unused=set())
    norm = torch.nn.utils.get_total_norm([each.grad for each in layer.parameters()])
    assert float(raymoe.clip_grad_norm(layer, 1.0, layout)) == pytest.approx(norm.item())
    layer.rebalance(layout.sum(torch.tensor([9, 1, 5, 5])))
    assert any(not torch.equal(before[name], each) for name, each in layer.state_dict().items())


def test_padding_and_capacity_as_dense_tensors():
    x = torch.tensor([[[1.0], [0.0], [3.0], [4.0]]])
    mask = raymoe.embedding_to_padding(x)
    remover = raymoe.PadRemover(mask)
    assert (mask.tolist(), remover.remove(x).tolist()) == ([[0, 1, 0, 0]], [[1], [3], [4]])
    assert torch.equal(remover.restore(remover.remove(x)), x)
    dispatcher = raymoe.TruncatingDispatcher(torch.tensor([[[1.0, 0], [0, 0], [1, 1], [1, 0]]]), 2)
    assert dispatcher.dispatch(x).tolist() == [[[[1], [3]], [[3], [1]]]]
    assert dispatcher.combine(dispatcher.dispatch(x)).tolist() == [[[1], [0], [6], [0]]]
    assert dispatcher.nonpadding().tolist() == [[[1, 1], [1, 0]]]
    assert dispatcher.gates().tolist() == [[[1, 0], [0, 0], [1, 1], [0, 0]]]


def test_the_gradient_check_without_ray():
    assert importlib.import_module("raymoe.testing.reference") and issubclass(Decision, torch.nn.Module)
    assert not check_gradients(Config.from_flat({"model.moe.shared": 1}), torch.device("cpu")).failed


def test_every_key_takes_its_old_default():
    defaults = {key: text if takes == "str" or "`" in takes else json.loads(text) for key, text, takes in KEYS}
    defaults |= {key: None for key, text, _ in KEYS if text == "null"}
    assert len(defaults) == 96
    config = composed("train", *(f"{key}={text}" for key, text, _ in KEYS))
    assert {key: config[key] for key in defaults} == defaults
    assert Config.from_flat(defaults).model.moe.experts == 8


@pytest.mark.parametrize(("key", "choice"), CHOICES)
def test_a_key_takes_each_of_its_choices(key, choice):
    needed = {"model.stream": "coupled", "model.memory": "recompute", "model.moe.capacity_factor": 1.0}
    config = Config.from_flat(needed | {key: choice})
    assert functools.reduce(getattr, key.split("."), config) == choice


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.startswith("model=")])
def test_a_model_preset_has_its_size(preset):
    def counts(text):
        found = re.match(r"([\d.]+)([MB]) parameters, ([\d.]+)([MB]) active", text).groups()
        return [float(number) * {"M": 1e6, "B": 1e9}[unit] for number, unit in (found[:2], found[2:])]

    assert counts(launch("plan", preset, "cluster.device=cpu")) == pytest.approx(counts(PRESETS[preset]), rel=0.05)


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.startswith("router=")])
def test_a_router_preset_sets_its_keys(preset):
    config, keys = composed("train", preset), ROUTERS[name := preset.removeprefix("router=")]
    assert {key: config[f"model.moe.{key}"] for key in keys} == keys
    assert config["model.dense_layers"] == (name in ("dense_first", "deepseek"))


@pytest.mark.parametrize(
    ("preset", "keys"),
    [
        ("cosine", {"schedule": "cosine", "final_lr_ratio": 0.1}),
        ("finetune", {"lr": 5e-5, "weight_decay": 0}),
        ("wsd", {"schedule": "wsd", "decay_share": 0.2, "final_lr_ratio": 0}),
    ],
)
def test_an_optimizer_preset_sets_its_keys(preset, keys):
    config = composed("train", f"optim={preset}")
    assert {key: config[f"optim.{key}"] for key in keys} == keys


def test_plan_takes_its_keys_and_the_names_of_its_gpus_and_links():
    defaults = [f"{key}={text}" for key, text in rows("plan.md", r"`(plan\.\w+)` \| `(.*)`")]
    assert len(defaults) == 13  # CHANGELOG.md has the one that is no longer the default
    assert launch("plan", *defaults) == launch("plan", "plan.efficiency=0.35")
    gpus = ["A100", "H100", "H200", "B200", "L40S"]
    links = ["NVLink3", "NVLink4", "NVLink5", "PCIe4", "PCIe5", "IB200", "IB400", "IB800", "Eth25", "Eth100", "Eth400"]
    for number, gpu in enumerate([*gpus, "h100"]):
        pair = f"plan.link={links[2 * number]}", f"plan.node_link={links[2 * number - 1]}"
        assert f"one {gpu.upper()} " in launch("plan", f"plan.gpu={gpu}", *pair, "plan.link_gb_per_s=7")
