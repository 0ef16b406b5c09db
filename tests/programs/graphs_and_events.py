"""A graph captured and replayed while profiled, an event sync, and a wait beside a busy unrelated stream."""

import torch

x = torch.ones(16, device="cuda")
side = torch.cuda.Stream()


@profile
def main():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(20):
            torch.cuda._sleep(500_000)
            x.add_(1)
    done = torch.cuda.Event()
    for _ in range(20):
        with torch.cuda.stream(side):
            for _ in range(40):
                torch.cuda._sleep(400_000)
        graph.replay()
        done.record()
        torch.cuda._sleep(15_000_000)
        done.synchronize()
        x.sum().item()


main()
