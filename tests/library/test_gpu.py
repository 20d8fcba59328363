"""GPU memory, over the stand-in driver. Its pointers fault if the host touches them."""

import ctypes
import os
import random
from collections.abc import Iterator
from pathlib import Path

import numpy
import pyarrow
import pytest
import safetensors.torch
import torch

import tierline

from mounts import MIB, PATIENCE_SECONDS, Mounts, python, run, up

DATA = random.Random(4).randbytes(9 * MIB + 5)


def on_gpu(tensor: tierline.Tensor) -> bytes:
    """Its bytes, as the driver itself reports them."""
    assert tensor.device == "cuda:0"
    cuda, context = ctypes.CDLL("libcuda.so"), ctypes.c_void_p()
    host, size = ctypes.create_string_buffer(tensor.nbytes), ctypes.c_size_t(tensor.nbytes)
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxPushCurrent_v2(context) == 0
    assert not size or cuda.cuMemcpyDtoH_v2(host, ctypes.c_uint64(tensor.data_ptr()), size) == 0
    assert cuda.cuCtxPopCurrent_v2(ctypes.byref(context)) == 0
    return host.raw


def saved(tensors: dict[str, object], path: Path) -> Path:
    tierline.save_safetensors(tensors, path)
    return path


class Foreign:
    """Stands for a framework's GPU tensor: all that can be seen of it is DLPack."""

    def __init__(self, tensor: tierline.Tensor) -> None:
        self.__dlpack__ = tensor.__dlpack__


@pytest.fixture(scope="module")
def with_tier(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Mounts]:
    options = ["--dram=128MiB", "--nvme=256MiB", "--gpu=64MiB", "--gpu-sharing"]
    with up(tmp_path_factory.mktemp("gpu"), *options) as mounts:
        yield mounts


def test_bytes_go_into_and_out_of_gpu_memory(ends: tuple[Path, Path]) -> None:
    tierline.write(ends[0], DATA)
    buffer = tierline.empty(len(DATA) - 7, device="cuda")
    transfer = tierline.read_into(ends[1], Foreign(buffer), offset=7)
    assert (transfer, transfer.route) == (buffer.nbytes, "staged")
    assert on_gpu(buffer) == DATA[7:]
    tierline.write(ends[0], Foreign(buffer))
    assert ends[1].read_bytes() == DATA[7:]


def test_tensors_and_slices_arrive_aligned(ends: tuple[Path, Path]) -> None:
    tensors = {f"t{size}": torch.rand(size, 6) for size in (0, 1, 32, 64, 333, 100_000)}
    safetensors.torch.save_file(tensors, ends[0])
    slices = {"t333": tierline.Shard(1, 2, dim=1), "t64": tierline.Slice(5, 9)}
    loaded = tierline.load_safetensors(ends[1], torch.device("cuda:0"), slices=slices)
    for name, tensor in (
        tensors | {"t333": tensors["t333"][:, 3:], "t64": tensors["t64"][5:9]}
    ).items():
        assert loaded[name].__dlpack_device__() == (2, 0) and loaded[name].data_ptr() % 256 == 0
        assert (loaded[name].shape, on_gpu(loaded[name])) == (
            tensor.shape,
            tensor.numpy().tobytes(),
        )


@pytest.mark.parametrize("wait", [True, False])
def test_gpu_tensors_are_saved(volume: Mounts, wait: bool) -> None:
    tensors = {"large": torch.rand(2 * MIB), "small": torch.rand(3)}
    loaded = tierline.load_safetensors(saved(tensors, volume.a / "in"), "cuda")
    handle = tierline.save_safetensors(
        {n: Foreign(t) for n, t in loaded.items()}, volume.a / "out", wait
    )
    tierline.read_into(volume.a / "in", loaded["large"])
    assert wait or handle.result(PATIENCE_SECONDS) is None
    copy = safetensors.torch.load_file(volume.b / "out")
    assert all(copy[name].equal(tensor) for name, tensor in tensors.items())


def test_arrow_columns_arrive_on_the_gpu(volume: Mounts) -> None:
    table = pyarrow.table({"x": numpy.arange(1000.0), "text": ["ab"] * 1000})
    with pyarrow.ipc.new_file(volume.a / "file", table.schema) as writer:
        writer.write_table(table, 400)
    opened = tierline.open_arrow(volume.b / "file", "cuda:0")
    assert on_gpu(opened["x"]) == numpy.arange(1000.0).tobytes()
    assert on_gpu(opened.batches[2]["text"].values) == b"ab" * 200


def test_two_processes_share_the_gpu_tiers_one_copy(with_tier: Mounts) -> None:
    def tier_use() -> int:
        return next(t["used"] for t in with_tier.report(with_tier.b)["tiers"] if t["name"] == "gpu")

    saved({"w": numpy.frombuffer(DATA, "u1")}, with_tier.a / "shared")
    mine = tierline.load_safetensors(with_tier.b / "shared", "cuda", shared=True)["w"]
    assert (mine.route, on_gpu(mine)) == ("gpu-tier", DATA)
    used = tier_use()
    code = """
    theirs = tierline.load_safetensors(sys.argv[1], "cuda", shared=True)["w"]
    print(theirs.tobytes()[-8:].hex())
    """
    # With less memory of its own than the tensor needs, it cannot have made a copy.
    output = python(code, with_tier.b / "shared", CUDA_STAND_IN_MEMORY=str(4 * MIB))
    assert output.strip() == DATA[-8:].hex()
    assert tier_use() == used >= len(DATA)
    with pytest.raises(tierline.ReadOnlyBufferError):
        tierline.read_into(with_tier.b / "shared", Foreign(mine))


def test_a_private_load_from_the_tier_can_be_written(with_tier: Mounts) -> None:
    path = saved({"w": numpy.frombuffer(DATA, "u1")}, with_tier.a / "private")
    run(os.environ["TIERLINE_BIN"], "warm", path, "--tier", "gpu")
    first = tierline.load_safetensors(path, "cuda")["w"]
    assert first.route == "gpu-tier"
    tierline.read_into(path, first)
    assert on_gpu(first) != DATA == on_gpu(tierline.load_safetensors(path, "cuda")["w"])


def test_a_shared_tensor_that_a_gpu_could_not_address_is_copied(with_tier: Mounts) -> None:
    header = b'{"x":{"dtype":"I32","shape":[1],"data_offsets":[0,4]}}'.ljust(101)
    (with_tier.a / "odd").write_bytes(len(header).to_bytes(8, "little") + header + b"abcd")
    x = tierline.load_safetensors(with_tier.a / "odd", "cuda", shared=True)["x"]
    assert (x.route, x.data_ptr() % 4, on_gpu(x)) == ("copied", 0, b"abcd")


def test_off_a_volume_a_shared_load_is_a_private_one(tmp_path: Path) -> None:
    path = saved({"w": numpy.frombuffer(DATA, "u1")}, tmp_path / "file")
    tensor = tierline.load_safetensors(path, "cuda", shared=True)["w"]
    assert (tensor.route, on_gpu(tensor)) == ("staged", DATA)


def test_sharing_is_refused_where_it_is_off_or_does_not_fit(
    volume: Mounts, with_tier: Mounts
) -> None:
    with pytest.raises(tierline.SharingOffError):
        tierline.load_safetensors(saved({"w": torch.ones(9)}, volume.a / "w"), 0, shared=True)
    large = saved({"w": tierline.empty(70 * MIB)}, with_tier.a / "large")
    with pytest.raises(tierline.GpuFullError):
        tierline.load_safetensors(large, 0, shared=True)


def test_a_full_gpu_is_reported_and_dropped_tensors_free_it(volume: Mounts) -> None:
    code = """
    held = tierline.load_safetensors(sys.argv[1], "cuda")["w"].__dlpack__()
    try:
        tierline.load_safetensors(sys.argv[1], "cuda")
    except tierline.GpuFullError:
        del held
        print(tierline.load_safetensors(sys.argv[1], "cuda")["w"].nbytes >> 20)
    """
    path = saved({"w": tierline.empty(10 * MIB)}, volume.a / "file")
    assert python(code, path, CUDA_STAND_IN_MEMORY=str(16 * MIB)) == "10\n"


def test_an_absent_gpu_or_driver_is_reported(volume: Mounts) -> None:
    code = """
    try:
        tierline.load_safetensors(sys.argv[1], "cuda:99")
    except tierline.NoGpuError:
        print(tierline.load_safetensors(sys.argv[1])["w"].tobytes())
    """
    path = saved({"w": numpy.frombuffer(b"ok", "u1")}, volume.a / "file")
    for variables in [{}, {"CUDA_STAND_IN_DEVICES": ""}, {"LD_PRELOAD": ""}]:
        assert python(code, path, **variables) == "b'ok'\n"


def test_s22_a_forked_child_is_refused_the_gpu_and_can_use_the_host(volume: Mounts) -> None:
    code = """
    on_gpu = tierline.load_safetensors(sys.argv[1], "cuda")["w"]
    if os.fork() == 0:
        try:
            tierline.read_into(sys.argv[1], on_gpu)
        except tierline.ForkedError:
            del on_gpu
            print("child", tierline.load_safetensors(sys.argv[1])["w"].tobytes())
        sys.exit()
    assert os.wait()[1] == 0
    print("parent", on_gpu.tobytes())
    """
    saved({"w": numpy.frombuffer(b"ok", "u1")}, volume.a / "file")
    assert python(code, volume.b / "file") == "child b'ok'\nparent b'ok'\n"
