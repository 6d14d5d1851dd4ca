"""`launch gradcheck`."""

import json
import os
import sys
import textwrap
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from raymoe.cluster import Cluster
from raymoe.config import Config, RaymoeError
from raymoe.testing.findings import Comparison, Coverage, Findings
from raymoe.testing.shrink import changes, reads_datasets, shrink
from raymoe.train.events import Report
from raymoe.train.own_code import check_from_the_driver

if TYPE_CHECKING:
    import torch


def run(config: Config) -> None:
    small = shrink(config)
    if config.cluster.address is None:
        check_from_the_driver(config)
    with Cluster(config.cluster.address) as cluster:
        placement = cluster.place(config.cluster)
        shrunk = [f"{key}={_plain(new)} (from {_plain(old)})" for key, (old, new) in changes(config, small).items()]
        _say(f"Shrunk to {', '.join(shrunk)}." if shrunk else "The config needs no shrinking.")
        findings = cluster.run(placement, partial(_work, config, os.getcwd()))[0]
    show(findings, small)


def show(findings: Findings, config: Config) -> None:
    """Prints the table, and raises if anything in it failed."""
    _say(_described(findings.coverage, config))
    print(f"\n{'':<36}{'finite differences':>21}{'reference':>21}")
    print(f"{'group':<15}{'parameters':>11}{'|grad|':>10}" + f"{'error':>12}{'limit':>9}" * 2)
    for group in findings.groups:
        figures = f"{group.parameters:>11,}{group.norm:>10.1e}{_cells(group.differences)}{_cells(group.reference)}"
        print(f"{group.name:<15}{figures}  {'ok' if group.passed else 'FAIL'}")
    for name, comparison in findings.losses.items():
        print(f"{name:<57}{_cells(comparison)}  {'ok' if comparison.agrees else 'FAIL'}")
    print(flush=True)
    if findings.failed:
        symptoms = [f"  {group.name}: {group.symptom}" for group in findings.groups if not group.passed]
        raise RaymoeError(
            "\n".join([f"The check failed for: {', '.join(findings.failed)}.", *symptoms, *findings.causes])
        )
    print(f"The gradients of all {len(findings.groups)} groups are right.")


def _described(coverage: Coverage, config: Config) -> str:
    events = {
        f"{coverage.tokens} tokens of {'your rows' if reads_datasets(config) else 'made-up text'}": True,
        f"{coverage.pads} pads": coverage.pads,
        f"{coverage.unscored} unscored targets": coverage.unscored,
        f"{coverage.dropped} dropped routes": coverage.dropped,
        f"{coverage.gated_out} of {coverage.gated_out + coverage.routed} depth gates shut": coverage.gated_out,
        **{f"block {layer} skipped": True for layer in coverage.skipped_layers},
        "dropout held fixed (and off for the reference)": config.model.dropout,
        "router noise held fixed (and off for the reference)": config.model.moe.noise and coverage.routed,
        "your own model or loss, on one process, as the reference": config.model.custom or config.train.loss,
        "transformers' own code as the reference, with every kind of block": not (
            config.model.is_decoder or config.own_code()
        ),
        "your router's logits and select lent to the reference": config.model.moe.router and coverage.routed,
    }
    sizes = {"pipeline": config.parallel.pipeline, "context": config.parallel.context}
    axes = "".join(f" parallel.{axis}={size}" for axis, size in sizes.items() if size > 1)
    return (
        f"Checked step {coverage.step} with cluster.workers={config.cluster.workers}"
        f"{axes} parallel.expert={config.parallel.expert} model.memory={config.model.memory}:"
        f" {', '.join(text for text, happened in events.items() if happened)}."
    )


def _cells(comparison: Comparison) -> str:
    return f"{comparison.error:>12.1e}{comparison.tolerance:>9.1e}"


def _plain(value: object) -> str:
    return json.dumps(value).strip('"')


def _say(text: str) -> None:
    print(textwrap.fill(text, 100, break_on_hyphens=False), flush=True)


def _work(config: Config, folder: str, device: "torch.device", _report: Report, _stop: Callable[[], bool]) -> Findings:
    from raymoe.testing.gradcheck import check_gradients  # here, so that only the workers import torch

    if config.own_code():  # as in training
        sys.path.append(folder)
    return check_gradients(config, device)
