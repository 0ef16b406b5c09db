"""A GPU's peak rates, from its properties and a small table.

The table follows NVIDIA's architecture white papers and data sheets, for dense products
that accumulate in float32. None of it has been measured on hardware.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

# Operations a clock on one multiprocessor, by compute capability. A multiply-add is
# two.
_OPERATIONS = {
    (7, 0): {"single": 128, "half": 1024},  # V100
    (7, 5): {"single": 128, "half": 1024},  # T4
    (8, 0): {"single": 128, "tf32": 1024, "half": 2048},  # A100
    (8, 6): {"single": 256, "tf32": 512, "half": 1024},  # A10, A40
    (8, 9): {"single": 256, "tf32": 512, "half": 1024},  # L4, L40S
    (9, 0): {"single": 256, "tf32": 2048, "half": 4096},  # H100, H200
}
# Traces hold no clock rates: the boost clock in Hz, and bytes a second, of the fastest
# model of each name.
_BY_NAME = {
    "V100": (1.53e9, 0.9e12),
    "A100": (1.41e9, 2.039e12),
    "H100": (1.98e9, 3.35e12),
    "H200": (1.98e9, 4.8e12),
}


@dataclass(frozen=True)
class Device:
    name: str = ""
    capability: tuple[int, int] = 0, 0
    processors: int = 0
    clock_hz: float = 0
    bytes_per_s: float = 0

    @property
    def flops_per_clock(self) -> dict[str, int]:
        # The capabilities of these mean other things.
        if re.search(r"AMD|Radeon|Instinct|MI\d{3}|GTX", self.name):
            return {}
        rates = _OPERATIONS.get(self.capability, {})
        if "GeForce" not in self.name:
            return rates
        # Their tensor cores run at half rate when they accumulate in float32.
        return {
            key: rate if key == "single" else rate // 2 for key, rate in rates.items()
        }

    def peaks(self) -> dict[str, float]:
        """Return FLOP/s by precision, and the bandwidth as "bytes". What is unknown is
        left out.
        """
        by_name = (rates for name, rates in _BY_NAME.items() if name in self.name)
        clock_hz, bytes_per_s = next(by_name, (0, 0))
        clock_hz = self.clock_hz or clock_hz
        peaks = {
            key: rate * self.processors * clock_hz
            for key, rate in self.flops_per_clock.items()
        }
        peaks["bytes"] = self.bytes_per_s or bytes_per_s
        return {key: rate for key, rate in peaks.items() if rate}
