"""Runs the CUDA branches on CPU tensors that say they are on a GPU, and counts host syncs and bytes moved.

A tensor is on cuda:0 unless it is known to be elsewhere, so a model is built first, outside. Nothing here is timed.
"""

import contextlib
import functools
import math
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from raymoe.ops import gpu

HOST, CUDA = torch.device("cpu"), torch.device("cuda", 0)
FACTORIES = (
    "empty",
    "zeros",
    "ones",
    "full",
    "arange",
    "rand",
    "randn",
    "randint",
    "tensor",
    "as_tensor",
    "from_numpy",
)
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "_scaled_dot_product")
WAITS = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", "_unique2", "unique_consecutive")
MOVE_NOTHING = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "resize", "_unsafe_view")
ONLY_WRITE = ("copy", "fill", "zero", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like")
# Of each Triton kernel that multiplies, the places of its two operands and its product. All others count.
MULTIPLIED = {"up_kernel": (0, 1, 6), "project_kernel": (0, 1, 3), "up_gradient_kernel": (0, 1, 6)}
MULTIPLIED |= {"weight_gradient_kernel": (0, 1, 4)}
LARGE = 2**20  # elements


class PretendCuda(TorchDispatchMode):
    """With `hollow`, operators on large float tensors and Triton's kernels are counted but not run."""

    def __init__(self, *, generation: int = 9, triton: bool = True, hollow: bool = False) -> None:
        super().__init__()
        self.syncs, self.moved, self.kernels = Counter[str](), Counter[str](), Counter[str]()
        self._generation, self._triton, self._hollow = generation, triton, hollow
        self._places: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.device] = weakref.WeakKeyDictionary()

    def place(self, tensor: Tensor) -> torch.device | None:
        return self._places.get(tensor.untyped_storage())

    def device_of(self, tensor: Tensor) -> torch.device:
        return torch.device("meta") if tensor.is_meta else self.place(tensor) or CUDA

    def put(self, tensor: Tensor, device: torch.device) -> Tensor:
        self._places[tensor.untyped_storage()] = CUDA if device == torch.device("cuda") else device
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0].removesuffix("_")
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if func.is_view or func.namespace != "aten":
            return func(*args, **kwargs)
        known = [(self.place(each), each.dim()) for each in inputs]
        places = {place for place, axes in known if place and (axes or place != HOST)}
        if len(places) > 1 and name != "copy":
            raise RuntimeError(f"{func} got tensors on {' and '.join(sorted(map(str, places)))}.")
        place = next(iter(places), HOST if known and all(place == HOST for place, _ in known) else None)
        if HOST in places and name != "copy" and any(each is None and axes for each, axes in known):
            place = HOST if name in ("index", "index_put") and known[0][0] == HOST else self._mixed(func, inputs)
        if place != HOST and self._waits(name, args, kwargs, inputs):
            self._sync(name)
        result = self._run(func, name, args, kwargs, inputs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        for each in outputs if place and name != "copy" else ():
            self.put(each, place)
        if name == "copy" and (self.place(args[0]) == HOST) != (self.place(args[1]) == HOST) and len(args) < 3:
            self._sync("a blocking copy")
        if place != HOST and name not in MOVE_NOTHING and not name.startswith(PRODUCTS):
            self.moved[name] += sum(map(_bytes, inputs[name in ONLY_WRITE :] + outputs))
        return result

    def _mixed(self, func: Any, inputs: list[Tensor]) -> torch.device:
        """PyTorch's own C++ makes temporaries, which could be anywhere. A parameter is on the GPU."""
        if any(isinstance(each, torch.nn.Parameter) for each in inputs):
            raise RuntimeError(f"{func} got tensors on cpu and cuda:0.")
        return HOST

    def _waits(self, name: str, args: Any, kwargs: Any, inputs: list[Tensor]) -> bool:
        if name == "_grouped_mm":
            return self._generation not in (9, 10) or args[0].dtype != torch.bfloat16
        by_mask = name in ("index", "index_put") and any(
            each is not None and each.dtype == torch.bool for each in args[1]
        )
        return name in WAITS or by_mask or (name == "repeat_interleave" and kwargs.get("output_size") is None)

    def _run(self, func: Any, name: str, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        large = self._hollow and any(each.is_floating_point() and each.numel() > LARGE for each in inputs)
        if large and func._schema.is_mutable:
            return kwargs.get("out", args[0]) if func._schema.returns else None
        if large:
            shaped, named = tree_map_only(Tensor, lambda each: _like(each, "meta"), (args, kwargs))
            return tree_map_only(
                Tensor, _hollow, func(*shaped, **named | ({"device": "meta"} if "device" in named else {}))
            )
        if func is torch.ops.aten.addmm.dtype_out:  # only CUDA has it
            return kwargs["out"].copy_(torch.addmm(*(each.to(args[3]) for each in args[:3])))
        return func(*args, **kwargs)

    def _sync(self, what: str) -> None:
        ours = [
            frame
            for frame in traceback.extract_stack()
            if "/raymoe/" in frame.filename or "transformers" in frame.filename
        ]
        callers = [frame.name for frame in ours if not frame.filename.endswith("ops/gpu.py")]
        self.syncs[f"{what} in {callers[-1] if callers else 'the caller'}"] += 1

    @contextlib.contextmanager
    def running(self) -> Iterator["PretendCuda"]:
        def as_cpu(function: Callable[..., Any], at: int = 0) -> Callable[..., Any]:
            return lambda *args, **kwargs: function(
                *("cpu" if i == at and each == "cuda" else each for i, each in enumerate(args)), **kwargs
            )

        def moved(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(
                *args, **{k: v for k, v in kwargs.items() if k != "copy"}
            )
            device = self.device_of(args[0]) if args and isinstance(args[0], Tensor) else device
            before = self.device_of(tensor)
            if device is None or device == before or (device == torch.device("cuda") and before == CUDA):
                return to(tensor, dtype=dtype or tensor.dtype, copy=kwargs.get("copy", False))
            if HOST in (before, device) and not non_blocking:
                self._sync("a blocking copy")
            return self.put(to(tensor, dtype=dtype or tensor.dtype, copy=True), device)

        def made(factory: Callable[..., Tensor], *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
            if device is None and args and isinstance(args[0], Tensor):
                return factory(*args, **kwargs)
            device = torch.device(device or HOST)
            if device != HOST and factory.__name__ in ("tensor", "as_tensor"):
                self._sync("a blocking copy")
            with _disable_current_modes() if device == HOST else contextlib.nullcontext():
                return (
                    self.put(factory(*args, **kwargs), device)
                    if device.type != "meta"
                    else factory(*args, device=device, **kwargs)
                )

        def like(tensor: Tensor, device: Any = None, **kwargs: Any) -> Tensor:
            if device is None or torch.device(device).type == "meta":
                return empty_like(tensor, device=device, **kwargs)
            return self.put(empty_like(tensor, device=HOST, **kwargs), torch.device(device))

        def listed(tensor: Tensor) -> Any:
            if self.device_of(tensor) != HOST:
                self._sync("tolist")
            return tolist(tensor)

        def launch(kernel: Any, grid: Any) -> Callable[..., None]:
            def run(*arguments: Any, **options: Any) -> None:
                tensors, name = (
                    {at: each for at, each in enumerate(arguments) if isinstance(each, Tensor)},
                    kernel.fn.__name__,
                )
                if len({self.device_of(each) for each in tensors.values()}) > 1:
                    raise RuntimeError(f"{name} got tensors on several devices.")
                self.kernels[name] += 1
                self.moved[name] += sum(
                    _bytes(each) for at, each in tensors.items() if at not in MULTIPLIED.get(name, ())
                )
                self.moved[name] += _bytes(arguments[0]) * (name == "cross_entropy_kernel")  # it writes them too
                if not self._hollow:
                    with self._suspended():
                        kernel.run(*arguments, grid=grid, warmup=False, **options)

            return run

        from triton.runtime.jit import KernelInterface

        to, tolist, empty_like = Tensor.to, Tensor.tolist, torch.empty_like
        event = SimpleNamespace(record=lambda: None, query=lambda: True, elapsed_time=lambda _: 0.0)
        self._on_tensors = {
            "device": property(self.device_of),
            "is_cuda": property(lambda tensor: self.device_of(tensor).type == "cuda"),
            "is_cpu": property(lambda tensor: self.device_of(tensor) == HOST),
            "to": moved,
            "cpu": lambda tensor: tensor.to(HOST),
            "pin_memory": lambda tensor: tensor,
            "tolist": listed,
            "new_tensor": lambda tensor, data, **kwargs: torch.tensor(
                data, **{"dtype": tensor.dtype, "device": tensor.device} | kwargs
            ),
        }
        patches = [
            *((torch, name, functools.partial(made, getattr(torch, name))) for name in FACTORIES),
            (torch, "empty_like", like),
            *((torch, name, as_cpu(getattr(torch, name))) for name in ("is_autocast_enabled", "get_autocast_dtype")),
            (torch.autocast, "__init__", as_cpu(torch.autocast.__init__, 1)),
            (torch.cuda, "get_device_capability", lambda device=None: (self._generation, 0)),
            (torch.cuda, "device_of", contextlib.nullcontext),
            (torch.cuda, "Event", lambda **_: event),
            (gpu, "has_triton", lambda device: self._triton and device.type == "cuda"),
            (varlen, "varlen_attn", self._variable_length),
            (KernelInterface, "__getitem__", launch),
        ]
        with contextlib.ExitStack() as stack:
            for holder, name, replacement in patches:
                stack.enter_context(mock.patch.object(holder, name, replacement))
            stack.enter_context(mock.patch.multiple(Tensor, create=True, **self._on_tensors))
            yield stack.enter_context(self)

    @contextlib.contextmanager
    def _suspended(self) -> Iterator[None]:
        """Triton's interpreter must see the tensors as they are."""
        own = {name: getattr(torch._C.TensorBase, name) for name in self._on_tensors}
        with _disable_current_modes(), mock.patch.multiple(Tensor, **own):
            yield

    def _variable_length(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bounds: Tensor,
        _: Tensor,
        longest: int,
        __: int,
        *,
        scale: Any,
        window_size: Any,
    ) -> Tensor:
        """As the flash kernel is documented, and with its demands."""
        assert q.dtype.itemsize == 2 and bounds.dtype == torch.int32 and bounds.is_cuda and window_size[1] == 0
        self.kernels["varlen_attn"] += 1
        with self._suspended():
            lengths = bounds.diff().tolist()
            assert max(lengths) == longest and sum(lengths) == len(q) and q.shape[2] == v.shape[2]
            mixed = []
            for part in zip(*(each.transpose(0, 1)[None].split(lengths, dim=2) for each in (q, k, v)), strict=True):
                seen = torch.ones(2 * [part[0].shape[2]], dtype=torch.bool).tril()
                seen = seen.triu(-window_size[0]) if window_size[0] >= 0 else seen
                mixed.append(F.scaled_dot_product_attention(*part, seen, scale=scale, enable_gqa=True))
            return self.put(torch.cat(mixed, dim=2)[0].transpose(0, 1).contiguous(), CUDA)


def _bytes(tensor: Tensor) -> int:
    """A broadcast is read once."""
    return tensor.itemsize * math.prod(
        size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride
    )


def _like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _hollow(shaped: Tensor) -> Tensor:
    """Pages that are never touched cost nothing. A small result may be a router's logits, and so is random."""
    tensor = _like(shaped, "cpu")
    return tensor if tensor.numel() > LARGE else tensor.normal_() if tensor.is_floating_point() else tensor.zero_()
