"""Mixture-of-experts language models on Ray. docs/architecture.md is the map."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raymoe.autodiff.branching import cond
    from raymoe.autodiff.gradients import gradients
    from raymoe.autodiff.recompute import recompute_grad
    from raymoe.autodiff.reversible import rev_block
    from raymoe.model.interface import ModelOutput
    from raymoe.moe.layer import AuxLoss, MoE
    from raymoe.moe.plan import PadRemover, TruncatingDispatcher, embedding_to_padding
    from raymoe.moe.router import Router
    from raymoe.parallel.gradients import GradientSync, clip_grad_norm
    from raymoe.parallel.mesh import Layout
    from raymoe.train.callbacks import Callback, TrainerState
    from raymoe.train.loss import Loss, MicroBatch
    from raymoe.train.own_loop import aux_loss, parallelize, rebalance, save_pretrained

# Loaded on first use, so that the command line can refuse a bad config without waiting for torch.
_HOMES = {
    "AuxLoss": "moe.layer",
    "Callback": "train.callbacks",
    "GradientSync": "parallel.gradients",
    "Layout": "parallel.mesh",
    "Loss": "train.loss",
    "MicroBatch": "train.loss",
    "MoE": "moe.layer",
    "ModelOutput": "model.interface",
    "PadRemover": "moe.plan",
    "Router": "moe.router",
    "TrainerState": "train.callbacks",
    "TruncatingDispatcher": "moe.plan",
    "aux_loss": "train.own_loop",
    "clip_grad_norm": "parallel.gradients",
    "cond": "autodiff.branching",
    "embedding_to_padding": "moe.plan",
    "gradients": "autodiff.gradients",
    "parallelize": "train.own_loop",
    "rebalance": "train.own_loop",
    "recompute_grad": "autodiff.recompute",
    "rev_block": "autodiff.reversible",
    "save_pretrained": "train.own_loop",
}

__all__ = [
    "AuxLoss",
    "Callback",
    "GradientSync",
    "Layout",
    "Loss",
    "MicroBatch",
    "MoE",
    "ModelOutput",
    "PadRemover",
    "Router",
    "TrainerState",
    "TruncatingDispatcher",
    "aux_loss",
    "clip_grad_norm",
    "cond",
    "embedding_to_padding",
    "gradients",
    "parallelize",
    "rebalance",
    "recompute_grad",
    "rev_block",
    "save_pretrained",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raymoe' has no attribute {name!r}")
    return getattr(import_module(f"raymoe.{_HOMES[name]}"), name)
