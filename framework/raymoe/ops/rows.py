"""Moving rows by an index that may repeat. Each device has a different operator whose sums come in a fixed order."""

from torch import Tensor


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    return x[index] if x.is_cuda else x.index_select(0, index)


def add_rows_(y: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    return y.index_put_((index,), rows, accumulate=True) if y.is_cuda else y.index_add_(0, index, rows)
