"""A saving is promised for a download whose value the next line needs, as in any RL rollout.

Run: simgpu syncprof run needed_value_promised_as_saving.py; time it with and without [follow]
Right: say that the saving needs other work to overlap, and is nil if the value is used at once.
"""
import sys
import time

import torch

state = torch.zeros(4, device="cuda")
pinned, done = torch.zeros(4).pin_memory(), torch.cuda.Event()


def act():
    torch.cuda._sleep(5_000_000)  # the policy
    if "follow" in sys.argv:
        action = pinned.copy_(state, non_blocking=True)
        done.record()
        done.synchronize()
    else:
        action = state.cpu()
    time.sleep(0.004 + action[0].item())  # the environment, which needs the action


start = time.perf_counter()
for _ in range(100):
    act()
print(f"{(time.perf_counter() - start) * 10:.1f} ms a step")
