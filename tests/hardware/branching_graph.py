"""A CUDA graph whose longest kernel is on a branch."""

import torch

MS = 1_000_000

graph = torch.cuda.CUDAGraph()
side = torch.cuda.Stream()
with torch.cuda.graph(graph):
    torch.cuda._sleep(1 * MS)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(9 * MS)
    torch.cuda._sleep(2 * MS)
    torch.cuda.current_stream().wait_stream(side)
for _ in range(10):
    graph.replay()
    torch.cuda.current_stream().synchronize()
