"""Import against HolisticTraceAnalysis, and its growth: python
tests/benchmarks/import_speed.py [TRACE...]
"""

import gzip
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from common import measure, peak_megabytes, verdict

SIZES = (250_000, 1_000_000, 2_000_000)


def generate(path, count):
    """Operator, launch, kernel and two flow events, with the fields that torch.profiler
    writes.
    """
    kernel = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, std::array<char*, 3> >(int)"

    def events(n):
        time = 1e12 + 25.0 * n + 200 * (n // 100)
        ids = {"External id": n, "correlation": n}
        host = {"ph": "X", "pid": 100, "tid": 100}
        if n % 1000 == 0:
            yield {
                **host,
                "cat": "user_annotation",
                "name": f"ProfilerStep#{n // 1000}",
                "ts": time,
                "dur": 26_999,
                "args": {},
            }
        yield {
            **host,
            "cat": "cpu_op",
            "name": f"aten::op{n % 40}",
            "ts": time + 1,
            "dur": 15,
            "args": {"External id": n, "Sequence number": n, "Ev Idx": n},
        }
        yield {
            **host,
            "cat": "cuda_runtime",
            "name": "cudaLaunchKernel",
            "ts": time + 5,
            "dur": 5,
            "args": {**ids, "cbid": 211},
        }
        shape = {
            "device": 0,
            "context": 1,
            "stream": 7,
            "registers per thread": 32,
            "grid": [n % 97, 1, 1],
            "block": [128, 1, 1],
        }
        yield {
            "ph": "X",
            "cat": "kernel",
            "name": kernel,
            "pid": 0,
            "tid": 7,
            "ts": time + 12,
            "dur": 200 if n % 100 == 99 else 20,
            "args": {**ids, **shape},
        }
        yield {
            "ph": "s",
            "id": n,
            "pid": 100,
            "tid": 100,
            "ts": time + 5,
            "cat": "ac2g",
            "name": "ac2g",
        }
        yield {
            "ph": "f",
            "id": n,
            "pid": 0,
            "tid": 7,
            "ts": time + 12,
            "cat": "ac2g",
            "name": "ac2g",
            "bp": "e",
        }
        if n % 100 == 99:
            yield {
                **host,
                "cat": "cuda_runtime",
                "name": "cudaStreamSynchronize",
                "ts": time + 20,
                "dur": 200,
                "args": {"correlation": 10**8 + n},
            }

    with open(path, "w") as file:
        file.write(
            '{\n"schemaVersion": 1,\n"distributedInfo": {"rank": 0},\n"traceEvents": [\n'
        )
        file.write(
            ",\n".join(
                json.dumps(event) for n in range(count // 5) for event in events(n)
            )
        )
        file.write("\n]}")


def one(tool, path):
    if tool == "hta":
        from hta.trace_analysis import TraceAnalysis

        start = time.perf_counter()
        TraceAnalysis(
            trace_files={0: Path(path).name}, trace_dir=str(Path(path).parent)
        )
    else:
        from syncprof.importers import import_traces
        from syncprof.reports.terminal import plain

        start = time.perf_counter()
        plain(import_traces([path])[0])
    print(
        json.dumps({"seconds": time.perf_counter() - start, "peak": peak_megabytes()})
    )


def main(real_traces):
    results = []
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        for source in [*real_traces, *SIZES]:
            if source in SIZES:
                generate(path, source)
            else:
                with gzip.open(source) as packed, open(path, "wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
            name = f"{source:,} events" if source in SIZES else Path(source).name[:24]
            size = path.stat().st_size / 2**20
            ours, theirs = (
                measure("import_speed.py", "--one", tool, path)
                for tool in ("syncprof", "hta")
            )
            detail = f"{ours['seconds']:.2f} s against {theirs['seconds']:.1f} s"
            results.append(
                verdict(
                    f"Speed / HTA, {name}",
                    theirs["seconds"] / ours["seconds"],
                    3,
                    detail,
                    at_least=True,
                )
            )
            if source in SIZES:
                results.append(
                    verdict(
                        f"Peak memory / file, {name}",
                        ours["peak"] / size,
                        3,
                        f"{ours['peak']:.0f} MB for {size:.0f} MB",
                    )
                )
                costs.append({figure: value / source for figure, value in ours.items()})
    for figure in ("seconds", "peak"):
        results.append(
            verdict(
                f"{figure.title()} an event, largest / smallest",
                costs[-1][figure] / costs[0][figure],
                1.25,
                "linear is 1",
            )
        )
    return not all(results)


sys.exit(one(*sys.argv[2:]) if sys.argv[1:2] == ["--one"] else main(sys.argv[1:]))
