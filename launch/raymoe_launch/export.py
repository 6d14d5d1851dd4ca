"""`launch export`."""

from collections.abc import Iterator, Sequence
from dataclasses import Field, dataclass
from pathlib import Path
from typing import Any, ClassVar

from raymoe.config import ConfigError
from raymoe.config.keys import key
from raymoe.data.tokenizer import Tokenizer
from raymoe.hf.export_family import family_config
from raymoe.hf.published import describe
from raymoe.hf.settings import as_exported, exported_settings, with_type
from raymoe.hf.source import CONFIG, GENERATION, PROCESSORS, KeptSource
from raymoe.hf.write import ADAPTER_CONFIG, new_folder, write_adapter, write_json, write_tensors
from raymoe.output import tell
from raymoe.run.saved import SavedRun, read_run, token_ids
from raymoe_launch.cli import parse_options
from raymoe_launch.loading import TRUSTED, RunOptions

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
    merge: bool = key(True, "Adds LoRA's updates to the weights. `false` writes only them, as an adapter for PEFT.")
    precision: str = key(
        "auto",
        "The type of the weights. `auto` is each one's in the source, or `fp32` if they were drawn.",
        choices=("auto", "fp32", "bf16"),
    )

    @classmethod
    def declared_keys(cls) -> Iterator[tuple[str, Field[Any]]]:
        """A run with code of the user's own is never exported."""
        return ((name, field) for name, field in super().declared_keys() if name not in TRUSTED)


def main(arguments: Sequence[str]) -> None:
    options = parse_options(ExportOptions, "export", arguments)
    if options.to is None:
        raise ConfigError("to is required: a new or empty folder for the model.")
    if options.changes.get(CAPACITY) is not None:
        raise ConfigError(f"{CAPACITY}={options.changes[CAPACITY]} cannot be exported. Only null can.")
    saved = read_run(options.location)
    model = saved.config.model
    if model.implementation != "transformers":
        family_config(model)  # refuses what no family has, before the hub is asked anything
    drops = model.capacity is not None and model.moe_layers > 0
    if drops and CAPACITY not in options.changes:
        raise ConfigError(
            f"This run has {CAPACITY}={model.moe.capacity_factor}, but Hugging Face models drop no tokens, so the"
            f" export would give other outputs. Add {CAPACITY}=null to export it anyway, and to see the validation"
            " loss both ways."
        )
    if not options.merge:
        _check_has_adapter(saved)
    step = options.step_of(saved)
    tokenizer = options.tokenizer(saved) if options.has_tokenizer(saved) else None
    with new_folder(options.to, CONFIG if options.merge else ADAPTER_CONFIG) as folder:
        from raymoe.hf.skeleton import with_vocab
        from raymoe.inference.export import Export

        source = _source(saved)
        tokenizer = tokenizer and saved.as_published(tokenizer)
        settings, generation = exported_settings(source, token_ids(saved, tokenizer) if tokenizer else None)
        if source and model.implementation == "transformers":
            config = as_exported(with_vocab(source.config(), model.vocab), settings) | {
                "model_type": describe(source).family
            }
            for name in PROCESSORS & source.record["files"].keys():
                if name != "chat_template.json" or not saved.config.data.chat_template:  # it would hide the run's own
                    write_json(folder / name, source.record["files"][name])
            if "vision_config" in config and not model.pretrained:
                tell("The run drew only a language model, so the export has no weights for the source's other parts.")
        else:
            config = family_config(model, describe(source) if source else None) | settings
        write_json(folder / GENERATION, generation)
        if tokenizer:
            _write_tokenizer(tokenizer, source, folder)
        else:
            tell("The run read ids, so the export has no tokenizer. For one, set data.tokenizer to what made them.")
        if drops:
            _compare_losses(saved, step)
        export = Export(saved, step, config, options.precision)
        if options.merge:
            write_tensors(export.tensors(), folder)
            write_json(folder / CONFIG, with_type(config, str(export.dtype).removeprefix("torch.")))
        else:
            write_adapter(*export.adapter(), folder)
    family, kind = (
        (config.get("architectures") or [config["model_type"]])[0],
        f"{'bf' if 'bf' in str(export.dtype) else 'fp'}{8 * export.dtype.itemsize}",
    )
    what = f"{family}, in {kind}" if options.merge else f"an adapter for {model.init_from}"
    print(f"Wrote step {step} to {options.to} as {what}.")


def _write_tokenizer(tokenizer: Tokenizer, source: KeptSource | None, folder: Path) -> None:
    is_the_sources = source and source.record["tokenizer"] == tokenizer.digest
    given = source.record.get("tokenizer_defaults", {}) if source and is_the_sources else {}
    defaults = {name: each for name, each in given.items() if name.endswith("_side") or each in tokenizer.added}
    for name, content in tokenizer.exported_files(defaults).items():
        (folder / name).write_text(content, encoding="utf-8")


def _check_has_adapter(saved: SavedRun) -> None:
    config, source = saved.config, saved.source()
    if not config.lora.rank:
        raise ConfigError(f"merge=false writes LoRA's updates, but run.dir={saved.dir} has none. Leave the key out.")
    if not (source and config.model.pretrained) or ((published := describe(source)).dense and config.model.moe_layers):
        cause = "is no published model"
    elif config.model.is_decoder and family_config(config.model, published)["model_type"] != published.family:
        cause = f"is no longer a {published.family}, as after model.moe.bias_rate or model.moe.shared"
    elif not saved.keeps_its_base:
        cause = "has trained too, by lora.unfrozen, by data.new_tokens or in a fork's parent"
    elif config.train.frozen_precision == "bf16" and not source.record.get("in_bf16"):
        cause = "was rounded by train.frozen_precision=bf16, and the published one is not"
    else:
        return
    raise ConfigError(f"merge=false writes only LoRA's updates, but this run's base {cause}. Leave the key out.")


def _source(saved: SavedRun) -> KeptSource | None:
    if (source := saved.source()) is None and (name := saved.config.model.init_from):
        tell(
            f"model.init_from={name} is out of reach, and this run is from before runs kept their source. So the export"
            " lacks its generation settings and its context length. For those, put it back and export again."
        )
    return source


def _compare_losses(saved: SavedRun, step: int) -> None:
    from raymoe.inference import load_model

    factor = saved.config.model.moe.capacity_factor
    for how, changes in (f"with {CAPACITY}={factor}, as trained", {}), ("dropless, as exported", {CAPACITY: None}):
        print(
            f"Validation loss {how}: {load_model(saved, step, changes, streaming=True).evaluate().loss:.4f}", flush=True
        )
