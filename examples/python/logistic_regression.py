"""Logistic regression over the columns of an Arrow file, with the same code on CPU and GPU.

    python logistic_regression.py /data/points.arrow [--device cuda]

The columns become tensors where they lie: nothing is parsed, and on the CPU nothing is copied.
pyarrow is used only to make the file, if it is missing.
"""

import argparse
from pathlib import Path

import torch

import tierline

TRUE_WEIGHTS = {"age": 2.0, "income": -3.0, "visits": 1.0, "noise": 0.0}
LABEL = "bought"
ROWS = 100_000
STEPS = 100
LEARNING_RATE = 4.0


def make_dataset(path: Path) -> None:
    import pyarrow  # type: ignore[import-not-found]

    random = torch.Generator().manual_seed(0)
    columns = {name: torch.randn(ROWS, generator=random) for name in TRUE_WEIGHTS}
    odds = torch.stack([weight * columns[name] for name, weight in TRUE_WEIGHTS.items()]).sum(0)
    columns[LABEL] = torch.bernoulli(odds.sigmoid(), generator=random)
    table = pyarrow.table({name: column.numpy() for name, column in columns.items()})
    with pyarrow.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)


def load(path: Path, device: str) -> dict[str, tierline.Tensor]:
    table = tierline.open_arrow(path, device)
    return {name: table[name] for name in table.names}


def fit(columns: dict[str, tierline.Tensor]) -> dict[str, float]:
    """Gradient descent, a column at a time, on whichever device holds the columns."""
    features = {name: column.torch() for name, column in columns.items()}
    labels = features.pop(LABEL)
    weights = {name: labels.new_zeros(()) for name in features}
    for _ in range(STEPS):
        odds = torch.zeros_like(labels)
        for name, feature in features.items():
            odds += weights[name] * feature
        errors = odds.sigmoid() - labels
        for name, feature in features.items():
            weights[name] -= LEARNING_RATE * errors.dot(feature) / len(labels)
    return {name: float(weight) for name, weight in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if not arguments.path.exists():
        make_dataset(arguments.path)
    for name, weight in fit(load(arguments.path, arguments.device)).items():
        print(f"{name}: {weight:.2f}")


if __name__ == "__main__":
    main()
