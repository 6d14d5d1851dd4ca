"""The page of a run, with its curves, routing, speed and config."""

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from raymoe.config import Config
from raymoe.config.overrides import spelled
from raymoe.config.targets import TARGET
from raymoe.hf.published import architecture_of
from raymoe.run.saved import SavedRun
from raymoe_launch.report.charts import (
    COLOURS,
    Line,
    Markup,
    chart,
    heatmap,
    heatmap_key,
    loss_text,
    percent,
    printable,
    section,
    share,
    short,
    table,
    tag,
    tiles,
)
from raymoe_launch.report.metrics import CURVES, STARVED, TIME, Curve, Metrics, recent_means
from raymoe_launch.report.speed import Speed

if TYPE_CHECKING:
    from raymoe.inference import TrainedModel

MOST_EXTRAS = 24  # charts of the metrics that a loss or a callback adds
NAMED_LAYERS = 4  # in a legend. The colours of the others lie between theirs
NAMED_EXPERTS = 32  # in a cell of the table
TITLE = "Tokens that each expert prefers"
TOKENS_EACH = 10
MOST_TOKENS = 8192  # on the page. With many experts each gets fewer,
MOST_EXPERTS = 2048  # and beyond this only each layer's busiest are shown
OPEN_EXPERTS = 64  # further layers start folded


def run_page(title: str, saved: SavedRun, metrics: Metrics, preferences: Markup) -> list[Markup]:
    config, curves, start = saved.config, metrics.curves, metrics.start(saved.config)
    routing, speed, draw = Routing(metrics, start), Speed(metrics, config), functools.partial(chart, start=start)
    validated = curves["val_loss"].steps
    earlier = f" at {validated[-1]:,}" if len(validated) and validated[-1] < metrics.step else ""
    figures = {
        f"Validation loss{earlier}": _last(curves["val_loss"]),
        "Training loss": _last(curves["loss"]),
        "Steps" if saved.finished else f"Steps so far, of {config.train.steps:,}": f"{metrics.step:,}",
    }
    if not config.model.custom:  # whose size only its own code knows
        size = architecture_of(config.model, None if config.model.is_decoder else saved.source()).sizes
        figures["Parameters"] = short(size.total, 3)
        if config.model.moe_layers:
            figures["Active for a token"] = short(size.active, 3)
    figures |= routing.figures()
    losses = [Line("training", curves["loss"]), Line("validation", curves["val_loss"], COLOURS[1])]
    first = [
        draw("Loss", losses),
        draw("Gradient norm", [Line("", curves["grad_norm"])]),
        draw("Learning rate", [Line("", curves["lr"])], zero=True),
    ]
    extras = [name for name in curves if name not in CURVES and not TIME.match(name)]
    more = [draw(name, [Line("", curves[name])]) for name in extras[:MOST_EXTRAS]]
    if routing.layers:
        first += routing.main_charts()
        more = [draw("Auxiliary loss", [Line("", curves["aux_loss"])], zero=True), *routing.more_charts(), *more]
    return [
        tag("header", tag("h1", title), tag("p.about", _described(config)), tiles(figures)),
        section("Curves", "", tag("div.charts", *first)),
        routing.load_maps(),
        speed.time(),
        speed.balance(),
        preferences,
        routing.by_layer(),
        section("More curves", "", tag("div.charts", *more)) if more else Markup(),
        section("Config", "The keys that differ from their defaults.", _changed_keys(saved)),
    ]


def _last(curve: Curve) -> str:
    return loss_text(curve.values[-1]) if len(curve.values) else "none yet"


def _described(config: Config) -> str:
    model, moe = config.model, config.model.moe
    parts = [f"{model.layers} layer{'s' * (model.layers != 1)} of width {model.width}"]
    if model.custom:
        parts = [model.custom[TARGET]]
    elif model.moe_layers:
        parts.append(f"top {moe.top_k} of {moe.experts} experts")
        parts.append("dropless" if model.capacity is None else f"capacity factor {moe.capacity_factor:g}")
    else:
        parts.append("dense, so there is no routing to show")
    return " · ".join([*parts, f"{config.train.global_batch} sequences of {model.seq_len} tokens a step"])


def _changed_keys(saved: SavedRun) -> Markup:
    defaults, usual = Config().flat(), Config().resolved().flat()
    keys = [(name, value) for name, value in saved.config.flat().items() if value not in (defaults[name], usual[name])]
    keys += [
        (f"{name}, up to step {each['step']:,}", was) for each in saved.earlier for name, was in each["keys"].items()
    ]
    rows = [(name, tag("code", spelled(value))) for name, value in keys]
    return table(("Key", "Value"), rows)


class Routing:
    def __init__(self, metrics: Metrics, start: int) -> None:
        self.metrics, self.start = metrics, start
        self.chart = functools.partial(chart, start=start)
        self.layers = metrics.experts()
        self.loads = {layer: metrics.loads(layer, experts) for layer, experts in self.layers.items()}
        self.recent = {layer: recent_means(loads) for layer, loads in self.loads.items() if len(loads.steps)}

    def figures(self) -> dict[str, str]:
        if not self.recent:
            return {}
        dead = sum(int((loads.values[-1] == 0).sum()) for loads in self.recent.values())
        return {
            "Requests dropped": percent(
                sum(self._lately(layer, "drop_rate") for layer in self.recent) / len(self.recent)
            ),
            "Dead experts": f"{dead:,} of {sum(self.layers.values()):,}",
        }

    def main_charts(self) -> list[Markup]:
        idle = [
            Line("dead: no request", self._count_at_most(0), COLOURS[4]),
            Line(
                f"starved: under {STARVED:g} of an even share",
                self._count_at_most(math.nextafter(STARVED, 0)),
                COLOURS[5],
            ),
        ]
        return [
            self.chart("Requests dropped", self._lines("drop_rate"), zero=True, least=0.01, label=share),
            self.chart("Dead experts", idle, zero=True, least=4),
            self.chart("Busiest expert's load, over the mean", self._lines("max_load")),
        ]

    def more_charts(self) -> list[Markup]:
        charts = [self.chart("Router entropy, in nats", self._lines("router_entropy"))]
        skipped = self._lines("skip_share")
        if any(len(line.curve.steps) for line in skipped):
            charts.append(self.chart("Tokens that skip the MoE", skipped, zero=True, label=share))
        return charts

    def load_maps(self) -> Markup:
        if not self.recent:
            return Markup()
        maps = [heatmap(f"Layer {layer}", loads, self.start, self.metrics.step) for layer, loads in self.loads.items()]
        about = "A row for each expert, and steps from left to right. Requests count here even if they were dropped."
        return section("Expert load", about, tag("div.maps", *maps), heatmap_key())

    def by_layer(self) -> Markup:
        if not self.recent:
            return Markup()
        heads = ("Layer", "Dropped", "Busiest", "Idlest", "Dead", "Starved")
        rows = []
        for layer, curve in self.recent.items():
            loads = curve.values[-1]
            figures = percent(self._lately(layer, "drop_rate")), f"{loads.max():.2f}", f"{loads.min():.2f}"
            rows.append((str(layer), *figures, _ids(loads == 0), _ids((loads > 0) & (loads < STARVED))))
        about = "Means over the last tenth of the steps. An even share of the load is 1."
        return section("By layer", about, table(heads, rows, numeric=heads[1:]))

    def _lately(self, layer: int, name: str) -> float:
        values = recent_means(self.metrics.of_layer(layer, name)).values
        return float(values[-1]) if len(values) else math.nan

    def _count_at_most(self, load: float) -> Curve:
        """Over all layers. One that was skipped in a step counts as it last did."""
        steps = np.unique(np.concatenate([[], *(curve.steps for curve in self.recent.values())]))
        total = np.zeros(len(steps))
        for curve in self.recent.values():
            total += np.append(0, (curve.values <= load).sum(1))[curve.steps.searchsorted(steps, side="right")]
        return Curve(steps, total)

    def _lines(self, name: str) -> list[Line]:
        last, lines = len(self.layers) - 1, []
        named = {round(last * each / (NAMED_LAYERS - 1)) for each in range(NAMED_LAYERS)}
        for index, layer in enumerate(self.layers):
            colour = f"oklch(.64 .16 {190 + 220 * index / max(last, 1):.0f})"
            lines.append(Line(f"layer {layer}" if index in named else "", self.metrics.of_layer(layer, name), colour))
        return lines


def _ids(chosen: np.ndarray) -> str:
    ids = np.flatnonzero(chosen)
    rest = f" and {len(ids) - NAMED_EXPERTS:,} more" if len(ids) > NAMED_EXPERTS else ""
    return tag("span.alarm", ", ".join(map(str, ids[:NAMED_EXPERTS])) + rest) if len(ids) else "none"


def preferences(trained: "TrainedModel", tokens: int) -> Markup:
    from raymoe.inference.preferences import count_requests, favourites, token_text

    model, tokenizer = trained.config.model, None if trained.config.data.lacks_tokenizer else trained.tokenizer()
    requests = count_requests(trained, tokens)
    if not requests.counts:
        return Markup()
    shown = min(max(counts.shape[1] for counts in requests.counts.values()), MOST_EXPERTS // len(requests.counts))
    each = min(TOKENS_EACH, MOST_TOKENS // (shown * len(requests.counts)))

    def chip(row: int, chose: int, occurred: int) -> Markup:
        text = printable(token_text(tokenizer, int(requests.ids[row]))).replace(" ", "␣")
        return tag("kbd", text, title=f"{chose:,} of {occurred:,}", style=f"--s:{chose / occurred:.1f}")

    layers = []
    for index, (layer, counts) in enumerate(requests.counts.items()):
        top_k = max(1, round(counts.sum() / requests.tokens)) if model.custom else model.moe.top_k
        loads, liked = counts.sum(0), favourites(counts, top_k, each)
        rows = [
            tag(
                "div",
                tag("b", str(expert), tag("small", percent(loads[expert] / max(loads.sum(), 1)))),
                tag("p", *(chip(*favourite) for favourite in liked[expert]))
                if liked[expert]
                else tag("p.about", "no clear preference" if loads[expert] else "never chosen"),
            )
            for expert in sorted((-loads).argsort(kind="stable")[:shown])
        ]
        title = f"Layer {layer}" + (f", the busiest {shown} experts" if shown < len(loads) else "")
        is_open = "" if index == 0 or (index + 1) * shown <= OPEN_EXPERTS else None
        layers.append(tag("details", tag("summary", title), tag("div.experts", *rows), open=is_open))
    about = (
        f"From {requests.tokens:,} held-out tokens at step {trained.step:,}: each expert, its share of the requests,"
        " and the tokens that choose it most surely. The bluer a token, the more of its occurrences came here."
    )
    return section(TITLE, about, *layers)
