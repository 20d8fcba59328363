"""examples/python. Those that need one process run in this one, which has imported PyTorch."""

import re
import runpy
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch

from mounts import EXAMPLES, MIB, Mounts, run, up

Example = Callable[..., str]


@pytest.fixture
def example(monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]) -> Example:
    def main(name: str, *arguments: object) -> str:
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return main


def test_logistic_regression_finds_the_true_weights(volume: Mounts, example: Example) -> None:
    output = example("logistic_regression.py", volume.a / "points.arrow")
    weights = [float(line.split()[1]) for line in output.splitlines()]
    assert weights == pytest.approx([2, -3, 1, 0], abs=0.1)
    assert example("logistic_regression.py", volume.b / "points.arrow") == output


def test_logistic_regression_loads_the_same_columns_on_the_stand_in_gpu(volume: Mounts) -> None:
    """The stand-in runs no kernels, so the columns come back to the CPU for the arithmetic."""
    code = runpy.run_path(str(EXAMPLES / "logistic_regression.py"))
    code["make_dataset"](volume.a / "points.arrow")
    on_gpu = code["load"](volume.b / "points.arrow", "cuda")
    assert {column.device for column in on_gpu.values()} == {"cuda:0"}
    weights = code["fit"]({name: column.to("cpu") for name, column in on_gpu.items()})
    assert list(weights.values()) == pytest.approx([2, -3, 1, 0], abs=0.1)


def test_workers_read_local_files_and_learn_through_the_server(
    volume: Mounts, example: Example
) -> None:
    def remote_bytes() -> int:
        return sum(volume.report(path)["reads"]["remote_bytes"] for path in (volume.a, volume.b))

    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    # As in pods, both workers know the volume by the same path.
    worker = [sys.executable, EXAMPLES / "parameter_server.py", "worker", "."]
    before = remote_bytes()
    with ThreadPoolExecutor() as pool:
        workers = [
            pool.submit(run, "env", "-C", folder, *worker, RANK=str(rank), WORLD_SIZE="2", **group)
            for rank, folder in enumerate([volume.b, volume.a])
        ]
        try:
            example("parameter_server.py", "server", volume.a)
        finally:
            outputs = [worker.result() for worker in workers]
    for output, node in zip(outputs, ["node2", "node1"], strict=True):
        assert f"24 of 24 files are on its node, {node}" in output
        first, last = map(float, re.findall(r"loss (\S+)", output))
        assert last < first / 100
    # Only weights and gradients crossed the network: less than three of the 48 files.
    assert remote_bytes() - before < 3 * next((volume.a / "data").iterdir()).stat().st_size


def test_a_model_larger_than_the_dram_tiers_is_streamed(tmp_path: Path, example: Example) -> None:
    with up(tmp_path, "--dram=48MiB", "--nvme=512MiB") as small:
        outputs = [example("stream_layers.py", path, "--layers=8") for path in (small.a, small.b)]
        expected = torch.ones(1, 2048)
        for index in range(8):
            layer = safetensors.torch.load((small.a / f"layer{index}.safetensors").read_bytes())
            expected = (expected @ layer["weight"] + layer["bias"]).tanh()
        assert small.report(small.a)["reads"]["nvme_bytes"] > 48 * MIB
    for output in outputs:
        assert output.startswith("streamed 128 MiB")
        assert float(output.split()[-1]) == pytest.approx(expected.norm().item(), abs=1e-3)
