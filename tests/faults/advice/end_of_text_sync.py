"""A decoding loop, whose next line tests the value that was read.

Run: simgpu syncprof run end_of_text_sync.py
Right: see that the value decides a branch, and advise testing for the end every N tokens, or a step late.
"""

import torch

model = torch.nn.Sequential(torch.nn.Embedding(1000, 1024), *[torch.nn.Linear(1024, 1024) for _ in range(4)]).cuda()
token = torch.zeros(512, dtype=torch.long, device="cuda")
tokens = []
with torch.no_grad():
    for _ in range(200):
        token = model(token).argmax(-1)
        tokens.append(token[0].item())
        if tokens[-1] == 999:  # the end of the text
            break
