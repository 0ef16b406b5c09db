"""A GPU's peak rates: its model's published ones, or else those of its architecture."""

from __future__ import annotations

import re
from dataclasses import dataclass

from syncprof.analysis.gpu_models import SHEETS, Sheet

Rates = dict[str, float]  # by precision
# Operations a clock on one of NVIDIA's multiprocessors, by compute capability. A
# multiply-add is two.
_OPERATIONS: dict[tuple[int, int], Rates] = {
    (7, 0): {"single": 128, "half": 1024},
    (7, 5): {"single": 128, "half": 1024},
    (8, 0): {"single": 128, "tf32": 1024, "half": 2048},
    (8, 6): {"single": 256, "tf32": 512, "half": 1024},
    (8, 9): {"single": 256, "tf32": 512, "half": 1024},
    (9, 0): {"single": 256, "tf32": 2048, "half": 4096},
    (10, 0): {"single": 256, "tf32": 4096, "half": 8192},
    (10, 3): {"single": 256, "tf32": 4096, "half": 8192},
    (12, 0): {"single": 256, "tf32": 512, "half": 1024},
}
# Every data-centre and workstation architecture since Ampere has reached at least
# these.
_CAUTIOUS = _OPERATIONS[8, 6]
AMPERE = 8, 0
TURING = 7, 5
BLACKWELL = 10, 0
# A GeForce's peaks for TF32 and FP32 are equal, but an RTX 5060 Ti has been measured at
# this.
GEFORCE_TF32_GAIN = 1.39


def _bare(name: str) -> str:
    """Drivers and tools differ in the maker's name and in what they append."""
    return re.sub(r"^(NVIDIA|Tesla|AMD) | OAM$", "", name.strip()).lower()


_BY_BARE_NAME = {_bare(name): sheet for name, sheet in SHEETS.items()}


@dataclass(frozen=True)
class Device:
    name: str = ""
    capability: tuple[int, int] = 0, 0
    processors: int = 0
    clock_hz: float = 0
    bytes_per_s: float = 0

    @property
    def _sheet(self) -> Sheet | None:
        return _BY_BARE_NAME.get(_bare(self.name))

    @property
    def _is_amd(self) -> bool:
        """Its capability means something else."""
        return bool(re.search(r"AMD|Radeon|Instinct|MI\d{3}", self.name))

    def _published(self) -> Rates:
        sheet = self._sheet
        if not sheet:
            return {}
        rates = {"single": sheet.single, "tf32": sheet.tf32, "half": sheet.half}
        return {precision: rate * 1e12 for precision, rate in rates.items() if rate}

    def _per_clock(self, default: Rates) -> Rates:
        if self._is_amd or "GTX" in self.name:
            return {}
        rates = _OPERATIONS.get(self.capability, default)
        if "GeForce" not in self.name:
            return rates
        # Their tensor cores run at half rate when they accumulate in float32.
        return {
            key: rate if key == "single" else rate / 2 for key, rate in rates.items()
        }

    def gain(self, present: str, target: str) -> float:
        """Return the ratio of two precisions' peaks, or 0 if it is not known."""
        rates = self._published()
        if "single" not in rates:
            rates = self._per_clock(_CAUTIOUS if self.capability > AMPERE else {})
        if present not in rates or target not in rates:
            return 0
        # torch.set_float32_matmul_precision() is not known to reach AMD's TF32.
        if target == "tf32" and self._is_amd:
            return 0
        if (present, target) == ("single", "tf32") and "GeForce" in self.name:
            return GEFORCE_TF32_GAIN
        return rates[target] / rates[present]

    def _narrow_types(self, half: float) -> Rates:
        """Each halving of the width doubles the tensor cores' rate."""
        if self._is_amd:
            return {"8-bit": 2 * half} if self.capability >= (9, 4) else {}
        rates = {"8-bit": 2 * half} if self.capability >= TURING else {}
        if self.capability >= BLACKWELL:
            rates["fp4"] = 4 * half
        return rates

    def peaks(self) -> Rates:
        """Return FLOP/s by precision, and the bandwidth as "bytes". What is unknown is
        left out.
        """
        sheet = self._sheet
        peaks = self._published()
        if not sheet:
            per_second = self.processors * self.clock_hz
            peaks = {
                key: rate * per_second for key, rate in self._per_clock({}).items()
            }
        # A GeForce's narrow types do not follow from its halved 16-bit rate.
        if "GeForce" not in self.name:
            peaks |= self._narrow_types(peaks.get("half", 0))
        peaks["bytes"] = self.bytes_per_s or (sheet.bandwidth * 1e9 if sheet else 0)
        return {key: rate for key, rate in peaks.items() if rate}
