"""Trains a classifier on scikit-learn's digits on several replicas, then in one plain loop, and compares."""

import argparse

import torch
import torch.nn.functional as F
from rich.progress import track
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import torchdist as td

Loader = DataLoader[tuple[Tensor, ...]]


def build() -> tuple[nn.Module, torch.optim.Optimizer, Loader, Loader]:
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    training, held_out = random_split(
        TensorDataset(torch.tensor(pixels) / 16, torch.tensor(labels)), [0.8, 0.2]
    )
    model = nn.Sequential(nn.Linear(64, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))
    model.double()  # so that rounding hides no difference
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    return (
        model,
        optimizer,
        DataLoader(training, batch_size=64, shuffle=True),
        DataLoader(held_out, batch_size=64),
    )


def train_plainly(epochs: int) -> dict[str, Tensor]:
    model, optimizer, loader, _ = build()
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model.state_dict()


def train(strategy: td.Strategy, epochs: int) -> tuple[dict[str, Tensor], Tensor]:
    model, optimizer, loader, held_out = build()
    model, optimizer = strategy.prepare(model, optimizer)
    batches = strategy.distribute(loader)
    description = f"Training on {strategy.num_replicas} replicas ({strategy.device.type})"
    for _ in track(range(epochs), description, disable=not strategy.is_chief):
        for x, y in batches:
            optimizer.zero_grad()
            strategy.backward(F.cross_entropy(model(x), y))
            optimizer.step()
    model.eval()
    with torch.no_grad():
        correct = torch.cat(
            [strategy.gather(model(x).argmax(1) == y) for x, y in strategy.distribute(held_out)]
        )
    return model.cpu().state_dict(), correct.cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.device_count() >= args.replicas else "cpu"
    weights, correct = td.launch(train, args.epochs, replicas=args.replicas, device=device)[0]
    print(f"Accuracy on {len(correct)} held-out rows: {correct.double().mean():.3f}")
    distance = max((weights[name] - value).abs().max() for name, value in train_plainly(args.epochs).items())
    print(f"Largest difference from the plain loop's weights: {distance:.1e}")


if __name__ == "__main__":
    main()
