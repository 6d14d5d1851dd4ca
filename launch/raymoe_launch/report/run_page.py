"""The page of one run: its figures, curves, routing and config."""

import functools
import json

from raymoe.config import Config
from raymoe.config.sizes import sizes
from raymoe.run.saved import SavedRun
from raymoe_launch.report.charts import COLOURS, Line, chart
from raymoe_launch.report.digest import Curve, Digest
from raymoe_launch.report.markup import Markup, loss_text, section, short, table, tag, tiles
from raymoe_launch.report.routing import Routing


def run_page(title: str, saved: SavedRun, metrics: Digest, preferences: Markup) -> list[Markup]:
    config, curves, start = saved.config, metrics.curves, metrics.start(saved.config)
    routing, size = Routing(config.model, metrics, start), sizes(config.model)
    draw = functools.partial(chart, start=start)
    figures = {
        "Validation loss": _last(curves["val_loss"]),
        "Training loss": _last(curves["loss"]),
        "Steps" if saved.finished else f"Steps so far, of {config.train.steps:,}": f"{metrics.step:,}",
        "Parameters": short(size.total, 3),
    }
    if config.model.moe_layers:
        figures |= {"Active for a token": short(size.active, 3), **routing.figures()}
    losses = [Line("training", curves["loss"]), Line("validation", curves["val_loss"], COLOURS[1])]
    first = [
        draw("Loss", losses),
        draw("Gradient norm", [Line("", curves["grad_norm"])]),
        draw("Learning rate", [Line("", curves["lr"])], zero=True),
    ]
    more = [draw("Tokens a second", [Line("", curves["tokens_per_s"])], zero=True)]
    if config.model.moe_layers:
        first += routing.main_charts()
        more = [draw("Auxiliary loss", [Line("", curves["aux_loss"])], zero=True), *routing.more_charts(), *more]
    return [
        tag("header", tag("h1", title), tag("p.about", _described(config)), tiles(figures)),
        section("Curves", "", tag("div.charts", *first)),
        routing.load_maps(),
        preferences,
        routing.by_layer(),
        section("More curves", "", tag("div.charts", *more)),
        section("Config", "The keys that differ from their defaults.", _changed_keys(saved)),
    ]


def _last(curve: Curve) -> str:
    return loss_text(curve.values[-1]) if len(curve.values) else "none yet"


def _described(config: Config) -> str:
    model, moe = config.model, config.model.moe
    parts = [f"{model.layers} layers of width {model.width}"]
    if model.moe_layers:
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
    rows = [
        (name, tag("code", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))
        for name, value in keys
    ]
    return table(("Key", "Value"), rows)
