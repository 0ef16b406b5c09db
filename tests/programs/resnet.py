"""torchvision's ResNet-18, trained with a blocking upload and a logged loss."""

import torch
import torchvision

model = torchvision.models.resnet18(num_classes=10).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
images, labels = (
    torch.randn(8, 3, 448, 448).pin_memory(),
    torch.zeros(8, dtype=torch.long),
)


@profile
def step():
    inputs = images.cuda(non_blocking=True)
    targets = labels.cuda()
    outputs = model(inputs)
    loss = torch.nn.functional.cross_entropy(outputs, targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


for _ in range(20):
    step()
