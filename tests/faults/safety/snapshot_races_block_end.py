"""A snapshot that is asked for while its block ends returns at once."""
import os
import threading
import time

import syncprof


def watch(session):
    while session.profile is None:
        session.snapshot()


for attempt in range(10):
    with syncprof(quiet=True) as session:
        watchers = [threading.Thread(target=watch, args=(session,), daemon=True) for _ in range(2)]
        for watcher in watchers:
            watcher.start()
        time.sleep(0.3)
    for watcher in watchers:
        watcher.join(5)
        if watcher.is_alive():
            print(f"block {attempt + 1}: snapshot() has not returned", flush=True)
            os._exit(1)
print("ok")
