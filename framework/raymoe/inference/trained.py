"""A run's whole model in one process, whatever layout trained it."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raymoe.config import Config, ConfigError
from raymoe.config.targets import TARGET
from raymoe.data import Corpus, Sampler, make_sampler, set_samplers
from raymoe.data.tokenizer import Tokenizer
from raymoe.inference.held_out import DATASET, PATHS, READING, check_repeated, other_path, other_text, own_text
from raymoe.inference.placement import homes, move_block
from raymoe.model.interface import adaptable_matrices, blocks_of
from raymoe.run.checkpoint import WeightReader, model_tensors
from raymoe.run.saved import SavedRun, read_run, tokenizer_of
from raymoe.train.lora import freeze
from raymoe.train.loss import Evaluation, chosen_precision, evaluate, validation_batches
from raymoe.train.parallelize import give_values, new_model


@dataclass(frozen=True)
class TrainedModel:
    model: torch.nn.Module  # in eval mode
    config: Config  # the run's, for one worker, with the changes
    step: int
    saved: SavedRun
    device: torch.device
    other: Corpus | None = None  # the text that the changes name
    datasets: str | None = None  # the names of the run's own, as the changes repeat them

    @property
    def precision(self) -> str:
        return chosen_precision(self.config.train.precision, self.device)

    def tokenizer(self) -> Tokenizer:
        return tokenizer_of(self.saved, self.config.data.tokenizer, self.config.data.special_tokens)

    def held_out(self, corpus: Corpus | None = None) -> Sampler:
        corpus = corpus or self.other or own_text(self.saved, self.config, self.datasets)
        return make_sampler(self.config, corpus, "validation")

    def evaluate(self, corpus: Corpus | None = None) -> Evaluation:
        """The loss as training measures `val_loss`, on the held-out text of `corpus`, the changes or the run."""
        return self._measure(self.held_out(corpus))

    def evaluate_sets(self) -> dict[str, Evaluation]:
        """Likewise on each of the run's `data.validation_sets`."""
        if not self.saved.corpus_handle().sets:
            return {}
        sets = set_samplers(self.config, own_text(self.saved, self.config, self.datasets))
        return {name: self._measure(rows) for name, rows in sets.items()}

    def _measure(self, rows: Sampler) -> Evaluation:
        batches = validation_batches(rows, self.config.eval.sequences, self.config.micro_batch)
        return evaluate(self.model, batches, self.precision, self.device)


def load_model(
    run: SavedRun | str,
    step: str | int = "last",
    changes: Mapping[str, Any] | None = None,
    device: torch.device | None = None,
    *,
    streaming: bool = False,
    compact: bool = False,
) -> TrainedModel:
    """`step` is "last", "best" or a number. `changes` are config keys that leave the weights' shapes alone.

    With `data.path` among them, `evaluate` measures all of that text, as `launch eval` does.
    With `streaming`, a block's weights are read each time that it runs, so that memory holds only one. That is also
    the way out where not even all of this machine's GPUs hold them. With `compact`, a run in bf16 has its blocks'
    matrices so, and frozen.
    A run with a model or a router of your own loads only if `changes` names it again, as `model.custom._target_`.
    Likewise, it reads a dataset of your own only with `data.dataset._target_`.
    """
    saved = run if isinstance(run, SavedRun) else read_run(str(run))
    changes, step = dict(changes or {}), saved.step(step)
    if datasets := changes.pop(DATASET, None):
        check_repeated(saved, datasets)
    path = other_path(saved, changes)
    kept = {name: value for name, value in changes.items() if name not in (*PATHS, *READING)}
    config = _for_one_worker(saved, ({"eval.sequences": None} if path else {}) | kept)
    device, other = device or _device(config.cluster.device), None
    if path:
        with contextlib.ExitStack() as on_error:
            scratch = tempfile.mkdtemp(prefix="raymoe-eval-")
            on_error.callback(shutil.rmtree, scratch)
            other = other_text(saved, config, changes, os.fspath(path), Path(scratch))
            weakref.finalize(other, on_error.pop_all().close)
    model = _loaded(config, saved, step, device, streaming, compact)
    return TrainedModel(model.eval(), config, step, saved, device, other, datasets)


def _loaded(
    config: Config, saved: SavedRun, step: int, device: torch.device, streaming: bool, compact: bool
) -> torch.nn.Module:
    read = WeightReader(saved, step)
    model = new_model(config, None if config.model.is_decoder else saved.source())
    in_bf16 = chosen_precision(config.train.precision, device) == "bf16"
    if not (in_bf16 or config.model.is_decoder):  # as a family's code for generation may
        vars(model)["reads_weights"] = True
    narrow = {name for name, each in adaptable_matrices(model).items() if each.may_narrow and in_bf16 and compact}
    dtype = torch.float64 if config.train.precision == "fp64" else torch.float32
    names = {module: name for name, module in model.named_modules()}
    streamed: set[str] = set()

    def stream(block: torch.nn.Module) -> None:
        parameters = dict(block.named_parameters(names[block]))
        shapes = {name: each.shape for name, each in parameters.items()}

        def resize(shapes: Mapping[str, torch.Size]) -> None:
            for name, each in parameters.items():
                each.data = each.new_zeros(shapes.get(name, 0))

        def fetch(*_: object) -> None:
            resize(shapes)
            read(dict(parameters))

        resize({})
        streamed.update(parameters)
        block.register_forward_pre_hook(fetch)
        block.register_forward_hook(lambda *_: resize({}))

    def size(module: torch.nn.Module) -> int:
        named = module.named_parameters(names[module])
        return sum(each.numel() * (2 if name in narrow else dtype.itemsize) for name, each in named)

    blocks = list(dict.fromkeys(blocks_of(model)))
    sizes = list(map(size, blocks))
    places = None if streaming else homes(sizes, size(model) - sum(sizes), device)

    def place(block: torch.nn.Module) -> None:
        for name, each in block.named_parameters(names[block]):
            if name in narrow:
                each.requires_grad_(False).data = each.data.bfloat16()
        if places is None:
            stream(block)
        else:
            move_block(block, places[blocks.index(block)], device)

    if config.model.is_decoder and not config.model.own_code():  # drawing would take longer than loading
        tune = freeze(model.to(dtype), config, dtype)
        for child in model.children():
            for part in blocks if isinstance(child, torch.nn.ModuleList) else [child]:
                part.to_empty(device=device)
                for finish in (tune, place) if part in blocks else ():
                    finish(part)
    else:  # it may have buffers that no checkpoint holds
        give_values(model, config, device, dtype, None, False, place)
    read({name: each for name, each in model_tensors(model).items() if name not in streamed})
    return model


def _for_one_worker(saved: SavedRun, changes: dict[str, Any]) -> Config:
    for key in saved.config.model.target_keys():
        check_trusted(saved, key, changes.pop(f"{key}.{TARGET}", None))
    values: dict[str, Any] = {
        "cluster.workers": 1,
        "cluster.device": "auto",
        "parallel.expert": 1,
        "parallel.context": 1,
        "parallel.pipeline": 1,
        "parallel.stage_layers": None,
        "parallel.shard": False,
        "model.moe.kernel": "auto",  # this machine may be of another kind
        "train.micro_batch": saved.config.micro_batch,
    }
    values |= changes
    return saved.config.with_keys(values | {"train.global_batch": values["train.micro_batch"] or 1}).resolved()


def check_trusted(saved: SavedRun, key: str, repeated: str | None) -> None:
    """Loading would import and call whatever the folder names, so the user has to name it too."""
    entry, what = saved.config.flat()[key], key.replace(".custom", "").rpartition(".")[2]
    named = entry[TARGET] if entry else None
    if repeated == named:
        return
    if named is None:
        raise ConfigError(
            f"{key}.{TARGET}={repeated}, but run.dir={saved.dir} has the built-in {what}. Leave the key out."
        )
    raise ConfigError(
        f"run.dir={saved.dir} has a {what} of its own, and loading a run never runs code that it names."
        f" If you trust {entry!r}, add {key}.{TARGET}= with that name."
    )


def _device(choice: str) -> torch.device:
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError(f"cluster.device={choice}, but this machine has no GPU. Leave the key out.")
    return torch.device("cuda", torch.cuda.current_device())
