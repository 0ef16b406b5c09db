"""A program that does not use Lightning gets Lightning's advice if a library's path holds that word.

Run: syncprof run lightning_in_a_path.py, on a GPU with tensor cores. The library lies in an environment named "lightning".
Right: 'Run the forward pass under torch.autocast(...)'.
"""
import pathlib
import sys
import tempfile

import torch

site = pathlib.Path(tempfile.mkdtemp(), "envs/lightning/site-packages")
site.mkdir(parents=True)
(site / "nets.py").write_text(
    "import torch\n"
    "class Net(torch.nn.Linear):\n"
    "    def forward(self, x):\n"
    "        y = x @ self.weight\n"
    "        return y @ self.weight\n"
)
sys.path.append(str(site))
import nets

model, x = nets.Net(2048, 2048, device="cuda"), torch.ones(2048, 2048, device="cuda")
for _ in range(20):
    model(x).sum().item()
