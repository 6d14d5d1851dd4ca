"""The settings of an export that are no part of its architecture: special ids, and how it generates and is tuned."""

from typing import Any, NamedTuple

from raymoe.hf.source import CONFIG, GENERATION, KeptSource

_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_PASSED_ON = ("router_aux_loss_coef", "output_router_logits", "initializer_range", "use_cache")
_HOLD_IDS = ("_token_id", "_ids", "suppress_tokens", "sequence_bias")


class TokenIds(NamedTuple):
    """Of the tokenizer that the run trained with."""

    digest: str
    bos: int | None
    eos: int | None
    end_of_turn: int | None = None


def exported_settings(source: KeptSource | None, own: TokenIds | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """For config.json, and for generation_config.json. They are the source's, wherever they still mean the same."""
    written, generation = ((source and source.read_json(name)) or {} for name in (CONFIG, GENERATION))
    config = {name: written[name] for name in _PASSED_ON if name in written}
    if source and own and not _is_the_sources(own, source.record["tokenizer"], written.get("vocab_size")):
        written, generation = {}, {name: each for name, each in generation.items() if not name.endswith(_HOLD_IDS)}
    ids: dict[str, Any] = {"bos_token_id": own.bos, "eos_token_id": own.eos} if own else {}
    ids |= {name: written[name] for name in _IDS if written.get(name) is not None}
    generation = {name: value for name, value in ids.items() if value is not None} | generation
    for learned in (own.eos, own.end_of_turn) if own else ():  # it has learned to end with these
        if learned is not None and learned not in (ends := end_ids(generation)):
            generation["eos_token_id"] = [*ends, learned] if ends else learned
    return config | ids, generation


def end_ids(generation: dict[str, Any]) -> list[int]:
    ends = generation.get("eos_token_id")
    return ends if isinstance(ends, list) else [] if ends is None else [ends]


def as_exported(written: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A source's own config.json, less what names code or quantised weights, since an export has neither."""
    kept = {
        name: as_exported(value, {}) if isinstance(value, dict) else value
        for name, value in written.items()
        if name not in ("auto_map", "quantization_config")
    }
    kept |= {name: value for name, value in settings.items() if value is not None or name in kept}
    return kept | _older_spellings(kept)


def _older_spellings(config: dict[str, Any]) -> dict[str, Any]:
    """Of what `transformers` 5 saves under new names. Version 4 would silently take its defaults instead."""
    older: dict[str, Any] = {}
    if "rope_theta" in (rope := dict(config.get("rope_parameters") or {})) and not config.get("rope_scaling"):
        older = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        older |= {"rope_scaling": rope} if rope and rope != {"rope_type": "default"} else {}
    if str(config.get("model_type")).startswith("qwen3") and "num_local_experts" in config:
        older["num_experts"] = config["num_local_experts"]
    return older


def with_type(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Under each spelling that it has, or else the older one, which all versions read."""
    inner = {name: with_type(value, dtype) for name, value in config.items() if _types_in(value)}
    return config | inner | dict.fromkeys(_types_in(config) or ["torch_dtype"], dtype)


def _types_in(config: object) -> list[str]:
    return [name for name in ("dtype", "torch_dtype") if isinstance(config, dict) and config.get(name)]


def _is_the_sources(own: TokenIds, digest: str | None, vocab: int | None) -> bool:
    """A source with no tokenizer takes the user's word for it, unless that is bytes for a larger vocabulary."""
    return own.digest == digest if digest else own.digest != "bytes" or vocab == 256
