"""Data-parallel training: each worker reads its own node's files, and a server shares the weights.

    python parameter_server.py server /data/run --workers 2
    torchrun --nnodes 2 ... parameter_server.py worker /data/run

Weights and gradients travel through the volume, as atomic saves that the other side waits for.
torch.distributed carries only the plan of who reads which file.
"""

import argparse
import hashlib
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn

import tierline
from tierline.dataset import FileDataset

FEATURES = 256
FILES_PER_WORKER = 24
ROWS_PER_FILE = 128
STEPS = 2 * FILES_PER_WORKER
LEARNING_RATE = 0.2
PATIENCE_SECONDS = 120


def publish(tensors: dict[str, torch.Tensor], path: Path, step: int) -> None:
    tierline.save_safetensors(tensors, path, metadata={"step": str(step)})


def receive(path: Path, step: int) -> dict[str, torch.Tensor]:
    seen = None
    while True:
        seen = tierline.wait_for_change(path, seen, PATIENCE_SECONDS)
        tensors = tierline.load_safetensors(path)
        if tensors.metadata["step"] == str(step):
            return {name: tensor.torch() for name, tensor in tensors.items()}


def serve(folder: Path, workers: int) -> None:
    weights = nn.Linear(FEATURES, 1).state_dict()
    for step in range(STEPS):
        publish(weights, folder / "weights.safetensors", step)
        for rank in range(workers):
            for name, gradient in receive(folder / f"gradient{rank}.safetensors", step).items():
                weights[name] -= LEARNING_RATE / workers * gradient
    publish(weights, folder / "weights.safetensors", STEPS)


def make_files(folder: Path) -> None:
    """Stands in for a real dataset. A file's first copy stays on the node that wrote it."""
    folder.mkdir(exist_ok=True)
    truth = torch.randn(FEATURES, 1, generator=torch.Generator().manual_seed(0)) / FEATURES**0.5
    for _ in range(FILES_PER_WORKER):
        points = torch.randn(ROWS_PER_FILE, FEATURES)
        rows = torch.cat([points, points @ truth], dim=1)
        tierline.write(folder / hashlib.sha1(rows.numpy().tobytes()).hexdigest(), rows)


def decode(path: str, data: memoryview) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.float32).view(-1, FEATURES + 1)


def epochs(dataset: FileDataset) -> Iterator[torch.Tensor]:
    for epoch in range(STEPS // len(dataset)):
        dataset.set_epoch(epoch)
        yield from dataset


def work(folder: Path) -> None:
    distributed.init_process_group("gloo", timeout=timedelta(seconds=PATIENCE_SECONDS))
    rank, node = distributed.get_rank(), tierline.node_name(folder)
    torch.manual_seed(1 + rank)
    make_files(folder / "data")
    distributed.barrier()
    dataset = FileDataset(sorted((folder / "data").iterdir()), decode, shuffle=True)
    distributed.destroy_process_group()
    local = sum(any(node in part.nodes for part in tierline.locate(path)) for path in dataset.paths)
    print(f"worker {rank}: {local} of {len(dataset)} files are on its node, {node}")

    model = nn.Linear(FEATURES, 1)
    for step, rows in enumerate(epochs(dataset)):
        model.load_state_dict(receive(folder / "weights.safetensors", step))
        loss = nn.functional.mse_loss(model(rows[:, :-1]), rows[:, -1:])
        names, parameters = zip(*model.named_parameters(), strict=True)
        gradients = zip(names, torch.autograd.grad(loss, parameters), strict=True)
        dense = {name: gradient.contiguous() for name, gradient in gradients}
        publish(dense, folder / f"gradient{rank}.safetensors", step)
        if step in (0, STEPS - 1):
            print(f"worker {rank}: step {step}, loss {loss.item():.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["server", "worker"])
    parser.add_argument("folder", type=Path, help="a new folder on the volume")
    parser.add_argument("--workers", type=int, default=2, help="how many the server waits for")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if arguments.role == "server":
        serve(arguments.folder, arguments.workers)
    else:
        work(arguments.folder)


if __name__ == "__main__":
    main()
