"""What a benchmark finds, as plain data."""

import operator
from dataclasses import dataclass, field
from typing import Any, Literal

MIB = 2**20

Row = dict[str, Any]
_HOLDS = {"at least": operator.ge, "at most": operator.le, "below": operator.lt}


@dataclass
class Target:
    figure: str
    measured: float
    relation: Literal["at least", "at most", "below"]
    bound: float
    unit: str = "x"
    met: bool = field(init=False)

    def __post_init__(self) -> None:
        self.measured = float(self.measured)  # JSON takes none of numpy's
        self.met = _HOLDS[self.relation](self.measured, self.bound)


@dataclass
class Plot:
    """Column `y` of a table against column `x`, with a colour for each value of column `series`."""

    kind: Literal["bars", "lines"]
    table: str
    x: str
    y: str
    series: str
    log: bool = False


@dataclass
class Result:
    notes: list[str]
    tables: dict[str, list[Row]]
    targets: list[Target]
    plots: list[Plot] = field(default_factory=list)


def pick(rows: list[Row], column: str, **where: object) -> Any:
    """The value in `column` of the one row that has the values in `where`."""
    (row,) = (row for row in rows if where.items() <= row.items())
    return row[column]
