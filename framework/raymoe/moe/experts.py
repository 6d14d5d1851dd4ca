"""One worker's SwiGLU experts, in stacked weights."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.profiler import record_function

from raymoe.config import ConfigError, MoEConfig
from raymoe.config.seeds import derive_seed
from raymoe.moe.dispatch import Deliveries, Dispatcher
from raymoe.moe.weights import draw_
from raymoe.ops.experts import choose_kernel
from raymoe.ops.experts.routes import RoutingPlan
from raymoe.ops.linear import compute_type
from raymoe.parallel.mesh import ExpertShard
from raymoe.parallel.meter import Meter

# Workers build a group's layers in one order, so a layer's ordinal tells whether they are at the same one.
_LAYERS_BUILT: dict[str, Iterator[int]] = defaultdict(itertools.count)


def _under_present_autocast(function: Callable[[], Tensor], device: str) -> Callable[[], Tensor]:
    enabled = torch.is_autocast_enabled(device)

    def call() -> Tensor:
        with torch.autocast(device, enabled=enabled):  # as a decorator, it would stop torch.compile
            return function()

    return call


class Experts(ExpertShard):
    def __init__(self, width: int, config: MoEConfig, group: ProcessGroup | None, overlap: bool) -> None:
        super().__init__()
        rank, workers = (0, 1) if group is None else (group.rank(), group.size())
        if config.experts % workers:
            raise ConfigError(f"experts={config.experts} does not divide by the group's {workers} workers.")
        held = config.experts // workers
        self.ids = range(rank * held, (rank + 1) * held)
        self.group = group if workers > 1 else None
        self._ordinal = 0 if group is None else next(_LAYERS_BUILT[group.group_name])
        self.kernel, self.overlap, self.meter = config.kernel, overlap, Meter()
        self.w_in = nn.Parameter(torch.empty(held, 2 * config.hidden, width))  # the gate's rows, then the up's
        self.w_out = nn.Parameter(torch.empty(held, width, config.hidden))
        if self.group is not None:
            from raymoe.parallel.state import spread_state  # DTensors are slow to import

            spread_state(self)

    def initialize(self, seed: int, output_gain: float) -> None:
        for slot, expert in enumerate(self.ids):
            draw_(self.w_in.detach()[slot], derive_seed(seed, "in", expert))
            draw_(self.w_out.detach()[slot], derive_seed(seed, "out", expert), output_gain)

    def forward(
        self,
        tokens: Tensor,
        gates: Tensor,
        plan: RoutingPlan,
        kept: Deliveries | None = None,
        meanwhile: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """For each of [T, D] tokens, the sum of its experts' outputs, weighted by the routes' [R] gates.

        `meanwhile` gives [T, D] more to add, and runs while the tokens travel.
        """
        dtype = compute_type(tokens)
        kernel = choose_kernel(self.kernel, tokens.device, dtype, len(self.ids))
        meanwhile = _under_present_autocast(meanwhile, tokens.device.type) if meanwhile else None
        with torch.autocast(tokens.device.type, enabled=False), record_function("raymoe.experts"):
            x, w_in, w_out = (tensor.to(dtype).contiguous() for tensor in (tokens, self.w_in, self.w_out))
            if self.group is None:
                self.meter.routes += len(plan.token)
                y = kernel(x, gates, plan, w_in, w_out)
                return y + meanwhile() if meanwhile else y
            return Dispatcher(self.group, self.meter, kernel, self.overlap, self._ordinal)(
                x, gates, plan, w_in, w_out, kept, meanwhile
            )
