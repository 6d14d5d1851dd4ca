"""What `launch doctor` runs on the nodes. It travels by value and imports late, so it runs where raymoe is missing."""

import contextlib
import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

PACKAGES = ("torch", "ray", "raymoe")
MARK, NCCL_LOG = "from-the-driver", "raymoe-doctor-nccl"
SENT_BYTES, ROUNDS = 16 << 20, 5


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()} | dict.fromkeys(PACKAGES, "none")
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def look(environment: dict[str, str], folders: dict[str, str], files: list[str], name: str) -> dict[str, Any]:
    """`folders` hold the driver's mark, and get a file `name` in answer. `files` must be readable."""
    found: dict[str, Any] = {"versions": versions(), "unseen": [file for file in files if not os.access(file, os.R_OK)]}
    try:
        from raymoe.cluster.environment import adopt
        from raymoe.cluster.placement import this_machine
        from raymoe.cluster.private import unhide_extras
        from raymoe.storage import StoragePath, reason
    except ImportError as error:
        return found | {"broken": f"cannot import raymoe ({error})"}
    adopt(environment)
    unhide_extras()
    found["gpus"], found["folders"] = this_machine().gpus, {}
    for key, folder in folders.items():
        verb = "see"
        try:
            (StoragePath(folder) / MARK).read_bytes()
            verb = "write to"
            (StoragePath(folder) / name).write_bytes(b"")
        except OSError as error:
            found["folders"][key] = verb, None if isinstance(error, FileNotFoundError) else reason(error)
    return found


def exchange(device: "torch.device", _report: object, _stop: Callable[[], bool]) -> dict[str, Any]:
    """All-to-alls of numbers that depend on the round, the sender, the receiver and the position."""
    import ray
    import torch
    import torch.distributed as dist

    rank, workers = dist.get_rank(), dist.get_world_size()
    others, positions = torch.arange(workers, device=device)[:, None], torch.arange(SENT_BYTES // 8 // workers)

    def numbers(turn: int, sender: Any, receiver: Any) -> torch.Tensor:
        index = ((turn * workers + sender) * workers + receiver) * len(positions) + positions.to(device)
        return index * 0x2545F4914F6CDD1D  # which wraps around, and so stirs all 64 bits

    wrong, seconds = set(), []
    for turn in range(1 + ROUNDS):  # the first opens the connections
        sent = numbers(turn, rank, others)
        received = torch.zeros_like(sent)
        dist.barrier()
        began = time.perf_counter()
        dist.all_to_all_single(received, sent)
        received[0, 0].item()  # waits for a GPU
        seconds.append(time.perf_counter() - began)
        wrong |= set((received != numbers(turn, others, rank)).any(1).nonzero().flatten().tolist())
    dist.barrier()
    node = ray.get_runtime_context().get_node_id()
    result = {"node": node, "wrong": sorted(wrong), "seconds": statistics.median(seconds[1:])}
    return result | {"transport": transport(dist.get_backend())}


def transport(backend: str) -> list[str]:
    """Its backend and interface, and then the paths that NCCL took, which only its log tells."""
    found = [f"{backend} on {os.environ.get(f'{backend.upper()}_SOCKET_IFNAME', 'any interface').lstrip('=')}"]
    log = Path(os.environ.get("NCCL_DEBUG_FILE", "").replace("%p", str(os.getpid())))
    if backend == "nccl" and log.is_file():
        paths = re.findall(r" via (P2P|SHM|NET/[^/\n]+)(?:/\S*?(/GDRDMA))?", log.read_text(errors="replace"))
        found += sorted(set(map("".join, paths)))
        if log.name.startswith(NCCL_LOG):
            log.unlink()
    return found
