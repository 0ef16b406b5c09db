"""Ray Train's workers send their profiles to the driver, which prints one merged report.

python examples/ray_train.py
"""

import ray
import torch
from ray.train import ScalingConfig
from ray.train.torch import TorchTrainer, get_device, prepare_model

from syncprof import syncprof


@syncprof(output="ray.json")
def train():
    model = prepare_model(torch.nn.Linear(256, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(20):
        loss = model(torch.randn(64, 256, device=get_device())).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


ray.init(num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1")
TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2, use_gpu=torch.cuda.device_count() > 1)).fit()
