"""Keeps a log that the caller's `report` cannot write from costing the steps since the last checkpoint."""

from raymoe.train.events import Event, Report, Started


class GuardedReport:
    """Once training has begun, holds the first OSError back. Its owner then stops the run, which saves.

    Any other exception passes at once: it is how a caller rejects a step, which must then not become the checkpoint.
    """

    def __init__(self, report: Report) -> None:
        self._report, self._begun = report, False
        self.error: OSError | None = None

    def __call__(self, event: Event) -> None:
        if self.error is not None:
            return
        try:
            self._report(event)
        except OSError as error:
            if not self._begun:
                raise
            self.error = error
        self._begun |= isinstance(event, Started)

    def check(self) -> None:
        if self.error is not None:
            raise self.error
