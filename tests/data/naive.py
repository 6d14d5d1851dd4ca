"""The data pipeline written the slow, obvious way, sharing no code with the package."""

import itertools


def documents(raw):
    text = raw.decode().removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    groups = itertools.groupby(text.split("\n"), key=lambda line: line.strip() != "")
    return [("\n".join(lines) + "\n\n").encode() for has_text, lines in groups if has_text]


def rows(documents, split, seq_len, packing):
    """Each row as a list of (input, target) pairs."""
    labelled = [(0 if packing else number, token) for number, document in enumerate(documents) for token in document]
    cut = len(labelled) - len(labelled) // 10
    result = []
    for _, group in itertools.groupby(labelled[:cut] if split == "train" else labelled[cut:], key=lambda x: x[0]):
        pairs = list(itertools.pairwise(token for _, token in group))
        result += [pairs[at : at + seq_len] for at in range(0, len(pairs), seq_len)]
    return [row for row in result if len(row) == seq_len or not (packing and split == "train")]


def messy_text(rng, parts):
    """Dense in what a chunk boundary can cut: CRLF, runs of blank lines, indents and multi-byte characters."""
    alphabet = [
        "a",
        "word",
        "é",
        "語",
        "🙂",
        " ",
        "     ",
        "\t",
        "\u3000",
        "\f",
        "\n",
        "\n",
        "\n\n",
        "\r\n",
        "\r\n",
        "\r",
    ]
    return (rng.choice(["", "\ufeff"]) + "".join(rng.choices(alphabet, k=parts))).encode()


def marked_rows(documents, seq_len, packing, isolate, too_long="cut"):
    """For (prompt, response) documents, or (None, text): each row as (input, target, document, is it scored)."""
    groups = []
    for number, (prompt, rest) in enumerate(documents):
        tokens = [(token, number, False) for token in prompt or ()] + [(token, number, True) for token in rest]
        if groups and packing and (prompt is None or len(groups[-1]) + len(tokens) <= seq_len + 1):
            groups[-1] += tokens
        else:
            groups.append(tokens)
    result = []
    for group in groups:
        is_pair = documents[group[0][1]][0] is not None
        while is_pair and too_long != "split" and len(group) > seq_len + 1:
            prompt_is_over_half = sum(not scored for _, _, scored in group) > (seq_len + 1) // 2
            group = [] if too_long == "drop" else group[1:] if prompt_is_over_half else group[:-1]
        steps = [(a[0], b[0], a[1], b[2] and not (isolate and a[1] != b[1])) for a, b in itertools.pairwise(group)]
        result += [steps[at : at + seq_len] for at in range(0, len(steps), seq_len)]
    return [row for row in result if too_long == "split" or any(scored for *_, scored in row)]
