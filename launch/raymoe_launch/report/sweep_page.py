"""The page of a sweep: its trials, ranked, and the curves of the best on shared axes."""

from collections import Counter

from raymoe.storage import StoragePath
from raymoe_launch.report.charts import COLOURS, Line, chart
from raymoe_launch.report.digest import Digest
from raymoe_launch.report.markup import Markup, loss_text, section, table, tag
from raymoe_launch.sweep_folder import Trial

CURVES_OF = len(COLOURS)
CHARTS = {"val_loss": "Validation loss", "loss": "Training loss", "grad_norm": "Gradient norm"}


def sweep_page(place: StoragePath, trials: list[Trial], read: list[tuple[int, Digest]], start: int) -> list[Markup]:
    """`read` has the rank and the metrics of each trial whose curves are drawn."""
    colours = {rank: colour for (rank, _), colour in zip(read, COLOURS, strict=False)}
    swept = list(dict.fromkeys(name for trial in trials for name in trial.overrides))
    rows = [
        (
            tag("span.swatch", str(rank), style=f"--c:{colours.get(rank, 'none')}"),
            "none" if trial.val_loss is None else loss_text(trial.val_loss),
            *(tag("code", trial.overrides.get(name, "")) for name in swept),
            f"{trial.step or 0:,}",
            tag("span.alarm" if trial.error else "span", trial.status, tag("small.error", trial.error or "")),
            trial.folder,
        )
        for rank, trial in enumerate(trials, 1)
    ]
    heads = ("Rank", "Validation loss", *swept, "Step", "Status", "Folder")
    charts = [
        chart(title, [Line(f"rank {rank}", metrics.curves[name], colours[rank]) for rank, metrics in read], start=start)
        for name, title in CHARTS.items()
    ]
    statuses = ", ".join(f"{count:,} {status}" for status, count in Counter(trial.status for trial in trials).items())
    return [
        tag("header", tag("h1", place.name), tag("p.about", f"A sweep of {len(trials):,} trials: {statuses}")),
        section("Trials", "", table(heads, rows, numeric=("Validation loss", "Step"))),
        section("Curves", f"Of the best {len(read)}." if len(read) == CURVES_OF else "", tag("div.charts", *charts)),
    ]
