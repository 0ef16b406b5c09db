"""A check on live clocks is repeated only when the machine was measured to be crowded while it ran."""

import threading
import time
import warnings

NAP_S = 0.005
LATE_S = (
    0.002  # on a machine with a free core, a sleeper wakes within a fraction of this
)
CROWDED_S = (
    0.02  # of lateness, all told: 2% of the second or so that a scored loop lasts
)


def _watch(done, lateness):
    while not done.is_set():
        start = time.monotonic()
        time.sleep(NAP_S)
        if (late := time.monotonic() - start - NAP_S) > LATE_S:
            lateness.append(late)


def on_live_clocks(check, attempts=3):
    for left in reversed(range(attempts)):
        done, lateness = threading.Event(), []
        threading.Thread(target=_watch, args=(done, lateness), daemon=True).start()
        try:
            return check()
        except AssertionError as error:
            if not left or sum(lateness) < CROWDED_S:
                raise
            warnings.warn(
                f"repeated, as the machine stalled for {sum(lateness):.3f} s: {str(error)[:200]}",
                stacklevel=2,
            )
        finally:
            done.set()
