"""Mixture-of-experts language models on Ray. docs/architecture.md is the map."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raymoe.autodiff.branching import cond
    from raymoe.autodiff.gradients import gradients
    from raymoe.autodiff.recompute import recompute_grad
    from raymoe.autodiff.reversible import rev_block
    from raymoe.moe.layer import MoE
    from raymoe.moe.padding import PadRemover, embedding_to_padding
    from raymoe.moe.router import Router
    from raymoe.moe.truncating import TruncatingDispatcher
    from raymoe.parallel.clip import clip_grad_norm
    from raymoe.parallel.mesh import Layout
    from raymoe.parallel.sync import GradientSync

# Loaded on first use, so that the command line can refuse a bad config without waiting for torch.
_HOMES = {
    "GradientSync": "parallel.sync",
    "Layout": "parallel.mesh",
    "MoE": "moe.layer",
    "PadRemover": "moe.padding",
    "Router": "moe.router",
    "TruncatingDispatcher": "moe.truncating",
    "clip_grad_norm": "parallel.clip",
    "cond": "autodiff.branching",
    "embedding_to_padding": "moe.padding",
    "gradients": "autodiff.gradients",
    "recompute_grad": "autodiff.recompute",
    "rev_block": "autodiff.reversible",
}

__all__ = [
    "GradientSync",
    "Layout",
    "MoE",
    "PadRemover",
    "Router",
    "TruncatingDispatcher",
    "clip_grad_norm",
    "cond",
    "embedding_to_padding",
    "gradients",
    "recompute_grad",
    "rev_block",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raymoe' has no attribute {name!r}")
    return getattr(import_module(f"raymoe.{_HOMES[name]}"), name)
