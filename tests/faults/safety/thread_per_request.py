"""A new thread for each request, as ThreadingHTTPServer makes. It needs a GPU."""

import threading, time, torch

model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.GELU()).cuda()


def request():
    with torch.no_grad():
        model(torch.zeros(256, 2048, device="cuda")).cpu()


for _ in range(100):
    thread = threading.Thread(target=request)
    thread.start()
    thread.join()
    time.sleep(0.005)
