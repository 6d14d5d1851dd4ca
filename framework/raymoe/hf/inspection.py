"""Answers the questions of published.py, in its process or as `python -m raymoe.hf.inspection`."""

import contextlib
import dataclasses
import json
import math
import re
import signal
import sys
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

from raymoe.config import ConfigError, MoEConfig
from raymoe.hf import decoder_family
from raymoe.hf.causal_lm import adapt, balance_weight, replacing, z_weight
from raymoe.hf.conversion import Conversion
from raymoe.hf.experts import AdaptedExperts
from raymoe.hf.initialize import materialize
from raymoe.hf.published import Published
from raymoe.hf.shards import QUANTISED, Shards, check_quantization
from raymoe.hf.shrink import shrink_config
from raymoe.hf.skeleton import find_blocks, find_experts, find_head, quietly, read_config, setting, skeleton
from raymoe.hf.source import Source
from raymoe.model.interface import adaptable_matrices, moe_layers
from raymoe.model.stages import relay

RECURRENT = {"linear_attention", "mamba", "conv", "moe", "mlp"}  # kinds of layer that have no attention of their own


def answer(request: str) -> str:
    question, *arguments = json.loads(request)
    try:
        with quietly(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return json.dumps(describe(*arguments) if question == "describe" else check_weights(*arguments))
    except ConfigError as error:
        return json.dumps({"refusal": str(error)})


def describe(written: dict[str, Any]) -> dict[str, Any]:
    check_quantization(written)
    config = read_config(written)
    found: dict[str, Any] = {"family": config.model_type, "keys": {}, "obstacles": {}}
    try:
        found["keys"]["raymoe"], more = decoder_family.decoder_keys(config, written)
        found |= more
    except ConfigError as error:
        found["obstacles"]["raymoe"] = f"Its config.json has {error}"
    model = skeleton(written)
    found["dense"] = not find_experts(model)
    try:
        found |= _adapted(model, written, found["keys"])
    except ConfigError as error:
        found["obstacles"]["transformers"] = str(error)
        if not found["dense"]:  # what is wrong with a MoE's config is so for our decoder too
            found["obstacles"].setdefault("raymoe", str(error))
    return dataclasses.asdict(Published(**found))


def _adapted(model: Any, written: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    layers = list(moe_layers(adapt(model, MoEConfig())))
    text, (vocab, width) = model.config.get_text_config(), model.get_input_embeddings().weight.shape
    blocks, first = find_blocks(model), layers[0]
    assert isinstance(first.experts, AdaptedExperts)
    keys["transformers"] = {
        "model.layers": len(blocks),
        "model.width": width,
        "model.vocab": vocab,
        "model.tie_embeddings": find_head(model).weight is model.get_input_embeddings().weight,
        "model.dense_layers": sum(not moe_layers(block) for block in blocks.values()),
        "model.moe.experts": max(layer.router.config.experts for layer in layers),
        "model.moe.hidden": first.experts.hidden,
        "model.moe.top_k": first.router.config.top_k,
    }
    heads = setting(text, "num_attention_heads") or 1
    key = setting(text, "qk_head_dim") or setting(text, "head_dim") or width // heads
    sliding = list(setting(text, "layer_types") or ()).count("sliding_attention")
    probed = _probe(model, written)
    vars(model)["reads_weights"] = probed.get("reads_weights", True)
    return probed | {
        "balance_weight": balance_weight(model),
        "z_weight": z_weight(model),
        "parts": _parts(model, blocks),
        "attention": (heads, setting(text, "num_key_value_heads") or heads, key + (setting(text, "v_head_dim") or key)),
        "windows": [setting(text, "sliding_window")] * sliding if setting(text, "sliding_window") else [],
        "heads": math.gcd(*(setting(text, "num_attention_heads_per_layer") or [heads])),
        "has_bias": any(layer.router.bias is not None for layer in layers),
        "is_tuned": all(experts.is_tuned for experts in model.modules() if isinstance(experts, AdaptedExperts)),
    }


def _parts(model: Any, blocks: dict[str, nn.Module]) -> dict[str, dict[str, Any]]:
    """For `Part`: what lies outside the blocks, and of each block, its MoE and all the rest."""
    experts = find_experts(model)
    stacks = {each for module in experts.values() for each in module.parameters()}
    multiplied = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
    multiplied |= {each for layer in moe_layers(model) for each in layer.chooser.parameters() if each.dim() == 2}
    moes = [name if name.rpartition(".")[0] in blocks else name.rpartition(".")[0] for name in experts]
    homes = dict.fromkeys(moes, "moe") | dict.fromkeys(blocks, "attention")
    parts: dict[str, dict[str, Any]] = {}
    adaptable = adaptable_matrices(model)
    for name, parameter in model.named_parameters():
        home = next((home for home in homes if name.startswith(f"{home}.")), "")
        empty: dict[str, Any] = {group: {} for group in ("matrices", "others", "experts", "adaptable")}
        part = parts.setdefault(home, {"kind": homes.get(home, "outer")} | empty)
        if name in adaptable:
            part["adaptable"][name.removeprefix(f"{home}.")] = adaptable[name]
        group = "experts" if parameter in stacks else "matrices" if parameter in multiplied else "others"
        part[group][name.removeprefix(f"{home}.")] = parameter.shape
    return parts


def _probe(model: Any, written: dict[str, Any]) -> dict[str, bool]:
    """Tries a tiny copy, for further fields of `Published`. Refuses a model that sees later tokens.

    Recurrences, convolutions and sparse indexers pass on what earlier documents held, and a small probe may miss that.
    So to isolate, it must have only plain attention, and must give a packed document the result that it gets alone.
    """
    inputs, documents = torch.randint(256, (2, 16)), (torch.arange(16) >= torch.tensor([[5], [7]])).long()
    try:
        small = _tiny(shrunk := shrink_config(written))
        other_end = torch.cat([inputs[:, :9], inputs[:, 9:].flip(0)], dim=1)
        first, second = (small.predict(each).hidden for each in (inputs, other_end))
    except Exception:  # it cannot be shrunk, or not so that it runs
        return {}
    if (first - second)[:, :9].abs().max() > 1e-6:
        raise ConfigError("Its attention sees later tokens, so it could read the token that it is to predict.")
    kinds = set(setting(model.config.get_text_config(), "layer_types") or ()) - {"full_attention", "sliding_attention"}
    is_sparse = any("index" in name for name, _ in model.named_modules()) or bool(kinds - RECURRENT)
    mixes = is_sparse or kinds or any(isinstance(module, nn.Conv1d) for module in model.modules())
    found = {"takes_our_attention": False, "isolates": False}
    with contextlib.suppress(Exception):  # it gives attention more than ours takes, or reads the mask itself
        ours = None if is_sparse else _tiny(shrunk, our_attention=True)
        if ours is not None and _same(ours.predict(inputs).hidden, first):
            found["takes_our_attention"], alone = True, small.predict(inputs[:1, 5:]).hidden
            found["isolates"] = not mixes and _same(ours.predict(inputs, documents=documents).hidden[:1, 5:], alone)
    # These two choose their frequencies by the largest position that they are given.
    adapts = re.search(r'"(rope_)?type": "(longrope|dynamic)"', json.dumps(shrunk))
    found["splits_positions"] = found["isolates"] and not adapts
    with contextlib.suppress(Exception):  # its blocks give more than the stream, or pass things on behind it
        found["splits_blocks"] = _splits_blocks(small, inputs)
    return found | {"reads_weights": _reads_weights(small, inputs)}


def _splits_blocks(small: Any, inputs: torch.Tensor) -> bool:
    """Whether it gives the same with each block as a stage of its own, of which only the first has the embedding."""
    whole, blocks, streams = small.predict(inputs).hidden, small.blocks, list[torch.Tensor]()

    def receive(like: torch.Tensor) -> torch.Tensor:
        (stream,), streams[:] = streams, []
        return stream.view(like.shape)

    for at in range(len(blocks)):
        with contextlib.ExitStack() as stack:
            for other, forward in relay(len(blocks), range(at, at + 1), receive, streams.append).items():
                stack.enter_context(replacing(blocks[other], forward))
            if at:
                stack.enter_context(small.ends[0].register_forward_hook(lambda *call: torch.zeros_like(call[2])))
            staged = small.predict(inputs).hidden
    return _same(staged, whole)


def _tiny(written: dict[str, Any], **options: bool) -> Any:
    small = adapt(skeleton(written), MoEConfig(), precise=True, **options).eval().requires_grad_(False)
    materialize(small, 0, torch.device("cpu"), torch.float64)
    noise = torch.Generator().manual_seed(0)
    for parameter in small.parameters():  # a weight that starts at zero would hide a path
        parameter.add_(0.1 * torch.randn(parameter.shape, generator=noise))
    return small


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=1e-9)


def _reads_weights(small: Any, inputs: torch.Tensor) -> bool:
    """Whether it gives other results, or none, with the same values in bf16. It spoils the model."""

    def outcome(dtype: torch.dtype) -> tuple[torch.Tensor, int]:
        for name in adaptable_matrices(small):
            small.get_parameter(name).data = small.get_parameter(name).bfloat16().to(dtype)
        with _CountingRoundings() as counting:
            return small.predict(inputs).hidden, counting.roundings

    try:
        (wide, usual), (narrow, roundings) = outcome(torch.float64), outcome(torch.bfloat16)
    except RuntimeError:
        return True
    return roundings > usual or not _same(wide, narrow)


class _CountingRoundings(TorchFunctionMode):
    """A rounding on the way to a discrete choice, as in a sparse indexer, seldom shows in a small result."""

    roundings = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.Tensor.to, torch.Tensor.type_as, torch.Tensor.type) and isinstance(result, torch.Tensor):
            self.roundings += result.dtype == torch.bfloat16 != args[0].dtype
        return result


def check_weights(name: str, carries: bool) -> dict[str, Any]:
    source = Source(name)
    shards, model = Shards(source), skeleton(source.config())
    conversion = Conversion(model, shards.names)
    ahead = bool(re.search(r'(nextn|mtp)\w*": *(true|[1-9[{])', json.dumps(source.config())))
    for each in conversion.left_over:
        if not ((foreign := conversion.is_foreign(each, ahead)) and carries):
            more = f" and {len(conversion.left_over) - 1} more" if len(conversion.left_over) > 1 else ""
            way_out = " model.implementation=transformers carries it to the export." * (
                foreign and bool(find_experts(model))
            )
            raise source.refusal(f"has the tensor {each}{more}, for which its config.json has no place.{way_out}")
    tensors = shards.listing()
    try:
        conversion.check(tensors)
    except ConfigError as error:
        raise source.refusal(str(error)) from None
    for name, twin in conversion.stored_twice():
        if not torch.equal(shards.read(name), shards.read(twin)):
            raise source.refusal(
                f"has tie_word_embeddings=true, but its {name} differs from its {twin}."
                " To use both, set it to false in config.json."
            )
    taken = {name: tensors[name] for unit in conversion.units for _, name in unit.sources}
    matrices = _held_narrow(model)
    narrow = [
        tensors[name][0] in ("BF16", QUANTISED)
        for unit in conversion.units
        if unit.target in matrices
        for _, name in unit.sources
    ]
    return {
        "in_bf16": all(narrow),
        "tokenizer_defaults": _tokenizer_defaults(source),
        "tensors": taken,
        "carried": [name for name in tensors if name not in taken],
    }


def _tokenizer_defaults(source: Source) -> dict[str, str]:
    """What its tokenizer's class would give, since an export's tokenizer is of the plain class."""
    try:
        folder = source.file("tokenizer_config.json").parent  # type: ignore[union-attr]
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # it has none, or one with code of its own
        return {}
    names = "padding_side", "truncation_side", "bos_token", "eos_token", "pad_token", "unk_token"
    return {name: str(value) for name in names if (value := getattr(tokenizer, name, None))}


def _held_narrow(model: Any) -> Collection[str]:
    if find_experts(model):
        return adaptable_matrices(adapt(model, MoEConfig()))
    return [name for name, each in model.named_parameters() if ".layers." in name and each.dim() == 2]


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the process that asked says what happened
    with contextlib.redirect_stdout(sys.stderr):
        reply = answer(sys.stdin.read())
    print(reply)
