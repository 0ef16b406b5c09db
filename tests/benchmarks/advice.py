"""What each piece of advice predicts, beside what following it saves: python
tests/benchmarks/advice.py [CODE...]
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from common import ROUNDS

import syncprof
from remedies import REMEDIES, bare_step_seconds, profiled

print("| Advice | Step | Predicted saving | Measured saving | |\n|---|--:|--:|--:|---|")
results = []
for code in sys.argv[1:] or REMEDIES:
    with tempfile.TemporaryDirectory() as folder:
        run = profiled(Path(folder), code, False)
        runs = [
            [
                bare_step_seconds(Path(folder), code, followed)
                for followed in (False, True)
            ]
            for _ in range(ROUNDS)
        ]
        before, after = map(median, zip(*runs))
        advice = run.advice.get(code, {"least_s": 0, "most_s": 0})
        saved = 1 - after / before
        loop_s = syncprof.load(Path(folder, "p.json")).loop.unprofiled_s
        least = advice["least_s"] / loop_s
        most = advice["most_s"] / loop_s
    results.append(round(least, 2) <= round(saved, 2) <= round(most, 2))
    outcome = "inside" if results[-1] else "OUTSIDE"
    print(
        f"| `{code}` | {before * 1e3:.1f} ms | {least:.0%} to {most:.0%} | {saved:.0%} | {outcome} |",
        flush=True,
    )
sys.exit(not all(results))
