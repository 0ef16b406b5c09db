"""The reader's offsets and numbers, compiled against NVIDIA's own headers. tests/run.sh
fetches the older ones.
"""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support import TESTS

CUDA_13 = Path(sysconfig.get_path("purelib"), "nvidia/cu13/include")
LAYOUT = TESTS.parent / "syncprof/runtime/gpu/native/cupti_layout.h"
# The structure that each release of CUPTI hands out, for kernels, copies, syncs, events
# and overheads.
RECORDS = {
    "12.1": ("Kernel9", "Memcpy5", "Synchronization", "CudaEvent", "Overhead"),
    "12.8": ("Kernel9", "Memcpy6", "Synchronization2", "CudaEvent2", "Overhead3"),
    "13.0": ("Kernel10", "Memcpy6", "Synchronization2", "CudaEvent2", "Overhead3"),
}


def compile_against(version, layout):
    folders = (
        [CUDA_13]
        if version == "13.0"
        else [*Path(sys.prefix, "cupti", version).glob("nvidia/*/include"), CUDA_13]
    )
    names = ("Kernel", "Copy", "Sync", "Event", "Overhead")
    source = (
        "#include <stddef.h>\n#include <cupti_activity.h>\n#include <cupti_version.h>\n"
    )
    source += f'_Static_assert(CUPTI_API_VERSION / 10 == CUDA_{version.replace(".", "_")}_API / 10, "other headers");\n'
    source += "".join(
        f"typedef CUpti_Activity{theirs} {ours}Record;\n"
        for ours, theirs in zip(names, RECORDS[version])
    )
    flags = [
        "-DCHECK_AGAINST_HEADERS",
        "-DCUDA_12_1_API=18",
        "-DCUDA_12_8_API=26",
        "-DCUDA_13_0_API=130000",
    ]
    command = [
        "cc",
        "-fsyntax-only",
        "-xc",
        "-",
        *flags,
        *(f"-I{folder}" for folder in folders),
    ]
    return subprocess.run(
        command, input=source + layout, capture_output=True, text=True
    )


@pytest.mark.parametrize("version", RECORDS)
def test_offsets(version):
    done = compile_against(version, LAYOUT.read_text())
    assert done.returncode == 0, done.stderr[:3000]


def test_a_wrong_offset_is_caught():
    assert (
        "KernelRecord.end"
        in compile_against(
            "13.0",
            LAYOUT.read_text().replace(
                "KernelRecord, end, 24", "KernelRecord, end, 32"
            ),
        ).stderr
    )
