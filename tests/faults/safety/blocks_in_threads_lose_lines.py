"""Four threads run the same block, inside an outer one. Each profile holds the sleeping line."""
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import syncprof

sys.setswitchinterval(1e-5)  # threads change as often as on a busy machine


def handle(_):
    with syncprof(quiet=True) as session:
        time.sleep(0.005)
    return session.profile


with syncprof(quiet=True), ThreadPoolExecutor(4) as pool:
    profiles = list(pool.map(handle, range(80)))
empty = [profile for profile in profiles if not (profile and profile.functions)]
print(len(empty), "of 80 blocks have no lines; warnings:", {w.code for p in empty if p for w in p.warnings})
raise SystemExit(bool(empty))
