"""Reads programs/, which holds what the user docs of 1bf46f1 show, page by page. Never edit those files."""

import contextlib
import io
import re
import shlex
import signal
from pathlib import Path

import yaml

from raymoe_launch.cli import main

PROGRAMS = Path(__file__).with_name("programs")


def blocks(page, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", (PROGRAMS / page).read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """The words of each command, in the page's order. Tests unpack the whole list, so that none is left out."""
    lines = []
    for kind, block in blocks(page, "(sh|console)"):
        typed = block.replace("\\\n", "").splitlines()
        lines += typed if kind == "sh" else [line[2:] for line in typed if line.startswith("$ ")]
    return [shlex.split(part, comments=True) for line in lines if line for part in line.split(" && ")]


def rows(page, pattern):
    return re.findall(rf"^\| {pattern} \|$", (PROGRAMS / page).read_text(), re.MULTILINE)


def launch(*words, code=0):
    """Calls what the `launch` script calls, and returns what it printed."""
    output, handler = io.StringIO(), signal.getsignal(signal.SIGTERM)
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            assert main(words) == code, output.getvalue()
    finally:
        signal.signal(signal.SIGTERM, handler)
    return output.getvalue()


def composed(*words):
    """The config that `--cfg` prints, by dotted keys."""

    def flat(tree, prefix=""):
        for name, value in tree.items():
            yield from flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]

    return dict(flat(yaml.safe_load(launch(*words, "--cfg"))))
