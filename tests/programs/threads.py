"""Threads with streams of their own, and a wait in one thread for another's work."""

import threading

import torch

x = torch.ones(16, device="cuda")


@profile
def worker(stream, length):
    with torch.cuda.stream(stream):
        for _ in range(15):
            torch.cuda._sleep(length)
            torch.cuda._sleep(2_000_000)
            x.sum().item()


@profile
def producer():
    torch.cuda._sleep(150_000_000)


@profile
def main():
    threads = [
        threading.Thread(target=worker, args=(torch.cuda.Stream(), n))
        for n in (10_000_000, 17_000_000)
    ]
    threads.append(threading.Thread(target=producer))
    for thread in threads:
        thread.start()
    threads[-1].join()
    torch.cuda.current_stream().synchronize()
    for thread in threads:
        thread.join()


x.sum().item()
main()
