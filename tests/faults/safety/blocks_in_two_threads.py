"""Two threads enter their first blocks at the same time. Both get a profile."""
import time
from concurrent.futures import ThreadPoolExecutor

import syncprof


def handle(profiler):
    with profiler as session:
        time.sleep(0.3)
    return session.profile


with ThreadPoolExecutor(2) as pool:
    profiles = list(pool.map(handle, [syncprof(quiet=True), syncprof(quiet=True)]))
print(profiles)
assert all(profile and profile.functions for profile in profiles), "a block lost its profile"
