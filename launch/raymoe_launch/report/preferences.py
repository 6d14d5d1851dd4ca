"""The part of a page that shows the tokens that each expert prefers."""

from typing import TYPE_CHECKING

from raymoe_launch.report.markup import Markup, percent, printable, section, tag

if TYPE_CHECKING:
    from raymoe.inference import TrainedModel

TITLE = "Tokens that each expert prefers"
TOKENS_EACH = 10
MOST_TOKENS = 8192  # on the page. With many experts each gets fewer,
MOST_EXPERTS = 2048  # and beyond this only each layer's busiest are shown
OPEN_EXPERTS = 64  # further layers start folded


def preferences(trained: "TrainedModel", tokens: int) -> Markup:
    from raymoe.inference.preferences import count_requests, favourites, token_text

    moe, tokenizer = trained.config.model.moe, None if trained.config.data.lacks_tokenizer else trained.tokenizer()
    requests = count_requests(trained, tokens)
    shown = min(moe.experts, MOST_EXPERTS // len(requests.counts))
    each = min(TOKENS_EACH, MOST_TOKENS // (shown * len(requests.counts)))

    def chip(row: int, chose: int, occurred: int) -> Markup:
        text = printable(token_text(tokenizer, int(requests.ids[row]))).replace(" ", "␣")
        return tag("kbd", text, title=f"{chose:,} of {occurred:,}", style=f"--s:{chose / occurred:.1f}")

    layers = []
    for index, (layer, counts) in enumerate(requests.counts.items()):
        loads, liked = counts.sum(0), favourites(counts, moe.top_k, each)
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
        title = f"Layer {layer}" + (f", the busiest {shown} experts" if shown < moe.experts else "")
        is_open = "" if index == 0 or (index + 1) * shown <= OPEN_EXPERTS else None
        layers.append(tag("details", tag("summary", title), tag("div.experts", *rows), open=is_open))
    about = (
        f"From {requests.tokens:,} held-out tokens at step {trained.step:,}: each expert, its share of the requests,"
        " and the tokens that choose it most surely. The darker a token, the more of its occurrences came here."
    )
    return section(TITLE, about, *layers)
