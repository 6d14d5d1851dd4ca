"""The keys that say where a run is kept, and what of it."""

import re
from dataclasses import dataclass
from typing import ClassVar

from raymoe.config.errors import ConfigError
from raymoe.config.keys import Role, Section, auto_key, key


def check_location(name: str, value: str | None) -> None:
    """Refuses a URL that is not a plain `s3://` or `gs://` one. It may hold a secret, so it is never repeated."""
    if value is None or not ("://" in value or value.lower().startswith(("s3:", "gs:"))):
        return
    plain = re.fullmatch(r"(s3|gs)://[\w.-]+(/[^?#\n]*)?", value, re.ASCII | re.IGNORECASE)
    if not plain or {".", ".."} & set(value.split("/")):
        raise ConfigError(
            f"{name} must be a path, or a URL of the form s3://BUCKET/FOLDER or gs://BUCKET/FOLDER, with no keys, port"
            " or query in it. Give those by AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )


@dataclass
class RunConfig(Section):
    prefix: ClassVar[str] = "run."

    dir: str | None = key(
        None,
        "The run's folder, or an `s3://` or `gs://` URL. `null` is a folder in `runs/` named by a hash of the keys that"
        " decide the result.",
    )
    fork_from: str | None = key(
        None,
        "Another run, or its `checkpoints/step-N` or `checkpoints/best`. This run starts with those weights and"
        " moments, and counts on from that step.",
        role=Role.FIXED,
    )

    def check_together(self) -> None:
        check_location("run.dir", self.dir)
        check_location("run.fork_from", self.fork_from)


@dataclass
class CheckpointConfig(Section):
    prefix: ClassVar[str] = "checkpoint."

    every: int = key(100, "Steps between checkpoints. The last step always saves.", at_least=1)
    keep: int | None = auto_key(
        3, "How many of the newest checkpoints stay. `null` keeps them all, and `auto` is 3.", at_least=1
    )
    keep_best: bool = key(True, "Also saves at each lowest `val_loss` so far, and keeps that one checkpoint.")
    background: bool = key(
        True, "Writes while training goes on, from a copy in host memory. `false` waits, and needs no copy."
    )
