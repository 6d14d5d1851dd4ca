import pytest

from benchmarks.recipes import RECIPES, recipe
from raymoe.config import Config, ConfigError
from raymoe.plan import predict, rank_layouts
from raymoe.plan.config import PlanConfig

LARGE = {
    "model.layers": 16,
    "model.width": 2048,
    "model.heads": 16,
    "model.seq_len": 4096,
    "model.vocab": 50304,
    "model.moe.experts": 64,
    "model.moe.hidden": 1024,
    "model.moe.top_k": 8,
    "train.global_batch": 256,
    "train.micro_batch": 1,
}


def large(workers, expert=1, more=()):
    return Config.from_flat(LARGE | {"cluster.workers": workers, "parallel.expert": expert} | dict(more))


@pytest.mark.parametrize("key", ["model.custom", "optim.custom"])
def test_the_users_own_model_or_optimizer_is_refused_by_name(key):
    with pytest.raises(ConfigError, match=f"^{key} cannot be planned"):
        predict(large(1, more={key: {"_target_": "mine.Thing"}}), PlanConfig())


def test_names_are_found_in_any_letter_case():
    assert PlanConfig(gpu="h200", link="eth100", node_link="PCIE5") == PlanConfig("H200", "Eth100", "PCIe5")


@pytest.mark.parametrize(
    ("key", "given", "nearest"),
    [("gpu", "H100-SXM", "H100"), ("link", "ib-400", "IB400"), ("node_link", "pci5", "PCIe5")],
)
def test_an_unknown_name_gets_the_nearest(key, given, nearest):
    with pytest.raises(ConfigError, match=f"Unknown plan.{key}={given}. Did you mean {nearest}\\?"):
        PlanConfig(**{key: given})


def test_custom_figures_replace_the_named_ones():
    figures = {"tflops": 312, "memory_gib": 80, "memory_gb_per_s": 2039, "node_link_gb_per_s": 300, "link_gb_per_s": 25}
    named = rank_layouts(large(64), PlanConfig("A100", "IB200"))
    assert rank_layouts(large(64), PlanConfig("H200", **figures)) == named
    assert rank_layouts(large(64), PlanConfig("H200")) != named


@pytest.mark.parametrize(("precision", "tflops"), [("auto", 989), ("fp32", 67)])
def test_compute_runs_at_the_assumed_share_of_the_precisions_peak(precision, tflops):
    plan = PlanConfig(efficiency=0.5, memory_gb_per_s=1e12)
    prediction = predict(large(1, more={"train.precision": precision}), plan)
    matrices = 16 * (4 * 2048**2 + 64 * 2048 + 8 * 3 * 2048 * 1024) + 50304 * 2048
    flops = 6 * matrices + 16 * 6 * 2048 * 4096
    assert prediction.tokens_per_s == pytest.approx(0.5 * tflops * 1e12 / flops)
    assert prediction.mfu == pytest.approx(0.5)


def test_recomputation_costs_time_but_does_not_count_as_useful_work():
    stored, rerun = (predict(large(1, more={"model.memory": mode}), PlanConfig()) for mode in ("store", "recompute"))
    assert 1.25 < rerun.time.compute / stored.time.compute < 4 / 3
    assert rerun.mfu < stored.mfu


@pytest.mark.parametrize(("expert", "gb_per_s"), [(8, 450), (16, 50 / (8 / 15)), (64, 50 / (56 / 63))])
def test_tokens_wait_for_the_network_only_when_their_group_spans_nodes(expert, gb_per_s):
    plan = PlanConfig(latency_us=0, bandwidth_efficiency=1)
    prediction = predict(large(64, expert, {"parallel.overlap": False}), plan)
    assert prediction.time.tokens == pytest.approx(prediction.traffic.tokens / gb_per_s / 1e9)


def test_a_ring_over_whole_nodes_shares_all_their_links():
    plan = PlanConfig(link="Eth100", latency_us=0, bandwidth_efficiency=1)
    prediction = predict(large(64, more={"parallel.overlap": False}), plan)
    assert prediction.time.sync == pytest.approx(prediction.traffic.all_reduce / (8 * 12.5e9))


def test_overlap_hides_some_of_the_traffic():
    hidden, exposed = (predict(large(64, 8, {"parallel.overlap": on}), PlanConfig()) for on in (True, False))
    assert 0 < hidden.time.tokens < exposed.time.tokens
    assert 0 < hidden.time.sync < exposed.time.sync


def test_the_first_layout_is_the_fastest_that_fits():
    ranked = rank_layouts(large(8), PlanConfig(memory_gib=40))
    fitting = [each for each in ranked if each.memory.total <= 0.85 * 40 * 2**30]
    assert ranked[0].time.total == min(each.time.total for each in fitting)
    assert ranked[0].time.total > min(each.time.total for each in ranked)


def test_less_memory_brings_recomputation():
    roomy, tight = (rank_layouts(large(8), PlanConfig(memory_gib=gib))[0] for gib in (80, 24))
    assert (roomy.config.model.memory, tight.config.model.memory) == ("store", "recompute")
    assert tight.fits


def test_recomputation_is_never_suggested_just_to_hide_traffic():
    best = rank_layouts(large(1024, more={"train.global_batch": 1024}), PlanConfig())[0]
    assert best.time.sync > 0
    assert best.config.model.memory == "store"


def test_when_nothing_fits_the_smallest_comes_first():
    ranked = rank_layouts(large(1), PlanConfig())
    assert not ranked[0].fits
    assert ranked[0].memory.total == min(each.memory.total for each in ranked)


@pytest.mark.parametrize("stream", ["single", "coupled"])
def test_no_layout_changes_the_training(stream):
    config = large(24, more={"model.stream": stream, "train.global_batch": 48})  # 3 replicas cannot be sharded
    ranked = [each.config.flat() for each in rank_layouts(config, PlanConfig())]
    changed = {key for flat in ranked for key, value in flat.items() if value != config.flat()[key]}
    assert changed - {"parallel.pipeline", "parallel.shard"} == {
        "parallel.context",
        "parallel.expert",
        "train.micro_batch",
        "model.memory",
        "model.recompute",
        "model.keep_delivered",
    }
    assert ("parallel.pipeline" in changed) == (stream == "single")
    assert any(flat["model.memory"] == "reversible" for flat in ranked) == (stream == "coupled")


def test_a_pipeline_idles_for_one_micro_batch_in_each_other_stage():
    plan, keys = PlanConfig(memory_gb_per_s=1e12, latency_us=0, node_link_gb_per_s=1e12), {"model.vocab": 2}
    whole, staged = (predict(large(size, more=keys | {"parallel.pipeline": size}), plan) for size in (1, 4))
    assert staged.time.total == pytest.approx(whole.time.total / 4 * (256 + 3) / 256, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(file.stem for file in RECIPES.glob("*.yaml")))
def test_a_recipe_fits_as_the_docs_say(name, tmp_path):
    prediction = predict(recipe(name, tmp_path), PlanConfig())
    (row,) = (line for line in (RECIPES.parents[1] / "docs/plan.md").read_text().splitlines() if f"| `{name}`" in line)
    assert prediction.fits and row.endswith(f"| {prediction.mfu:.0%} |")


def test_no_layout_keeps_spare_experts_that_it_could_not_use():
    ranked = rank_layouts(large(2, 2, {"parallel.spare_experts": 1}), PlanConfig())
    assert {(each.config.parallel.expert, each.config.parallel.spare_experts) for each in ranked} == {(1, 0), (2, 1)}
