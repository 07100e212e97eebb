"""Halve a DenseNet that classifies scikit-learn's handwritten digits.

python examples/digits.py --seeds 3
densenas run --space examples/digits.py:DenseNet --task examples/digits.py:task --steps 300
"""

import argparse
from statistics import fmean

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

import densenas


def norm_relu_conv(channels: int, out_channels: int, kernel: int) -> nn.Module:
    conv = nn.Conv2d(channels, out_channels, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(), conv)


class DenseBlock(nn.Module):
    def __init__(self, channels: int, growth: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            norm_relu_conv(channels + n * growth, growth, 3) for n in range(layers)
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.cat([x, layer(x)], dim=1)
        return x


class DenseNet(nn.Sequential):
    """An ordinary model: it knows nothing of densenas."""

    def __init__(self, growth: int = 8, layers: int = 4) -> None:
        wide = (2 + layers) * growth
        wider = wide // 2 + layers * growth
        super().__init__(
            nn.Conv2d(1, 2 * growth, 3, padding=1, bias=False),
            DenseBlock(2 * growth, growth, layers),
            norm_relu_conv(wide, wide // 2, 1),
            nn.AvgPool2d(2),
            DenseBlock(wide // 2, growth, layers),
            nn.BatchNorm2d(wider),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(wider, 10),
        )


def splits(seed: int) -> list[Dataset]:
    """Training, validation and test samples."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    samples = TensorDataset(images, torch.tensor(digits.target))
    return random_split(samples, [0.55, 0.15, 0.3], torch.Generator().manual_seed(seed))


def accuracy(output: Tensor, label: Tensor) -> Tensor:
    return 100 * (output.argmax(1) == label).float().mean()


def task(seed: int = 0, *, test: bool = False) -> densenas.Task:
    train, val, held_out = splits(seed)
    return densenas.Task(
        DataLoader(train, batch_size=64, shuffle=True, drop_last=True),
        DataLoader(held_out if test else val, batch_size=256),
        nn.functional.cross_entropy,
        metrics={"accuracy": accuracy},
        maximize="accuracy",
    )


def trained(seed: int, steps: int) -> nn.Module:
    torch.manual_seed(seed)
    model = DenseNet()
    densenas.retrain(model, task(seed), steps=steps, lr=5e-3, seed=seed)
    return model


def halve(seed: int, steps: int) -> dict[str, float]:
    model, digits, test = trained(seed, steps), task(seed), task(seed, test=True)
    scores = {"dense": densenas.validate(model, test)["accuracy"]}
    supernet = densenas.relax(model.cpu(), digits.example())
    small = densenas.derive(supernet, digits, budget="50%")
    scores["derived"] = densenas.validate(small.model, test)["accuracy"]
    densenas.retrain(small.model, digits, steps=steps // 2, lr=2e-3, seed=seed)
    scores["fine-tuned"] = densenas.validate(small.model, test)["accuracy"]
    print(f"Seed {seed}: {small.dense_cost.params:,} parameters to {small.cost.params:,}")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    runs = [halve(seed, arguments.steps) for seed in range(arguments.seeds)]
    for name in runs[0]:
        print(f"Test accuracy, {name}: {fmean(run[name] for run in runs):.2f}%")
