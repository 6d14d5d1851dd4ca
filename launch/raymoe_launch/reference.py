"""The presets and keys, for `--help` and for docs/config.md, which `python -m raymoe_launch.reference` prints."""

import dataclasses
import itertools
import textwrap
from collections.abc import Iterator
from typing import Any

from raymoe.config import Config
from raymoe.config.keys import Role, value_types
from raymoe.config.overrides import spelled
from raymoe_launch.compose import PRESETS
from raymoe_launch.yaml_files import KEYS, find_presets

INTRODUCTION = """\
# Config keys

<!-- Made from the schemas by `python -m raymoe_launch.reference > docs/config.md`. Edit them, and not this file. -->

Set a key with `launch train KEY=VALUE`, and choose a preset in the same way. Keys win over presets.
`launch train --cfg` prints the result. [running.md](running.md) covers your own config files.
"""
ROLES_INTRODUCTION = "A key's role says whether it may change when a run [resumes or forks](runs.md#resuming)."
EXAMPLES = {
    "train": ["data.path=corpus.txt cluster.workers=2 parallel.expert=2", "-m optim.lr=1e-3,3e-3 model.moe.top_k=1,2"],
    "data": ["data.path=chats.jsonl data.tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct train.epochs=3 --rows 5"],
    "gradcheck": ["cluster.workers=2 parallel.expert=2"],
    "plan": ["model=7b cluster.workers=8 plan.gpu=h100"],
    "doctor": ["cluster.address=auto cluster.workers=2 data.path=corpus.txt"],
}


def help_text(command: str = "train") -> str:
    presets = [_entry(name, description) for name, description in _presets()]
    keys = key_entries(KEYS)
    examples = [f"  launch {command} {example}" for example in EXAMPLES[command]]
    return "\n".join(["examples:", *examples, "", "presets:", *presets, "", "keys, with their defaults:", *keys])


def key_entries(keys: dict[str, dataclasses.Field[Any]]) -> list[str]:
    return [_entry(f"{name}={spelled(field.default)}", _meaning(field)) for name, field in keys.items()]


def markdown() -> str:
    lines = [INTRODUCTION, "## Presets", "", "| Preset | |", "|---|---|"]
    lines += [f"| `{name}` | {description} |" for name, description in _presets()]
    lines += ["", "## Roles", "", ROLES_INTRODUCTION, "", "| Role | |", "|---|---|"]
    lines += [f"| {role.name.lower()} | {role.value[0].upper()}{role.value[1:]} |" for role in Role]
    roles = Config.roles()
    for section, names in itertools.groupby(KEYS, lambda name: name.rpartition(".")[0] or "Top level"):
        lines += ["", f"## {section}", "", "| Key | Default | Takes | Role | Meaning |", "|---|---|---|---|---|"]
        for name in names:
            key, role = KEYS[name], roles[name].name.lower()
            lines.append(f"| `{name}` | `{spelled(key.default)}` | {_takes(key)} | {role} | {key.metadata['doc']} |")
    return "\n".join(lines)


def _presets() -> Iterator[tuple[str, str]]:
    for group, files in find_presets(PRESETS).items():
        for name, file in files.items():
            comments = (line[2:] for line in file.read_text().splitlines() if line.startswith("# "))
            yield f"{group}={name}", next((line for line in comments if not line.startswith("@")), "")


def _takes(field: dataclasses.Field[Any]) -> str:
    bounds = [f"{bound.replace('_', ' ')} {limit}" for bound, limit in field.metadata["bounds"].items()]
    types = " or ".join("null" if kind is type(None) else kind.__name__ for kind in value_types(field))
    return ", ".join([f"`{choice}`" for choice in field.metadata["choices"]] or [types, *bounds])


def _meaning(field: dataclasses.Field[Any]) -> str:
    return field.metadata["doc"] + (f" One of {_takes(field)}." if field.metadata["choices"] else "")


def _entry(name: str, text: str) -> str:
    return textwrap.fill(text.replace("`", ""), 110, initial_indent=f"  {name:<31} ", subsequent_indent=" " * 34)


if __name__ == "__main__":
    print(markdown())
