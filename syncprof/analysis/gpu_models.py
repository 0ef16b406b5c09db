"""The published peaks of GPUs, by the whole name that the driver gives them.

They are for dense matmuls that accumulate in float32, and come from the makers' data
sheets and white papers as other documents quote them. None has been measured here.
"""

from __future__ import annotations

from typing import NamedTuple


class Sheet(NamedTuple):
    """TFLOP/s, and GB/s of memory. 0 is not published, or not there."""

    single: float
    tf32: float
    half: float
    bandwidth: float


SHEETS = {
    "Tesla V100-SXM2-32GB": Sheet(15.7, 0, 125, 900),
    "Tesla V100S-PCIE-32GB": Sheet(16.4, 0, 130, 1134),
    "Tesla T4": Sheet(8.1, 0, 65, 320),
    "NVIDIA A100-SXM4-40GB": Sheet(19.5, 156, 312, 1555),
    "NVIDIA A100 80GB PCIe": Sheet(19.5, 156, 312, 1935),
    "NVIDIA A100-SXM4-80GB": Sheet(19.5, 156, 312, 2039),
    "NVIDIA A10": Sheet(31.2, 62.5, 125, 600),
    "NVIDIA A10G": Sheet(35, 35, 70, 600),
    "NVIDIA A40": Sheet(37.4, 74.8, 149.7, 696),
    "NVIDIA RTX A6000": Sheet(38.7, 77.4, 154.8, 768),
    "NVIDIA GeForce RTX 3090": Sheet(35.6, 35.6, 71, 936),
    "NVIDIA L4": Sheet(30.3, 60, 121, 300),
    "NVIDIA L40": Sheet(90.5, 90.5, 181, 864),
    "NVIDIA L40S": Sheet(91.6, 183, 362, 864),
    "NVIDIA RTX 6000 Ada Generation": Sheet(91.1, 182.1, 364.2, 960),
    "NVIDIA GeForce RTX 4090": Sheet(82.6, 82.6, 165.2, 1008),
    "NVIDIA H100 80GB HBM3": Sheet(66.9, 494.7, 989.4, 3350),
    "NVIDIA H100 PCIe": Sheet(51.2, 378, 756, 2000),
    "NVIDIA H100 NVL": Sheet(60, 417.5, 835, 3900),
    "NVIDIA H200": Sheet(67, 494.5, 989, 4800),
    "NVIDIA GH200 480GB": Sheet(67, 494.5, 989, 4000),
    "NVIDIA H20": Sheet(0, 74, 148, 4000),
    "NVIDIA B200": Sheet(75, 1125, 2250, 7672),
    "NVIDIA GB200": Sheet(80, 1250, 2500, 8000),
    "NVIDIA B300": Sheet(75, 1125, 2250, 8000),
    "NVIDIA GeForce RTX 5090": Sheet(104.8, 104.8, 209.5, 1792),
    "NVIDIA RTX PRO 6000 Blackwell Workstation Edition": Sheet(126, 251.9, 503.8, 1792),
    "NVIDIA GB10": Sheet(0, 0, 0, 273),
    "AMD Instinct MI210": Sheet(45.3, 0, 181, 1600),
    "AMD Instinct MI300X": Sheet(163.4, 653.7, 1307.4, 5300),
    "AMD Instinct MI300A": Sheet(122.6, 490.3, 980.6, 5300),
    "AMD Instinct MI350X": Sheet(144.2, 0, 2309.6, 8000),
}
# These differ from another only in their memory's size.
SHEETS["Tesla V100-SXM2-16GB"] = SHEETS["Tesla V100-SXM2-32GB"]
SHEETS["NVIDIA A100-PCIE-40GB"] = SHEETS["NVIDIA A100-SXM4-40GB"]
