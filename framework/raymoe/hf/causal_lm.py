"""Adapts a `transformers` causal MoE in place, and gives it what the trainer and generation ask of a model."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raymoe.config import ConfigError, MoEConfig
from raymoe.hf.decoder_family import balance_scale
from raymoe.hf.experts import AdaptedExperts, adapt_experts
from raymoe.hf.kernels import ATTENTION, use_our_norms
from raymoe.hf.routing import AdaptedLayer, Call, Rows, scale_inputs
from raymoe.hf.skeleton import find_blocks, find_decoder, find_experts, find_head, quietly, setting
from raymoe.model.interface import ModelOutput, moe_layers
from raymoe.ops.gpu import to_device
from raymoe.ops.linear import Linear
from raymoe.ops.mixing import Documents
from raymoe.torch_private import pytree


def adapt(
    model: Any, moe: MoEConfig, capacity: int | None = None, *, precise: bool = False, our_attention: bool = False
) -> Any:
    """`moe` says how to balance and compute the experts. With `precise`, for fp64, nothing is cast down to fp32.

    `our_attention` is for `predict` alone.
    """
    if not (found := find_experts(model)):
        raise ConfigError(f"{type(model).__name__} has no routed experts that are kept as stacks.")
    if any(isinstance(experts, AdaptedExperts) for experts in found.values()):
        raise ConfigError("This model is parallelized already.")
    if not isinstance(find_head(model), nn.Linear) or setting(model.config, "is_encoder_decoder"):
        raise ConfigError(f"{type(model).__name__} is no causal language model with a linear head.")
    blocks, call = list(find_blocks(model).values()), Call()
    for name, module in found.items():
        parent = model.get_submodule(name.rpartition(".")[0])
        gets_no_routes = len(inspect.signature(module.forward).parameters) == 1
        experts = adapt_experts(module, name, moe.kernel)
        experts.layer = layer = AdaptedLayer(parent, experts, moe, capacity, call).train(module.training)
        if gets_no_routes:
            if layer.router.config.top_k != 1 or not hasattr(parent, "shared_expert"):
                raise ConfigError(f"{name} are given no routes, which works only with one expert for each token.")
            parent.forward = functools.partial(scale_inputs, parent)
    find_decoder(model).register_forward_pre_hook(functools.partial(_begin, call), with_kwargs=True)
    model.register_forward_pre_hook(functools.partial(_note_mask, call), with_kwargs=True)
    model.register_forward_hook(functools.partial(_forget_mask, call), always_call=True)
    for block in blocks:
        block.register_forward_hook(functools.partial(_restore_in_backward, call))
        for module in block.modules():
            if type(module) is nn.Linear:
                module.__class__ = Linear
        use_our_norms(block)
        if precise:  # here too, since a rerun in backward is not within the model's call
            block.forward = promoting(block.forward)
    if precise and type(head := find_head(model)) is not nn.Linear:  # nor is the loss
        head.forward = promoting(head.forward)
    lm = _LanguageModel(model, call, precise, our_attention)
    vars(model).update(blocks=blocks, predict=lm.predict, ends=(model.get_input_embeddings(), find_head(model)))
    vars(model)["context"] = None  # a `ContextSplit`, once it is given one
    if capacity is None:  # its cache would not count the requests
        vars(model).update(new_cache=_Cache, next_logits=lm.next_logits)
    return model


def balance_weight(model: Any) -> float | None:
    """As strong as the config of an adapted model says, or None where it says nothing."""
    config, layers = model.config.get_text_config(), list(moe_layers(model))
    if (alpha := _strength(config, "aux_loss_alpha")) is not None:  # DeepSeek's, which is for each layer as ours is
        return alpha
    named = [_strength(holder, "router_aux_loss_coef") for holder in (model, config)]
    strength = next((each for each in named if each is not None), None)
    return strength and strength * balance_scale(layers[0].router.config.top_k, len(layers))


def z_weight(model: Any) -> float:
    return (_strength(model.config.get_text_config(), "router_z_loss_coef") or 0.0) / len(moe_layers(model))


def _strength(holder: Any, name: str) -> float | None:
    value = setting(holder, name)
    if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise ConfigError(f"Its config.json has {name}={value!r}, which must be a number from 0 up.")
    return value


def _begin(call: Call, decoder: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    given = _named(decoder, arguments) | options
    inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    paddings = call.padding, _padding(given), call.outer_padding
    call.rows = Rows(1 if inputs is None else len(inputs), next((each for each in paddings if each is not None), None))


def _note_mask(call: Call, model: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """A multimodal model may make another form of it, before its decoder sees it."""
    call.outer_padding = _padding(_named(model, arguments) | options)


def _forget_mask(call: Call, *_: object) -> None:
    call.outer_padding = None


def _named(module: nn.Module, arguments: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(inspect.signature(module.forward).parameters, arguments, strict=False)) if arguments else {}


def _padding(given: dict[str, Any]) -> Tensor | None:
    mask = given.get("attention_mask")
    return mask == 0 if isinstance(mask, Tensor) and mask.dim() == 2 else None


def _restore_in_backward(call: Call, _block: nn.Module, _arguments: object, result: Any) -> None:
    """A block may be run again, by anyone's activation checkpointing, after a later batch has been through it."""
    rows = call.rows
    for tensor in pytree.tree_leaves(result):
        if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
            tensor.register_hook(lambda _: setattr(call, "rows", rows))


class _Cache:
    def __init__(self, _positions: int | None = None) -> None:
        self.clear()

    def __len__(self) -> int:
        return self.length

    def clear(self) -> None:
        self.inner, self.length = None, 0


class _LanguageModel:
    def __init__(self, model: Any, call: Call, precise: bool, our_attention: bool) -> None:
        self._model, self._call, self._decoder = model, call, find_decoder(model)
        self._wrap: Callable[[Callable[..., Any]], Callable[..., Any]] = promoting if precise else _unchanged
        self._projection = find_head(model)
        self._head: _Head | None = None
        self._our_attention, self._attention = our_attention, False
        self._their_attention = self._decoder.config._attn_implementation  # type: ignore[union-attr]

    def predict(self, inputs: Tensor, padding: Tensor | None = None, documents: Tensor | None = None) -> ModelOutput:
        """Pads come last in their rows, so causality hides them. Positions that start again keep documents apart."""
        options: dict[str, Any] = {"use_cache": False, "output_router_logits": False}
        context, runs = self._model.context, None if documents is None else Documents(documents)
        if runs or context:
            positions = torch.arange(inputs.shape[1] * (context.size if context else 1), device="cpu")
            positions = positions - runs.first if runs else positions.expand(len(inputs), -1)
            options["position_ids"] = to_device(
                (context.own(positions, 1) if context else positions).clone(), inputs.device
            )
            options |= {"raymoe_documents": runs, "raymoe_context": context} if self._our_attention else {}
        self._attend(self._our_attention)
        seen: dict[str, Any] = {}

        def before_head(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            seen["hidden"] = arguments[0]
            return arguments[0][:1, :1].detach()

        self._call.padding, projection = padding, self._projection
        try:
            with (
                self._decoder.register_forward_hook(lambda *call: seen.update(kind=type(call[2]))),
                projection.register_forward_pre_hook(before_head),
                self._model.register_forward_hook(lambda *_: seen["hidden"], prepend=True),  # before FSDP's
            ):
                hidden = self._wrap(self._model)(input_ids=inputs, **options)
        finally:
            self._call.padding = None
        self._head = self._head or _Head(projection, self._wrap(functools.partial(self._after_head, seen["kind"])))
        if self._head.scale is None:
            return ModelOutput(hidden, self._head)
        return ModelOutput(hidden if self._head.scale == 1 else hidden * self._head.scale, projection)

    def _attend(self, ours: bool) -> None:
        """It stays so until the next call, for any rerun in backward."""
        if ours != self._attention:
            with quietly():
                self._decoder.set_attn_implementation(ATTENTION if ours else self._their_attention)  # type: ignore[operator]
            self._attention = ours

    def _after_head(self, kind: type, products: Tensor) -> Tensor:
        """What the model's own forward makes of its head's [1, T, vocab] products, such as a scale or a soft cap."""
        model, projection = self._model, self._projection
        ids, nothing = products.new_zeros(1, 1, dtype=torch.int64), products.new_zeros(1, 1, projection.in_features)
        with _returning(self._decoder, kind(last_hidden_state=nothing)), _returning(projection, products):
            return type(model).forward(model, input_ids=ids, use_cache=False, output_router_logits=False).logits

    @torch.no_grad()
    def next_logits(self, inputs: Tensor, cache: _Cache) -> Tensor:
        self._attend(ours=False)
        output = self._wrap(self._model)(input_ids=inputs, cache=cache.inner, use_cache=True, logits_to_keep=1)
        cache.inner, cache.length = output.cache, cache.length + inputs.shape[1]
        return output.logits[:, -1]


class _Head(nn.Module):
    """`scale` is a number if the logits are only a multiple of the products, which the fused loss can then take."""

    def __init__(self, projection: nn.Linear, after: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.projection, self._after = projection, after
        powers = 2.0 ** (torch.arange(projection.out_features, device=projection.weight.device) % 16).double()
        with torch.enable_grad(), torch.autocast(powers.device.type, enabled=False):
            ratios = after(powers[None, None]).flatten()
        is_multiple = (
            ratios.shape == powers.shape and not ratios.requires_grad and bool((ratios == ratios[0] * powers).all())
        )
        self.scale = float(ratios[0]) if is_multiple and projection.bias is None else None

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self._after(self.projection(hidden).reshape(1, -1, self.projection.out_features))
        return logits.reshape(*hidden.shape[:-1], logits.shape[-1])


def _returning(module: nn.Module, result: object) -> contextlib.AbstractContextManager[None]:
    return replacing(module, lambda *_, **__: result)


@contextlib.contextmanager
def replacing(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({"forward": before} if before else {})


def _unchanged(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def promoting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Most families cast their norms and routers to fp32. Within the result, that means fp64."""
    return functools.partial(_promoted, function)


def _promoted(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    with _Promoting():
        return function(*arguments, **options)


class _Promoting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [torch.float64 if each is torch.float32 else each for each in args]
        kwargs = {name: torch.float64 if each is torch.float32 else each for name, each in (kwargs or {}).items()}
        result = (Tensor.double if func is Tensor.float else func)(*args, **kwargs)
        return result.double() if type(result) is Tensor and result.dtype == torch.float32 else result
