"""The files of a published model, in a folder or on the Hugging Face hub. Only JSON and safetensors are ever read."""

import functools
import json
import os
import re
import socket
from pathlib import Path
from typing import Any

from raymoe.config import ConfigError

LARGEST_JSON = 2**26  # an index of 500,000 tensors
CONFIG, GENERATION = "config.json", "generation_config.json"
PROCESSORS = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)


class Source:
    def __init__(self, name: str) -> None:
        if "://" in name:  # not shown, as a URL may hold a password
            raise ConfigError("model.init_from is a URL, but must be a folder or a Hugging Face id (owner/name).")
        path = os.path.expanduser(name)
        # A mistyped path into a folder that exists is not sent to the hub.
        is_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", name)
        self.on_hub = bool(is_id) and not os.path.exists(name.partition("/")[0])
        self.name = name if self.on_hub else os.path.abspath(path)
        if not self.on_hub and not os.path.isdir(path):
            raise self.refusal(
                f"is not a folder on {socket.gethostname()}. Give a folder that every node sees at the same path,"
                " or a Hugging Face id such as allenai/OLMoE-1B-7B-0924."
            )

    @property
    def pinned(self) -> str:
        """A name that gives these same files on any node, though a branch of the hub moves on."""
        config = self.on_hub and self.file(CONFIG)
        return f"{self.name.partition('@')[0]}@{config.parent.name}" if config else self.name

    @property
    def is_narrow(self) -> bool:
        """Whether its config says that the weights are in bf16, or in less."""
        config = self.config()
        return any(
            each.get("quantization_config") or "bfloat16" in (each.get("dtype"), each.get("torch_dtype"))
            for each in (config, config.get("text_config") or {})
        )

    def refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"model.init_from={self.name} {reason}")

    def file(self, name: str) -> Path | None:
        """The file on this machine, downloaded if need be. None if the model has no such file."""
        if not self.on_hub:
            path = Path(self.name, name)
            return path if path.is_file() else None
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return _download(self.name, name)
        except Exception as error:  # the hub's client lets the errors of its HTTP library through
            # Offline, a file that the model lacks looks like one that is not cached. Every model has a config.
            if isinstance(error, EntryNotFoundError) and name != CONFIG:
                return None
            cause = " ".join(str(error).split())
            raise self.refusal(
                f"is not a folder, and {socket.gethostname()} could not get its {name} from Hugging Face: {cause}"
            ) from error

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (path := self.file(name)) is None:
            return None
        if path.stat().st_size > LARGEST_JSON:
            raise self.refusal(f"has a {name} above {LARGEST_JSON >> 20} MiB.")
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise self.refusal(f"has a {name} that is not JSON: {error}.") from error
        if not isinstance(content, dict):
            raise self.refusal(f"has a {name} that is not a JSON object.")
        return content

    def config(self) -> dict[str, Any]:
        if (config := self.read_json(CONFIG)) is None:
            raise self.refusal(f"has no {CONFIG}. Give the folder that `save_pretrained` wrote.")
        return config


class KeptSource(Source):
    """What a run keeps of its source, so that it resumes and exports without it. `record` is plain data.

    It has the `name` and the `pinned` name, the JSON `files` of settings, the digest of the source's `tokenizer`, the
    fields of `Published`, and if the weights were read, the `tensors` and `carried` that `check_weights` found.
    """

    def __init__(self, record: dict[str, Any]) -> None:
        self.record, self.name = record, record["name"]

    @property
    def pinned(self) -> str:
        return self.record["pinned"]

    def file(self, name: str) -> None:
        return None

    def read_json(self, name: str) -> dict[str, Any] | None:
        return self.record["files"].get(name)


@functools.cache  # each call would ask the hub again
def _download(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    repository, _, revision = model.partition("@")
    return Path(hf_hub_download(repository, name, revision=revision or None))
