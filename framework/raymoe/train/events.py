"""What a run tells whoever watches it. Only the first worker reports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Started:
    """The model is ready. `step` steps are already done: 0, or the step of the checkpoint that was loaded."""

    step: int
    parameters: int
    active_parameters: int
    device: str
    precision: str
    workers: int = 1  # the layout that runs, which a restart may have changed
    expert: int = 1
    context: int = 1
    pipeline: int = 1


@dataclass(frozen=True)
class Logged:
    """One line of metrics.jsonl: names with numbers, None for one that is not finite, or a layer's list of loads."""

    record: dict[str, Any]


@dataclass(frozen=True)
class Notice:
    """A warning for the user, such as a damaged checkpoint that was passed over."""

    text: str


Event = Started | Logged | Notice
Report = Callable[[Event], None]


class GuardedReport:
    """Once training has begun, holds the first error back. Its owner then stops the run, which saves."""

    def __init__(self, report: Report) -> None:
        self._report, self._begun = report, False
        self.error: Exception | None = None

    def __call__(self, event: Event) -> None:
        if self.error is not None:
            return
        try:
            self._report(event)
        except Exception as error:
            if not self._begun:
                raise
            self.error = error
        self._begun |= isinstance(event, Started)

    def check(self) -> None:
        if self.error is not None:
            raise self.error
