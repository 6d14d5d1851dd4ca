"""What a decoder remembers of the positions so far, so that generation computes each only once."""

from torch import Tensor

from raymoe.ops.attention import KeysAndValues
from raymoe.ops.rotary import Rotary


class Cache:
    def __init__(self, layers: int, rotary: Rotary) -> None:
        self.rotary = rotary
        self.attention = [KeysAndValues(len(rotary.cos)) for _ in range(layers)]
        self.taken: dict[int, Tensor] = {}  # by layer, [B, E] requests so far, which count against capacity

    def __len__(self) -> int:
        return self.attention[0].length

    def next_rotary(self, count: int) -> Rotary:
        start, room = len(self), len(self.rotary.cos)
        if start + count > room:
            raise ValueError(f"The cache holds {start} of model.seq_len={room} positions, so {count} more do not fit.")
        return Rotary(*(table[start : start + count] for table in self.rotary))

    def clear(self) -> None:
        self.taken.clear()
        for layer in self.attention:
            layer.length = 0
