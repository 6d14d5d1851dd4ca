"""What `launch plan` predicts for examples/recipes, and for whole steps that others published. Nothing is timed."""

import json
from pathlib import Path

from benchmarks.result import Result, Row, Target
from benchmarks.tiny_families import default_config
from benchmarks.workloads import Options
from raymoe.config import Config
from raymoe.plan import Prediction, predict, rank_layouts
from raymoe.plan.config import PlanConfig
from raymoe_launch.compose import compose

RECIPES = Path(__file__).parents[1] / "examples" / "recipes"
# Where the published dimensions differ from the defaults of `transformers`' config class.
DIMENSIONS = {
    "qwen3-30b-a3b": ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "deepseek-v3": ("deepseek_v3", {}),
}
MIXTRAL_8X22B = (
    "model.layers=56 model.width=6144 model.heads=48 model.kv_heads=8 model.vocab=32768 model.qk_norm=none"
    " model.moe.experts=8 model.moe.top_k=2 model.moe.hidden=16384 model.seq_len=4096"
)


def recipe(name: str, folder: Path) -> Config:
    """With a config.json of the model's dimensions in place of the hub's."""
    family, dimensions = DIMENSIONS[name.rpartition("-")[0]]
    (source := folder / family).mkdir(exist_ok=True)
    (source / "config.json").write_text(json.dumps(default_config(family, **dimensions)))
    return compose([f"model.init_from={source}", "data.tokenizer=bytes"], RECIPES, name)


def run(options: Options) -> Result:
    plan, rows, behind = PlanConfig(), [], []
    for name in (f"{model}-{length}" for model in DIMENSIONS for length in ("4k", "32k")):
        config = recipe(name, options.scratch)
        given, best = predict(config, plan), rank_layouts(config, plan)[0]
        rows += [
            _row(name, given),
            *([_row(f"{name}, searched", best)] if best.config != config and best.time != given.time else []),
        ]
        behind.append(given.time.total / best.time.total)
    published = {
        "NeMo Automodel, Qwen3-30B-A3B": (recipe("qwen3-30b-a3b-4k", options.scratch), 28.0),
        "Megatron-Core, Mixtral 8x22B": (
            compose([*MIXTRAL_8X22B.split(), "cluster.workers=128", "train.global_batch=256"]),
            49.3,
        ),
        "OLMoE": (compose(["model=7b", "cluster.workers=256"]), 19.0),
    }
    beside = [
        _row(name, rank_layouts(config, plan)[0]) | {"published MFU, %": mfu}
        for name, (config, mfu) in published.items()
    ]
    targets = [
        Target("Recipes that do not fit", sum(not row["fits"] for row in rows), "at most", 0, ""),
        Target("The slowest recipe against the search's best", max(behind), "at most", 1),
    ]
    return Result(
        ["Predictions for H100s, with the default keys."], {"Recipes": rows, "Beside others": beside}, targets
    )


def _row(name: str, prediction: Prediction) -> Row:
    config, keys = prediction.config, prediction.config.flat()
    return {
        "name": name,
        "GPUs": config.cluster.workers,
        **{axis: keys[f"parallel.{axis}"] for axis in ("pipeline", "context", "expert", "shard")},
        "micro-batch": config.micro_batch,
        "memory": f"{config.model.memory} {config.model.recompute}" + " kept" * config.model.keep_delivered,
        "GiB": prediction.memory.total / 2**30,
        "fits": prediction.fits,
        "tokens/s a GPU": prediction.tokens_per_s / config.cluster.workers,
        "MFU, %": 100 * prediction.mfu,
    }
