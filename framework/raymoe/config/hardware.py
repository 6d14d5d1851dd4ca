"""Makers' figures for common GPUs and links, and a size that depends on the device."""

from typing import NamedTuple

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}  # that the loss holds at once. The planner counts them too


class Gpu(NamedTuple):
    tflops: float  # dense bf16
    fp32_tflops: float  # without TF32, which PyTorch leaves off
    fp64_tflops: float
    memory_gib: float  # as the driver reports it, which is a little under the figure on the box
    memory_gb_per_s: float
    link: str  # to the other GPUs of its node


# By a word of the name that CUDA reports. The figures are those of the SXM boards, where there is one.
GPUS = {
    "A100": Gpu(312, 19.5, 19.5, 80.0, 2039, "NVLink3"),
    "H100": Gpu(989, 67, 67, 79.6, 3350, "NVLink4"),
    "H200": Gpu(989, 67, 67, 140.4, 4800, "NVLink4"),
    "B200": Gpu(2250, 75, 37, 178.3, 7700, "NVLink5"),
    "L40S": Gpu(362, 91.6, 1.4, 45.0, 864, "PCIe4"),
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
