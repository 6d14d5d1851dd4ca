"""Makers' figures for common GPUs and links, and what else depends on the device."""

import os
import re
from typing import NamedTuple

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}  # that the loss holds at once. The planner counts them too
MUON_BATCH = 2**26  # values after which Muon closes a batch of matrices


class Gpu(NamedTuple):
    tflops: float  # dense bf16
    fp32_tflops: float  # without TF32, which PyTorch leaves off
    fp64_tflops: float
    memory_gib: float  # as the driver reports it, which is a little under the figure on the box
    memory_gb_per_s: float
    link: str  # to the other GPUs of its node
    cuda_name: str  # a pattern for the whole of the name that CUDA reports, less its "NVIDIA "


# A name with no suffix is the SXM board, where there is one.
GPUS = {
    "A100": Gpu(312, 19.5, 19.5, 80.0, 2039, "NVLink3", r"A100-SXM4?-\d+GB"),
    "A100-PCIe": Gpu(312, 19.5, 19.5, 80.0, 1935, "PCIe4", r"A100 \d+GB PCIe|A100-PCIE-\d+GB"),
    "H100": Gpu(989, 67, 67, 79.6, 3350, "NVLink4", "H100 80GB HBM3"),
    "H100-PCIe": Gpu(756, 51, 51, 79.6, 2000, "PCIe5", "H100 PCIe"),
    "H100-NVL": Gpu(835, 60, 60, 93.6, 3900, "PCIe5", "H100 NVL"),
    "H200": Gpu(989, 67, 67, 140.4, 4800, "NVLink4", "H200"),
    "H200-NVL": Gpu(835, 60, 60, 140.4, 4800, "PCIe5", "H200 NVL"),
    "B200": Gpu(2250, 75, 37, 178.3, 7700, "NVLink5", "B200"),
    "L40S": Gpu(362, 91.6, 1.4, 45.0, 864, "PCIe4", "L40S"),
}

# GB/s that one GPU can send. Makers quote NVLink and PCIe as the sum of both directions, and networks in Gbit/s.
LINKS = {
    "NVLink3": 300.0,
    "NVLink4": 450.0,
    "NVLink5": 900.0,
    "PCIe4": 32.0,
    "PCIe5": 64.0,
    "IB200": 25.0,
    "IB400": 50.0,
    "IB800": 100.0,
    "Eth25": 3.125,
    "Eth100": 12.5,
    "Eth400": 50.0,
}


def gpu_named(cuda_name: str) -> Gpu | None:
    """None for any other board, and for a MIG or vGPU slice of one of these."""
    return next((gpu for gpu in GPUS.values() if re.fullmatch(f"(NVIDIA )?({gpu.cuda_name})", cuda_name)), None)


def prefer_expandable_segments() -> None:
    """Before CUDA starts. Routed sizes change at every step, which would fragment the allocator's fixed segments."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
