"""`launch report`: one HTML page, with no script and nothing to fetch."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import ClassVar

from raymoe.config import RaymoeError
from raymoe.config.keys import key
from raymoe.output import tell
from raymoe.run.history import History
from raymoe.run.saved import SavedRun, read_run
from raymoe.storage import StoragePath
from raymoe_launch.cli import parse_options
from raymoe_launch.loading import RunOptions
from raymoe_launch.report.charts import Markup, section, tag
from raymoe_launch.report.metrics import read_metrics
from raymoe_launch.report.run import TITLE, preferences, run_page
from raymoe_launch.report.sweep import SweepPage
from raymoe_launch.sweep_folder import Trial, read_trials

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


@dataclass
class ReportOptions(RunOptions):
    """Writes report.html into the folder of a run or a sweep, finished or not."""

    borrowed: ClassVar[dict[str, str]] = {"cluster.device": ""}

    tokens: int = key(
        65_536,
        "Held-out tokens to route, to find what each expert prefers. 0 leaves that out, and loads no model.",
        at_least=0,
        at_most=10**8,
    )


def main(arguments: Sequence[str]) -> None:
    options = parse_options(ReportOptions, "report", arguments)
    folder = StoragePath(options.location)
    folder.check_reachable("run.dir")
    trials = read_trials(folder)
    if trials is None:
        saved = read_run(options.location)
        body = run_page(saved.dir.name, saved, read_metrics(History(saved.dir)), _preferences(saved, options))
    else:
        body = _sweep(folder, trials, options)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("title", f"{folder.name} · raymoe"),
        tag("style", Markup((files(__name__) / "style.css").read_text("utf-8"))),
    )
    page = folder / "report.html"
    page.write_bytes(f"<!doctype html>\n{tag('html', head, tag('body', *body), lang='en')}\n".encode())
    print(page)


def _sweep(folder: StoragePath, trials: list[Trial], options: ReportOptions) -> list[Markup]:
    """The tables and the curves, and then the best trial's own page."""
    page = SweepPage(folder, trials)
    if not page.best:
        return page.parts()
    title, saved = page.best
    return [*page.parts(), *run_page(title, saved, read_metrics(History(saved.dir)), _preferences(saved, options))]


def _preferences(saved: SavedRun, options: ReportOptions) -> Markup:
    if not options.tokens or not (saved.config.model.custom or saved.config.model.moe_layers):
        return Markup()
    try:
        return preferences(options.load(saved), options.tokens)
    except RaymoeError as error:
        if options.step != "last" or len(options.changes) > 1:  # the user asked for something that cannot be had
            raise
        tell(f"The page leaves out the tokens that each expert prefers: {error}")
        return section(TITLE, f"Left out: {error}")
