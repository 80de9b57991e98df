"""Train a small network on scikit-learn's digits, calibrate it, and plot the reliability diagram.

Usage: python examples/digits.py [IMAGE_PATH]
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from tempscale_torch import TemperatureScaler, plot_reliability


def main(image_path: str = "reliability.png") -> None:
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    # Without noise the network misclassifies too few rows for a reliability diagram.
    pixels = pixels.float() / 16 + 0.3 * torch.randn(pixels.shape)
    splits = random_split(TensorDataset(pixels, labels), [400, 400, 997])
    train_loader, val_loader, test_loader = (DataLoader(split, batch_size=50) for split in splits)

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(100):
        for inputs, target in train_loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), target).backward()
            optimizer.step()

    scaler = TemperatureScaler(model).fit(val_loader).eval()
    before, after = scaler.evaluate(test_loader, n_bins=10)

    print(scaler.result)
    print(f"held-out NLL {before.nll:.3f} -> {after.nll:.3f}")
    print(f"held-out ECE {before.ece:.3f} -> {after.ece:.3f}")
    ax = plot_reliability(before, label="Uncalibrated")
    plot_reliability(after, ax=ax, label=f"T = {scaler.temperature:.2f}")
    ax.figure.savefig(image_path, dpi=150)
    print(f"saved {image_path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
