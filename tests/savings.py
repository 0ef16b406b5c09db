"""Programs whose sync can really be removed, to compare that with the predicted saving."""

from support import CASES, gpu_program, run_on_gpu, write

NAMES = ["removable_sync", "futile_removal", "PER_LAYER", "SLOW_HOST", "QUEUE_LIMIT"]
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


def remove_the_sync(folder, name):
    """The sync as it was profiled, and the run's seconds with it and without it."""
    program = (
        CASES / f"{name}.py"
        if name.islower()
        else write(folder, gpu_program(TIMED.format(globals()[name])))
    )
    run = run_on_gpu(folder, program)
    sync, before = run.sync("# the sync"), float(run.done.stdout)
    return (
        sync,
        before,
        float(run_on_gpu(folder, program, WITHOUT_SYNC="1").done.stdout),
    )
