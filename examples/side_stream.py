"""A wait goes to the stream that it depends on, not to whatever else is running.

syncprof run examples/side_stream.py        (needs a GPU)
"""

import torch

from syncprof import syncprof

teacher_stream, metrics_stream = torch.cuda.Stream(), torch.cuda.Stream()
large, small = torch.randn(4096, 4096, device="cuda"), torch.randn(1024, 4096, device="cuda")
torch.cuda.synchronize()


@syncprof
def step():
    with torch.cuda.stream(metrics_stream):
        small @ large  # unrelated: nothing below waits for it
    with torch.cuda.stream(teacher_stream):
        target = large @ large
    torch.cuda.current_stream().wait_stream(teacher_stream)
    return (target - large).square().mean().item()


for _ in range(30):
    step()
