"""What a run keeps of the published model that it started from, so that it resumes and exports without it."""

from collections.abc import Iterable
from typing import Any, Self

from raymoe.pretrained.source import Source

CONFIG, GENERATION = "config.json", "generation_config.json"


class KeptSource(Source):
    """Gives the source's settings, and none of its weights. `record` is plain data."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.record, self.name = record, record["name"]

    @classmethod
    def of(cls, source: Source, tokenizer: str | None, tensors: Iterable[str] | None) -> Self:
        """`tokenizer` is the digest of the source's own, and `tensors` are the names on its disk, where known."""
        config = source.file(CONFIG)
        return cls(
            {
                "name": source.name,
                "revision": config.parent.name if config and source.on_hub else None,  # the cache's name for a commit
                "files": {name: source.read_json(name) for name in (CONFIG, GENERATION)},
                "tokenizer": tokenizer,
                "tensors": tensors and sorted(tensors),
            }
        )

    def file(self, name: str) -> None:
        return None

    def read_json(self, name: str) -> dict[str, Any] | None:
        return self.record["files"].get(name)
