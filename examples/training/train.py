"""Trains a small classifier from a shared volume, and resumes from its checkpoint if there is one.

Nothing here knows about tierline: the volume is an ordinary folder. With RANK, WORLD_SIZE,
MASTER_ADDR and MASTER_PORT set, several processes train together.
"""

import argparse
import hashlib
import os
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn

FEATURES = 1024
CLASSES = 10
SHARDS = 4
ROWS_PER_SHARD = 5120  # 20 MiB
BATCH_ROWS = 256


def save(value: object, path: Path) -> None:
    """Readers on any node see the old file or the whole new one, also after a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(value, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def make_dataset(shards: list[Path]) -> None:
    """Stands in for a real dataset: a noisy cloud of points for each class."""
    random = torch.Generator().manual_seed(0)
    centres = 0.08 * torch.randn(CLASSES, FEATURES, generator=random)
    for path in shards:
        labels = torch.randint(CLASSES, (ROWS_PER_SHARD,), generator=random)
        points = centres[labels] + torch.randn(ROWS_PER_SHARD, FEATURES, generator=random)
        save((points, labels), path)


def train_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, shards: list[Path]) -> float:
    losses = []
    for path in shards:
        points, labels = torch.load(path, mmap=True, weights_only=True)
        for batch, answers in zip(points.split(BATCH_ROWS), labels.split(BATCH_ROWS), strict=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(batch), answers)
            torch.autograd.backward(loss)
            optimizer.step()
            losses.append(loss.item())
    return sum(losses) / len(losses)


def digest(model: nn.Module) -> str:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("volume", type=Path)
    parser.add_argument("--epochs", type=int, required=True, help="stop after this epoch")
    arguments = parser.parse_args()
    rank, world = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    shards = [arguments.volume / "dataset" / f"shard-{n}.pt" for n in range(SHARDS)]
    checkpoint = arguments.volume / "checkpoints" / "latest.pt"

    if rank == 0 and not all(path.exists() for path in shards):
        make_dataset(shards)
        print(f"wrote {SHARDS} shards")
    if world > 1:
        distributed.init_process_group("gloo", timeout=timedelta(minutes=5))
        distributed.barrier()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    finished = 0
    if checkpoint.exists():
        state = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        finished = state["epoch"]
        print(f"resumed after epoch {finished}, weights {digest(model)}")

    replica = nn.parallel.DistributedDataParallel(model) if world > 1 else model
    for epoch in range(finished + 1, arguments.epochs + 1):
        loss = train_epoch(replica, optimizer, shards[rank::world])
        if rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save(state | {"epoch": epoch}, checkpoint)
        print(f"epoch {epoch}, loss {loss:.4f}, weights {digest(model)}")

    if world > 1:
        distributed.barrier()
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
