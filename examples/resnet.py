"""Trains a ResNet, with batch norm, on scikit-learn's digits. Run it with python or torchrun."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import torchdist as td


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default=Path("runs/resnet"))
parser.add_argument("--epochs", type=int, default=5)
args = td.add_arguments(parser).parse_args()

strategy = td.from_arguments(args)
torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(
    torch.tensor(images / 16, dtype=torch.get_default_dtype()).view(-1, 1, 8, 8), torch.tensor(labels)
)
train, held_out = random_split(digits, [0.8, 0.2])
blocks = Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)
model = nn.Sequential(
    convolution(1, 16, 3), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
)

model, optimizer = strategy.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
)
loader = strategy.distribute(DataLoader(train, 64, shuffle=True))
tests = strategy.distribute(DataLoader(held_out, 128))
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
checkpointer = td.Checkpointer(
    args.output, model=model, optimizer=optimizer, scheduler=scheduler, loader=loader, every=10
)
checkpointer.restore()

with checkpointer.watch():
    for epoch in loader.epochs(args.epochs):
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            strategy.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            scheduler.step()
            checkpointer.step()
        model.eval()
        with torch.no_grad():
            correct = torch.cat([strategy.gather(model(x).argmax(1) == y) for x, y in tests])
        strategy.print(f"epoch {epoch}: accuracy {correct.float().mean():.4f}")
    checkpointer.save("final")
