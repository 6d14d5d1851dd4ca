"""Puts a mismatch into words: how a group's gradient is off, and where to look."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raymoe.config import Config
from raymoe.testing.findings import LOOSEST, Comparison, Findings

UNEXPLAINED = 0.05  # the share of an error that a fit may leave, and still count as its description


class Suspect(NamedTuple):
    off: dict[str, Any]  # the keys that turn the option off
    code: str  # what runs only while it is on


SUSPECTS = {
    next(iter(suspect.off)): suspect
    for suspect in (
        Suspect({"parallel.expert": 1}, "the all-to-all, and the sum over an expert's replicas"),
        Suspect({"parallel.context": 1}, "the swap of positions for heads, and counts over a whole sequence"),
        Suspect({"parallel.pipeline": 1}, "the links between stages, and the sum of what they share"),
        Suspect({"parallel.shard": False}, "FSDP's gathers and reductions"),
        Suspect({"parallel.overlap": False}, "what runs during a transfer"),
        Suspect(
            {"model.memory": "store", "model.recompute": "both", "model.keep_delivered": False},
            "the second forward of each block",
        ),
        Suspect({"train.micro_batch": None}, "gradient accumulation"),
        Suspect({"model.moe.capacity_factor": None}, "the dropping of routes"),
        Suspect({"model.moe.truncate": "position"}, "truncation by score"),
        Suspect({"model.moe.scores": "softmax"}, "sigmoid scores"),
        Suspect({"model.moe.bias_rate": 0.0}, "the balancing bias"),
        Suspect({"model.moe.balance_over": "sequence"}, "balancing over the global batch"),
        Suspect(
            {"model.moe.groups": 1, "model.moe.top_groups": 1, "model.moe.group_scores": None}, "the choice of groups"
        ),
        Suspect({"model.moe.shared": 0}, "the shared experts"),
        Suspect({"model.moe.router": None}, "your router, which must treat each token on its own"),
        Suspect({"data.packing": True}, "pad removal, and the count of real tokens"),
        Suspect({"model.layer_drop": 0.0}, "the skipping of blocks"),
        Suspect({"model.depth.skip": 0.0}, "the depth gate"),
    )
}


def symptom(
    differences: Comparison, reference: Comparison, real: Tensor, spread: Tensor, task: Tensor, auxiliary: Tensor
) -> str:
    """How one group's `real` gradient is off, given the reference's two parts. Empty if it is not."""
    if differences.agrees and reference.agrees:
        return ""
    wanted = task + auxiliary
    if not real.isfinite().all():
        return "NaN or infinite"
    if not wanted.isfinite().all():
        return "NaN or infinite in the reference"
    if differences.tolerance > LOOSEST and not (real - wanted).norm() > wanted.norm():
        return "zero or too small to check, in the reference too"
    if reference.agrees:
        return "equal to the reference, but not the slope of the loss"
    if not real.any():
        return "all zero"
    if spread.norm() > reference.tolerance * wanted.norm():
        return "differs between workers that hold the same weights"
    if scale := _fit(real, wanted, [wanted]):
        return f"{scale[0]:.9g} times the reference"
    if scales := _fit(real, wanted, [task, auxiliary]):
        return f"the task loss's part is {_scaled(scales[0])}, and the auxiliary loss's is {_scaled(scales[1])}"
    return "points another way"


def _scaled(scale: float) -> str:
    return {0.0: "missing", 1.0: "right"}.get(scale, f"{scale:.9g} times the reference")


def _fit(real: Tensor, wanted: Tensor, parts: list[Tensor]) -> list[float] | None:
    """The multiples of `parts` that add up to `real`, if there are any."""
    basis = torch.stack(parts, dim=1)
    scales = basis.pinverse() @ real
    fits = (basis @ scales - real).norm() <= UNEXPLAINED * (real - wanted).norm()
    return [round(scale, 8) for scale in scales.tolist()] if fits else None


def _off_the_slope(config: Config) -> str:
    if config.model.custom or config.train.loss:
        return (
            "The reference uses your own backward, so look in your model or loss: it may detach a tensor, have a wrong"
            " backward, cast down from fp64, or have a kink or a discrete choice outside a Decision module."
        )
    if config.model.moe_layers and config.model.moe.router:
        return (
            "The reference uses your router's own backward, so look there: `logits` may detach a tensor, have a wrong"
            " backward, or make a discrete choice that belongs in `select`."
        )
    if config.model.is_random:
        return "The gradients are right without dropout and noise, so backward may not be using forward's masks."
    return "The loss may vary between calls, or make a discrete choice outside a Decision module."


def likely_causes(findings: Findings, config: Config, cures: list[str], last_wrong: str | None) -> list[str]:
    """`cures` are the keys of the suspects without which the mismatch goes away."""
    wrong_losses = [name for name, comparison in findings.losses.items() if not comparison.agrees]
    checked = [group for group in findings.groups if group.differences.tolerance <= LOOSEST]
    causes = []
    if wrong_losses:
        causes.append(f"The fault is in forward: the reference has another {' and '.join(wrong_losses)}.")
        if config.model.custom or config.train.loss:
            causes.append("It cuts the batch in another way: each row must stand alone, and a loss must return a sum.")
    elif not all(group.reference.agrees for group in checked):
        causes.append(f"The fault is in backward, since the losses are right. Nearest to them, {last_wrong} is off.")
    elif not all(group.differences.agrees for group in checked):
        causes.append(_off_the_slope(config))
    else:
        causes.append("With this config, the loss hardly depends on those parameters, so they cannot learn.")
    for key in cures:
        value = json.dumps(SUSPECTS[key].off[key]).strip('"')
        causes.append(f"The mismatch goes away with {key}={value}: look at {SUSPECTS[key].code}.")
    return causes
