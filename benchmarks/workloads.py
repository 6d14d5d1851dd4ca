"""The shapes and the text that the CPU benchmarks run on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Keys = dict[str, Any]  # config values, by dotted name


@dataclass(frozen=True)
class LayerShape:
    tokens: int
    width: int
    experts: int
    hidden: int
    top_k: int

    @property
    def flops(self) -> int:
        """Of the experts' matmuls, forward and backward."""
        return 18 * self.tokens * self.top_k * self.hidden * self.width

    def __str__(self) -> str:
        return (
            f"{self.tokens:,} x {self.width} tokens, top-{self.top_k} of {self.experts} experts, hidden {self.hidden}"
        )


@dataclass(frozen=True)
class Options:
    """What the command line gives each benchmark."""

    quick: bool
    scratch: Path
    data: Path | None
    steps: int | None
    only: str | None = None

    def turns(self, full: int) -> int:
        return 2 if self.quick else full

    @property
    def fine(self) -> LayerShape:
        return LayerShape(128, 64, 16, 16, 8) if self.quick else LayerShape(4096, 512, 64, 128, 8)

    @property
    def coarse(self) -> LayerShape:
        return LayerShape(128, 64, 4, 64, 2) if self.quick else LayerShape(4096, 512, 8, 1024, 2)

    def step_shape(self) -> Keys:
        """The learning rate is tiny, so that all contenders keep the same routing from turn to turn."""
        layers, width, length, batch, experts, hidden = (
            (2, 32, 32, 4, 8, 16) if self.quick else (4, 256, 256, 16, 32, 128)
        )
        return {
            "data.path": random_text(self.scratch, megabytes=1),
            "data.cache": str(self.scratch / "tokens"),
            "model.layers": layers,
            "model.width": width,
            "model.heads": 4,
            "model.seq_len": length,
            "model.moe.experts": experts,
            "model.moe.hidden": hidden,
            "model.moe.top_k": 4,
            "train.global_batch": batch,
            "optim.lr": 1e-5,
            "optim.warmup": 0,
        }


def tokens_per_step(keys: Keys) -> int:
    return keys["train.global_batch"] * keys["model.seq_len"]


def describe(keys: Keys) -> str:
    shown = (f"{name}={value}" for name, value in keys.items() if name.startswith(("model.", "train.")))
    return f"`{' '.join(shown)}`, in fp32"


def random_text(folder: Path, *, megabytes: int) -> str:
    """A file of printable characters, in documents of 1,000."""
    file, generator = folder / f"random-{megabytes}.txt", np.random.default_rng(0)
    with open(file, "wb") as stream:
        for _ in range(megabytes):
            documents = generator.integers(ord("!"), ord("~") + 1, (1000, 1000), dtype=np.uint8)
            documents[:, -2:] = ord("\n")
            stream.write(documents.tobytes())
    return str(file)
