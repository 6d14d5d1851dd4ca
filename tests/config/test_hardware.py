import os
from unittest import mock

import pytest

from raymoe.config.hardware import gpu_named, prefer_expandable_segments


def test_only_a_known_board_has_a_makers_peak():
    known = {"A100-SXM4-80GB": 312, "A100 80GB PCIe": 312, "H100 80GB HBM3": 989, "H100 PCIe": 756, "H100 NVL": 835}
    known |= {"H200": 989, "H200 NVL": 835, "B200": 2250, "L40S": 362}
    assert {name: gpu_named(f"NVIDIA {name}").tflops for name in known} == known
    others = ["RTX A1000", "GB200", "GH200 480GB", "H100 80GB HBM3 MIG 1g.10gb", "L40S-24Q", "L40"]
    assert [name for name in others if gpu_named(f"NVIDIA {name}")] == []


@pytest.mark.parametrize(
    "chosen", [{}, {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, {"PYTORCH_ALLOC_CONF": ""}]
)
def test_segments_are_expandable_unless_the_user_has_set_up_the_allocator(chosen):
    with mock.patch.dict(os.environ, chosen, clear=True):
        prefer_expandable_segments()
        assert dict(os.environ) == (chosen or {"PYTORCH_ALLOC_CONF": "expandable_segments:True"})
