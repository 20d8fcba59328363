"""Runs a model that is larger than the DRAM tier, or than the GPU, a layer at a time.

    python stream_layers.py /data/model --layers 128 [--device cuda]

While one layer computes, the next is on its way from NVMe or from another node. The process holds
one layer at a time. The model, 16 MiB a layer, is made if it is missing.
"""

import argparse
from pathlib import Path

import torch

import tierline

WIDTH = 2048


def make_model(layers: list[Path]) -> None:
    random = torch.Generator().manual_seed(0)
    for path in layers:
        weight = torch.randn(WIDTH, WIDTH, generator=random) / WIDTH**0.5
        tierline.save_safetensors({"weight": weight, "bias": torch.full((WIDTH,), 0.01)}, path)


def apply_layer(path: Path, activations: torch.Tensor) -> torch.Tensor:
    layer = tierline.load_safetensors(path, activations.device)
    return torch.addmm(layer["bias"].torch(), activations, layer["weight"].torch()).tanh()


def forward(layers: list[Path], activations: torch.Tensor) -> torch.Tensor:
    for index, path in enumerate(layers):
        if index + 1 < len(layers):
            tierline.prefetch(layers[index + 1])
        activations = apply_layer(path, activations)
    return activations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    layers = [arguments.folder / f"layer{index}.safetensors" for index in range(arguments.layers)]
    if not all(path.exists() for path in layers):
        make_model(layers)
    output = forward(layers, torch.ones(1, WIDTH, device=arguments.device))
    mebibytes = sum(path.stat().st_size for path in layers) >> 20
    print(f"streamed {mebibytes} MiB; the output's norm is {output.norm().item():.4f}")


if __name__ == "__main__":
    main()
