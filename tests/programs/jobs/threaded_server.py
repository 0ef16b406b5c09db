"""An HTTP server with a thread for each request. One request in ten misses its cache."""

import http.client
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median

import torch

model = torch.nn.Linear(4096, 4096).cuda()
x = torch.zeros(4096, 4096, device="cuda")
latencies = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        start = time.perf_counter()
        if self.path.endswith("5"):
            time.sleep(0.03)
        with torch.no_grad():
            model(x).sum().item()
        self.send_response_only(204)
        self.end_headers()
        latencies.append(time.perf_counter() - start)


model(x).sum().item()
with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for number in range(40):
        time.sleep(0.03)
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request("GET", f"/{number}")
        connection.getresponse().read()
    server.shutdown()
print(json.dumps({"request": median(latencies[1:])}))
