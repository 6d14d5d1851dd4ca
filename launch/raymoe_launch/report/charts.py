"""HTML tags, line charts and heat maps. A plain string is always escaped, so text from a user or a corpus stays text.

Lines are SVG and stretch with the page, and labels are HTML and keep their size. A heat map is an inline PNG with a
pixel for each cell: in SVG, 16 layers take megabytes.
"""

import base64
import html
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from raymoe_launch.report.metrics import STARVED, Curve

_VOID = ("img", "meta")
_MARKS = {"\n": "↵", "\t": "⇥", "\r": "\\r"}
POINTS = 200  # a longer curve is drawn as means, with a band from the least to the greatest
SIDE = 1000  # of the square in which lines are drawn
COLOURS = ("#2f6fde", "#e8772e", "#1f9d74", "#b558c9", "#d9455f", "#b39417", "#2aa6c4", "#8a6a52")
COLUMNS = 120
SHADES = 25  # from a quarter of an even share to four times it, in equal ratios
_STOPS = np.array([[38, 84, 178], [132, 171, 232], [243, 242, 238], [244, 165, 96], [190, 58, 30]])
_DARK = (22, 24, 34)


class Markup(str):
    """What `tag` made, and so is safe."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """`tag("p.note", "a < b", aria_label="x")` is `<p class="note" aria-label="x">a &lt; b</p>`."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(classes) or None} | attributes
    opening = "".join(
        f' {key.replace("_", "-")}="{html.escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    inner = "".join(child if isinstance(child, Markup) else html.escape(printable(child)) for child in children)
    return Markup(f"<{name}{opening}>" + ("" if name in _VOID else f"{inner}</{name}>"))


def printable(text: str) -> str:
    """Spells out what a browser would hide or obey: control bytes, odd spaces, and marks that turn text around."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _MARKS.get(char) or ascii(char)[1:-1] for char in text)


def table(heads: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> Markup:
    """The columns whose heads are in `numeric` line up on the right."""
    kinds = [".n" if head in numeric else "" for head in heads]

    def row(cell: str, values: Sequence[str]) -> Markup:
        return tag("tr", *(tag(cell + kind, value) for kind, value in zip(kinds, values, strict=True)))

    return tag("div.scroll", tag("table", row("th", heads), *(row("td", values) for values in rows)))


def section(title: str, about: str, *content: str) -> Markup:
    return tag("section", tag("h2", title), tag("p.about", about) if about else "", *content)


def tiles(figures: dict[str, str]) -> Markup:
    return tag("dl.tiles", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items()))


def short(value: float, digits: int = 4) -> str:
    """1.823, 12.5k, 3e-05."""
    if not math.isfinite(value):
        return "not finite"
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1e3 * size:
            return f"{float(f'{value / size:.{digits}g}'):g}{unit}"
    return f"{float(f'{value:.{digits}g}') + 0:.{digits + 1}g}"


def loss_text(value: float) -> str:
    return f"{value:.4f}" if abs(value) < 1e3 else short(value)


def percent(share: float) -> str:
    return f"{share:.1%}" if math.isfinite(share) else "unknown"


def share(value: float) -> str:
    return f"{short(100 * value)}%"


def duration(seconds: float) -> str:
    return f"{short(round(1000 * seconds, 2), 3)} ms" if 0 < seconds < 1 else f"{short(seconds, 3)} s"


def bar(length: float, colour: str) -> Markup:
    return tag("i.bar", style=f"--c:{colour};width:{min(length, 1):.1%}")


class Line(NamedTuple):
    name: str
    curve: Curve
    colour: str = COLOURS[0]
    band: tuple[np.ndarray, ...] = ()  # the lowest and the highest value at each step


def legend(lines: Iterable[Line], *more: Markup) -> Markup:
    return tag(
        "div.legend", *(tag("span", line.name, style=f"--c:{line.colour}") for line in lines if line.name), *more
    )


def chart(
    title: str,
    lines: Sequence[Line],
    *,
    start: int = 0,
    zero: bool = False,
    label: Callable[[float], str] = short,
    least: float = 0,
    named: bool = True,
) -> Markup:
    """Steps run from `start`. `zero` takes values from 0 to at least `least`, or else far ones get a log scale."""
    lines = [line for line in lines if len(line.curve.steps)]
    values = np.concatenate([[], *(line.curve.values for line in lines)]).clip(-1e300, 1e300)
    finite = values[~np.isnan(values)]
    if not len(finite):
        return tag("figure", tag("figcaption", title), tag("p.empty", "Never finite" if lines else "Not logged yet"))
    reach = np.concatenate([finite, *(edge for line in lines for edge in line.band)]).clip(-1e300, 1e300)
    low, high = float(np.nanmin(reach)), float(np.nanmax(reach))
    logarithmic = not zero and 0 < 30 * low < high
    scale: Callable[[np.ndarray], np.ndarray] = np.log10 if logarithmic else np.asarray
    if logarithmic:
        levels = ticks(math.log10(low), math.log10(high), whole=True)
    else:
        levels = ticks(0, max(high, least), whole=least >= 1) if zero else ticks(low, high)
    end = max(start + 1, *(int(line.curve.steps.max()) for line in lines))

    def height(value: np.ndarray) -> np.ndarray:
        return SIDE * (levels[-1] - value) / (levels[-1] - levels[0])

    heights = height(np.array(levels))
    marks = [tag("path.grid", d="".join(f"M0 {y:.0f}H{SIDE}" for y in heights))]
    for line in reversed(lines):
        y, *band = (height(scale(each.clip(-1e300, 1e300))) for each in (line.curve.values, *line.band))
        band = band or [y, y] * (len(y) > POINTS and len(lines) <= 2 and named)
        marks += _marks(line, SIDE * (line.curve.steps - start) / (end - start), y, band)
    labels = [
        tag("span.y", label(10**level if logarithmic else level), style=f"top:{100 * y / SIDE:.1f}%")
        for level, y in zip(levels, heights, strict=True)
    ]
    lost = len(values) - len(finite)
    alarm = [tag("span", f"{lost:,} not finite", style="--c:var(--alarm)")] if lost else []
    drawing = tag("svg", *marks, viewBox=f"0 0 {SIDE} {SIDE}", preserveAspectRatio="none", role="img", aria_label=title)
    return tag(
        "figure",
        tag("figcaption", title, tag("small", " log scale") if logarithmic else ""),
        tag("div.plot", drawing, *labels, *step_labels(start, end)),
        legend(lines if named else [], *alarm),
    )


def step_labels(start: int, end: int) -> list[Markup]:
    steps = [step for step in ticks(start, end, whole=True) if start <= step <= end]
    return [tag("span.x", short(step, 6), style=f"left:{(step - start) / (end - start):.1%}") for step in steps]


def ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """A few round numbers, evenly spaced, from at most `low` to at least `high`."""
    if high - low <= 1e-3 * max(abs(low), abs(high), 1e-300):  # flat, as far as a label could tell
        margin = 0.01 * abs(high) or 1
        low, high = low - margin * (low != 0), high + margin
    rough = max((high - low) / 5, whole)
    gap = next(gap for factor in (1, 2, 5, 10) if (gap := factor * 10.0 ** math.floor(math.log10(rough))) >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _marks(line: Line, x: np.ndarray, y: np.ndarray, band: list[np.ndarray]) -> list[Markup]:
    colour, marks, lost = f"--c:{line.colour}", [], np.isnan(y)
    if lost.any():
        places = np.unique(x[lost] // 5 * 5)
        marks.append(tag("path.lost", d="".join(f"M{place:.0f} 0v50" for place in places)))
    if len(x) > POINTS:
        starts = np.linspace(0, len(x), POINTS, endpoint=False).astype(int)
        band = band and [np.fmax.reduceat(band[0], starts), np.fmin.reduceat(band[1], starts)]
        with np.errstate(invalid="ignore"):
            y = np.add.reduceat(np.nan_to_num(y), starts) / np.add.reduceat(~lost, starts)
        x = np.add.reduceat(x, starts) / np.diff(starts, append=len(x))
    if band:
        outline = zip([*x, *x[::-1]], [*band[0], *band[1][::-1]], strict=True)
        points = " ".join(f"{a:.0f} {b:.0f}" for a, b in outline if not math.isnan(b))
        marks.append(tag("polygon", points=points, style=colour))
    path, drawing = [], False
    for a, b in zip(x, y, strict=True):
        if not math.isnan(b):
            path.append(f"L{a:.0f} {b:.0f}" if drawing else f"M{a:.0f} {b:.0f}h0")  # h0 shows a lone point
        drawing = not math.isnan(b)
    marks.append(tag("path", tag("title", line.name) if line.name else "", d="".join(path), style=colour))
    if len(x) <= 12:
        dots = "".join(f"M{a:.0f} {b:.0f}h0" for a, b in zip(x, y, strict=True) if not math.isnan(b))
        marks.append(tag("path.dots", d=dots, style=colour))
    return marks


def heatmap(title: str, loads: Curve, start: int, end: int) -> Markup:
    if not len(loads.steps):
        return tag("figure", tag("figcaption", title), tag("p.empty", "No token was routed in a logged step"))
    experts = loads.values.shape[1]
    # A column is the mean of the records in its span of steps, or else the next record.
    edges = np.searchsorted(loads.steps, np.linspace(start, end, COLUMNS + 1), side="right")
    firsts = edges[:-1].clip(max=len(loads.steps) - 1)
    spans = zip(firsts, np.maximum(edges[1:], firsts + 1), strict=True)
    means = np.stack([loads.values[first:stop].mean(0) for first, stop in spans], axis=1)
    shades = np.rint((np.log2(means.clip(1 / 4, 4)) + 2) / 4 * (SHADES - 1))
    picture = tag("img", src=_png(np.where(means < STARVED, SHADES, shades)), alt=f"{title}: load by expert and step")
    named = range(experts) if experts <= 8 else [int(e) for e in ticks(0, experts - 1, whole=True) if e < experts]
    labels = [tag("span.y", str(expert), style=f"top:{100 * (expert + 0.5) / experts:.1f}%") for expert in named]
    plot = tag(
        "div.plot.heat", picture, *labels, *step_labels(start, end), style=f"height:{min(max(2 * experts, 112), 512)}px"
    )
    return tag("figure", tag("figcaption", title), plot)


def heatmap_key() -> Markup:
    ramp = ",".join(f"rgb({red} {green} {blue})" for red, green, blue in _STOPS)
    return tag(
        "div.key",
        tag("i.starved", style="background:rgb({} {} {})".format(*_DARK)),
        f"under {STARVED:g}×",  # noqa: RUF001
        tag("span", "¼×"),  # noqa: RUF001
        tag("i", style=f"background:linear-gradient(90deg,{ramp})"),
        "4× an even share",  # noqa: RUF001
    )


def _png(shades: np.ndarray) -> str:
    places = np.linspace(0, len(_STOPS) - 1, SHADES)
    ramp = np.stack([np.interp(places, range(len(_STOPS)), channel) for channel in _STOPS.T], axis=1)
    rows = np.pad(shades.astype(np.uint8), ((0, 0), (1, 0)))  # each begins with its filter, which is none
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", shades.shape[1], shades.shape[0], 8, 3, 0, 0, 0),  # 8 bits, into a palette
        b"PLTE" + ramp.astype(np.uint8).tobytes() + bytes(_DARK),
        b"IDAT" + zlib.compress(rows.tobytes()),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()
