"""Four greenlets each enter a block. Each gets a profile with lines."""
from gevent import monkey

monkey.patch_all()

import time

import gevent

import syncprof


def handle(seconds):
    with syncprof(quiet=True) as session:
        time.sleep(seconds)
    return bool(session.profile and session.profile.functions)


results = [job.value for job in gevent.joinall([gevent.spawn(handle, 0.05 * n) for n in range(1, 5)])]
print(results)
raise SystemExit(not all(results))
