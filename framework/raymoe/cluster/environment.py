"""Which of the driver's variables the workers get. They may hold secrets, so they travel only as a call's argument."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping

# Of the stores, the Hub, the collectives with their network plugins, and torch.
_FORWARDED = re.compile(
    "(AWS|HF|HUGGINGFACE|HUGGING_FACE|TRANSFORMERS|NCCL|GLOO|OFI_NCCL|FI|UCX|PYTORCH|TORCH|TORCHINDUCTOR|TORCHDYNAMO"
    "|TRITON|CUBLAS|CUDNN)_.*|CUDA_(LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS|MODULE_LOADING)"
    "|GOOGLE_APPLICATION_CREDENTIALS|CLOUD_STORAGE_EMULATOR_ENDPOINT"
)
_PATH = re.compile(".*_(HOME|CACHE|DIR|PATH|FILE|CREDENTIALS)")
_ADAPTER = re.compile(".*_(IFNAME|IB_HCA|NET_DEVICES|IFACE)")
# Where a machine gets AWS keys that are renewed. The parts of one provider make sense only together.
_PROVIDER = re.compile("AWS_(PROFILE|ROLE_.*|WEB_IDENTITY_.*|CONTAINER_.*)")


def forwarded_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _FORWARDED.fullmatch(name)}


def is_path(name: str) -> bool:
    return bool(_PATH.fullmatch(name))


def adopt(environment: Mapping[str, str]) -> None:
    """On a node. It keeps its own adapters and provider of keys, and its own path where it lacks the driver's."""
    has_provider = any(map(_PROVIDER.fullmatch, os.environ))
    if "AWS_ACCESS_KEY_ID" in environment:
        os.environ.pop("AWS_SESSION_TOKEN", None)  # which belongs to the node's own key
    for name, value in environment.items():
        is_local = (is_path(name) and not os.path.exists(value)) or _ADAPTER.fullmatch(name)
        if not ((is_local and name in os.environ) or (has_provider and _PROVIDER.fullmatch(name))):
            os.environ[name] = value


@contextlib.contextmanager
def variables(settings: Mapping[str, str]) -> Iterator[None]:
    """Sets them for the block."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)
