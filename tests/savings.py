"""Programs whose sync can really be removed, to compare that with the predicted saving."""

from support import CASES, gpu_program

TIMED = """
import os
KEEP = not os.environ.get("WITHOUT_SYNC")

@profile
def train():
{}
    torch.cuda.synchronize()

start = time.perf_counter()
train()
print(time.perf_counter() - start)
"""
PER_LAYER = """
    for _ in range(15):
        for layer in range(12):
            time.sleep(0.002)
            torch.cuda._sleep(3 * MS)
            if KEEP:
                x.sum().item()  # the sync
        x.sum().item()"""
SLOW_HOST = """
    for _ in range(40):
        time.sleep(0.016)
        torch.cuda._sleep(5 * MS)
        if KEEP:
            x.sum().item()  # the sync"""
QUEUE_LIMIT = """
    for _ in range(4):
        torch.cuda._sleep(200 * MS)
        if KEEP:
            x.sum().item()  # the sync
        for _ in range(1200):
            x.add_(1)
        time.sleep(0.2)"""


PROGRAMS = {
    "removable_sync": CASES / "removable_sync.py",
    "futile_removal": CASES / "futile_removal.py",
    "per_layer": gpu_program(TIMED.format(PER_LAYER)),
    "slow_host": gpu_program(TIMED.format(SLOW_HOST)),
    "queue_limit": gpu_program(TIMED.format(QUEUE_LIMIT)),
}
