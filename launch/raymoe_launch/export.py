"""`launch export`."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import Field, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

from raymoe.config import ConfigError
from raymoe.config.keys import key
from raymoe.data.tokenizer import Tokenizer
from raymoe.pretrained.describe import describe
from raymoe.pretrained.families import read_config
from raymoe.pretrained.kept import GENERATION, KeptSource
from raymoe.pretrained.settings import TokenIds, exported_settings
from raymoe.pretrained.write import new_folder, write_json, write_model
from raymoe.run.saved import SavedRun, read_run
from raymoe_launch.cli import parse_options
from raymoe_launch.loading import TRUSTED, RunOptions, note

if TYPE_CHECKING:  # what is refused is refused before torch is loaded
    from raymoe.inference import TrainedModel
    from raymoe.model.decoder import Decoder


CAPACITY = "model.moe.capacity_factor"


@dataclass
class ExportOptions(RunOptions):
    """Writes a run as a Hugging Face model: sharded safetensors, a config and the tokenizer.

    Those models drop no tokens, so a run with capacity exports only with model.moe.capacity_factor=null.

    example:
      launch export run.dir=runs/first to=my-model
    """

    borrowed: ClassVar[dict[str, str]] = {
        CAPACITY: "`null` exports a run that had capacity, and shows its validation loss both ways."
    }

    to: str | None = key(None, "A new or empty folder. Required.")
    precision: str = key("fp32", "The type of the weights. `bf16` halves their size.", choices=("fp32", "bf16"))

    @classmethod
    def declared_keys(cls) -> Iterator[tuple[str, Field[Any]]]:
        return (
            (name, field) for name, field in super().declared_keys() if name not in TRUSTED
        )  # none is ever exported


def main(arguments: Sequence[str]) -> None:
    options = parse_options(ExportOptions, "export", arguments)
    if options.to is None:
        raise ConfigError("to is required: a new or empty folder for the model.")
    if options.changes.get(CAPACITY) is not None:
        raise ConfigError(f"{CAPACITY}={options.changes[CAPACITY]} cannot be exported. Only null can.")
    saved = read_run(options.location)
    model = saved.config.model
    describe(model)  # refuses what no family has, before the hub is asked anything
    drops = model.capacity is not None and model.moe_layers > 0
    if drops and CAPACITY not in options.changes:
        raise ConfigError(
            f"This run has {CAPACITY}={model.moe.capacity_factor}, but Hugging Face models drop no tokens, so the"
            f" export would give other outputs. Add {CAPACITY}=null to export it anyway, and to see the validation"
            " loss both ways."
        )
    step = options.step_of(saved)
    tokenizer = options.tokenizer(saved) if options.has_tokenizer(saved) else None
    with new_folder(options.to) as folder:
        import torch

        from raymoe.inference import load_model

        source = _source(saved)
        tokenizer = tokenizer and saved.as_published(tokenizer)
        settings, generation = exported_settings(source, _ids(tokenizer) if tokenizer else None)
        config = describe(model, read_config(source) if source else None) | settings
        write_json(folder / GENERATION, generation)
        if tokenizer:
            tokenizer.save(folder)
        else:
            note("The run read ids, so the export has no tokenizer. For one, set data.tokenizer to what made them.")
        trained = _compare_losses(saved, step) if drops else load_model(saved, step, device=torch.device("cpu"))
        write_model(
            cast("Decoder", trained.model),
            config,
            folder,
            torch.bfloat16 if options.precision == "bf16" else torch.float32,
        )
    print(f"Wrote step {step} to {options.to} as {config['architectures'][0]}, in {options.precision}.")


def _source(saved: SavedRun) -> KeptSource | None:
    if (source := saved.source()) is None and (name := saved.config.model.init_from):
        note(
            f"model.init_from={name} is out of reach, and this run is from before runs kept their source. So the export"
            " lacks its generation settings and its context length. For those, put it back and export again."
        )
    return source


def _ids(tokenizer: Tokenizer) -> TokenIds:
    return TokenIds(tokenizer.digest, next(iter(tokenizer.opening), None), tokenizer.eos)


def _compare_losses(saved: SavedRun, step: int) -> "TrainedModel":
    """Shows both, and returns the dropless model."""
    from raymoe.inference import load_model

    factor = saved.config.model.moe.capacity_factor
    with_capacity = load_model(saved, step).evaluate().loss
    print(f"Validation loss with {CAPACITY}={factor}, as trained: {with_capacity:.4f}", flush=True)
    gc.collect()  # one copy of the weights at a time
    trained = load_model(saved, step, {CAPACITY: None})
    print(f"Validation loss dropless, as exported: {trained.evaluate().loss:.4f}", flush=True)
    return trained
