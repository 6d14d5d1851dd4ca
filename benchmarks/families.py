"""Every MoE family in the installed `transformers`, at a tiny size on 2 workers, against its unmodified code.

A full run rewrites the lists in docs/families.md.
"""

import contextlib
import functools
import io
import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import Tensor

from benchmarks.result import Result, Row, Target
from benchmarks.team import PROCESSES, Team
from benchmarks.timing import CPU
from benchmarks.tiny_families import default_config, families, publish, unmodified
from benchmarks.workloads import Keys, Options
from raymoe import GradientSync, Layout
from raymoe.config import Config, ConfigError
from raymoe.data import Batch
from raymoe.hf.causal_lm import promoting
from raymoe.hf.published import describe
from raymoe.hf.source import Source
from raymoe.inference import load_model
from raymoe.inference.generation import Context
from raymoe.parallel.mesh import expert_parameters
from raymoe.run.derived_keys import derive_keys
from raymoe.train import train
from raymoe.train.loss import Loss, MicroBatch, forward, predict
from raymoe.train.parallelize import build_model
from raymoe_launch import export

PAGE, MARK = Path(__file__).parents[1] / "docs/families.md", "<!-- python -m benchmarks families -->"
THEIR_CODE = {"model.implementation": "transformers"}
BOUNDS = {"fp32": 1e-3, "fp64": 1e-10}
LAYOUTS = {
    "fp32": {"parallel.expert": 2},
    "fp64": {"parallel.expert": 2, "parallel.shard": True, "model.memory": "recompute"},
}
LIMITS = {
    "tuned": "Experts run one at a time, with the family's own activation",
    "packs": "Isolated documents get a row each",
    "context": "No `parallel.context`",
    "pipeline": "No `parallel.pipeline`",
}
LENGTHS = (14, 9, 4, 13)  # of the rows, which pads fill up

_layout = functools.cache(Layout)


def run(options: Options) -> Result:
    rows = []
    PROCESSES.set_forkserver_preload([__name__, "raymoe.hf.inspection", "raymoe.hf.load", "torch.distributed.fsdp"])
    for family in ["gpt_oss", "jetmoe"] if options.quick else families():
        with Team(2) as team:
            try:
                row = prove(family, options.scratch / family, team)
            except Exception as error:
                row = {"family": family, "failed": " ".join(str(error).split())[-400:]}
        print(row, flush=True)
        rows.append(row)
    trained, failed = ([row for row in rows if name in row] for name in ("fp32", "failed"))
    if not (options.quick or failed):
        PAGE.write_text(f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n{_markdown(rows)}")
    targets = [
        Target("Families that train", len({row["code"] for row in trained}), "at least", 60, ""),
        Target("Families that fail", len(failed), "at most", 0, ""),
        Target("Worst error of LoRA's exports", max(row["lora"] for row in trained), "at most", 1e-5, ""),
        *(
            Target(f"Worst error in {name}", max(row[name] for row in trained), "at most", BOUNDS[name], "")
            for name in BOUNDS
        ),
    ]
    others = [
        {"family": row["family"], "why": row.get("refused") or row["failed"]} for row in rows if "fp32" not in row
    ]
    return Result([__doc__.partition("\n")[0]], {"Families": trained, "Not trained": others}, targets)


def prove(family: str, folder: Path, workers: Any) -> Row:
    """Raises if anything differs from the unmodified model."""
    transformers.logging.disable_progress_bar()
    (folder / "full").mkdir(parents=True)
    (folder / "full/config.json").write_text(json.dumps(default_config(family)))
    try:  # at its full size
        derive_keys({"model.init_from": str(folder / "full"), "data.tokenizer": "bytes"} | THEIR_CODE)
    except ConfigError as error:
        return {"family": family, "refused": str(error).split(". ", 1)[1]}
    source = publish(folder / "source", family)
    keys = {"model.init_from": str(source), "model.seq_len": 16} | THEIR_CODE
    published, code = describe(Source(str(source))), type(unmodified(source).get_decoder()).__module__.split(".")[-2]
    row: Row = {"family": family, "code": code, "tuned": published.is_tuned, "bias": published.has_bias}
    row["packs"] = published.isolates
    for precision, layout in LAYOUTS.items():
        wanted = their_gradients(source, precision)
        chosen = keys | layout | {"cluster.workers": 2, "train.precision": precision}
        errors = workers.run(compare_gradients, Config.from_flat(derive_keys(chosen)), *wanted)
        row[precision], where = max(errors)
        assert row[precision] <= BOUNDS[precision], f"{where} is off by {row[precision]:.1e} in {precision}"
    row |= {"context": published.splits_positions, "pipeline": published.splits_blocks}
    for axis in [axis for axis in ("context", "pipeline") if row[axis]]:
        chosen = keys | {"cluster.workers": 2, "train.precision": "fp64", f"parallel.{axis}": 2}
        error, where = max(workers.run(compare_gradients, Config.from_flat(derive_keys(chosen)), *wanted))
        assert error <= BOUNDS["fp64"], f"{where} is off by {error:.1e} with parallel.{axis}=2"
        row["fp64"] = max(row["fp64"], error)
    round_trip(source, keys, folder, workers)
    row["lora"] = lora_round_trip(publish(folder / "narrow", family, torch.bfloat16), folder, THEIR_CODE)
    return row


def sample() -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, targets and padding."""
    ids = torch.randint(12, 100, (len(LENGTHS), max(LENGTHS) + 1), generator=torch.Generator().manual_seed(0))
    padding = torch.arange(max(LENGTHS)) >= torch.tensor(LENGTHS)[:, None]
    return ids[:, :-1].masked_fill(padding, 0), ids[:, 1:], padding


def their_gradients(source: Path, precision: str) -> tuple[float, dict[str, Tensor]]:
    model, (inputs, targets, _) = unmodified(source, _type(precision)), sample()
    loss, call = torch.zeros(()), promoting(model) if precision == "fp64" else model  # or it would cast to fp32
    for row, length in enumerate(LENGTHS):
        logits = call(input_ids=inputs[row : row + 1, :length], use_cache=False).logits[0]
        loss = loss + F.cross_entropy(logits, targets[row, :length], reduction="sum") / sum(LENGTHS)
    loss.backward()
    grads = {
        name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in model.named_parameters()
    }
    return loss.item(), grads


def compare_gradients(config: Config, loss: float, wanted: dict[str, Tensor]) -> tuple[float, str]:
    """On a worker: the worst error as a share of its tensor's largest entry, and where it is."""
    warnings.simplefilter("ignore")
    axes, precision = config.parallel, config.train.precision
    layout = _layout(axes.expert, context=axes.context, pipeline=axes.pipeline)
    model = build_model(config.resolved(), layout, CPU, _type(precision)).eval()
    rows = Batch(*(each.chunk(layout.data_workers)[layout.data_rank].numpy() for each in sample()))
    batch = MicroBatch.of(rows, CPU, layout)
    sync = GradientSync(model, layout)
    sync.backward(ours := forward(model, Loss(), batch, precision).loss / sum(LENGTHS))
    errors, split = [(abs(layout.sum(ours.detach()).item() / loss - 1), "the loss")], expert_parameters(model, layout)
    noise = 1e-4 * max(float(each.abs().max()) for each in wanted.values())  # where the true gradient is zero
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            grad = getattr(parameter.grad, "full_tensor", parameter.grad.detach)()
            theirs = (
                wanted[name].chunk(layout.expert)[layout.rank % layout.expert] if parameter in split else wanted[name]
            )
            error = (grad - theirs).abs().max().nan_to_num(1e9) / max(float(wanted[name].abs().max()), noise)
            errors.append((float(error), name))
    return max(errors)


def round_trip(source: Path, keys: Keys, folder: Path, workers: Any) -> None:
    """A step in bf16 at a rate of 0, with each expert cut over 2 replicas. The export must be the source again."""
    (folder / "text").write_text("the king rides north\n\nand his sister sails a ship\n\n" * 20)
    keys = keys | {"run.dir": str(folder / "run"), "data.path": str(folder / "text"), "optim.lr": 0, "train.steps": 1}
    keys |= {"train.global_batch": 2, "eval.sequences": 2, "train.peak_tflops": 1, "train.precision": "bf16"}
    record = workers.run(_train, Config.from_flat(keys | {"parallel.shard": True, "cluster.workers": 2}))[0]
    assert None not in (record["loss"], record["val_loss"], record["grad_norm"]), record
    with contextlib.redirect_stdout(io.StringIO()):
        export.main([f"run.dir={folder / 'run'}", f"to={folder / 'export'}"])
    torch.testing.assert_close(tensors_in(folder / "export"), tensors_in(source), rtol=0, atol=0)
    assert json.loads((folder / "export/config.json").read_text())["model_type"] == describe(Source(str(source))).family

    context, ids = Context(load_model(keys["run.dir"]).model, 16), sample()[0][0].tolist()
    cached = torch.stack([context.extend(more) for more in (ids[:8], ids[8:9], ids[9:10])])
    with torch.no_grad():
        whole = unmodified(folder / "export")(input_ids=torch.tensor([ids[:10]]), use_cache=False).logits[0, 7:]
    torch.testing.assert_close(cached, whole, rtol=0, atol=1e-3 * float(whole.abs().max()))


def lora_round_trip(source: Path, folder: Path, keys: Keys) -> float:
    """Trains, and returns the worst error of the merged export and of the adapter, as a share of the largest logit."""
    (text := folder / "words").write_text("the king rides north\n\nand his sister sails a ship\n\n" * 20)
    run = {"model.init_from": str(source), "run.dir": str(folder / "lora"), "data.path": str(text), "lora.rank": 3}
    run |= {"model.seq_len": 16, "train.steps": 2, "train.global_batch": 2, "eval.sequences": 2, "train.peak_tflops": 1}
    run |= {"optim.lr": 0.02, "optim.warmup": 1, "optim.final_lr_ratio": 1, "cluster.device": "cpu"}
    run |= {"lora.targets": ["attention"]} if "dbrx" in (source / "config.json").read_text() else {}
    train(Config.from_flat(derive_keys(run | keys)), lambda event: None)
    with contextlib.redirect_stdout(io.StringIO()):
        for name, option in ("merged", "precision=fp32"), ("adapter", "merge=false"):
            export.main([f"run.dir={folder / 'lora'}", f"to={folder / name}", option])
    ids = sample()[0][:1]
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        trained = predict(load_model(str(folder / "lora")).model, MicroBatch(ids, ids, ids >= 0, None, None, {}, 0, 0))
        models = unmodified(source), unmodified(folder / "merged")
        models += (peft.PeftModel.from_pretrained(unmodified(source), folder / "adapter"),)
        learned, *errors = (
            float(
                (model(input_ids=ids, use_cache=False).logits - trained.logits).abs().max() / trained.logits.abs().max()
            )
            for model in models
        )
    assert learned > 1e-2, f"LoRA moved the logits by only {learned}"
    return max(errors)


def tensors_in(folder: Path) -> dict[str, Tensor]:
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def _train(config: Config) -> dict[str, Any]:
    assert dist.is_initialized()
    return train(config, lambda event: None)


def _type(precision: str) -> torch.dtype:
    return torch.float64 if precision == "fp64" else torch.float32


def _markdown(rows: list[Row]) -> str:
    trained = [row for row in rows if "fp32" in row]
    worst = {name: max(row[name] for row in trained) for name in BOUNDS}

    def named(chosen: Iterable[Row]) -> str:
        return ", ".join(f"`{row['family']}`" for row in chosen)

    lines = [
        f"With `transformers` {transformers.__version__}, {len(trained)} values of `model_type` train, from"
        f" {len({row['code'] for row in trained})} families of code. The worst error, as a share of its tensor's"
        f" largest entry, is {worst['fp32']:.0e} in fp32 and {worst['fp64']:.0e} in fp64.\n",
        f"{named(trained)}.\n",
        "| Limit | Families |",
        "|---|---|",
        *(f"| {limit} | {named(row for row in trained if not row[name])} |" for name, limit in LIMITS.items()),
        f"| Refused | {named(row for row in rows if 'refused' in row)} |",
    ]
    return "\n".join(lines) + "\n"
