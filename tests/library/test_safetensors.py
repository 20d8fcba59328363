"""Loading and saving, checked against the safetensors package."""

import errno
import gc
import json
import os
import random
import threading
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch

import tierline
from tierline import Shard, Slice

from mounts import MIB, PATIENCE_SECONDS, Mounts, in_dram_tier, python, up

DTYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 "
    "complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
    "float4_e2m1fn_x2"
)


def every_kind() -> dict[str, torch.Tensor]:
    noise = torch.randint(256, (3, 40), dtype=torch.uint8, generator=torch.manual_seed(0))
    tensors = {name: noise.clone().view(getattr(torch, name)) for name in DTYPES.split()}
    return tensors | {"bool": noise > 99, "scalar": torch.tensor(1.5), "é": torch.zeros(0, 4)}


def described(tensors: dict[str, torch.Tensor]) -> dict[str, object]:
    return {
        name: (tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist())
        for name, tensor in tensors.items()
    }


def to_torch(tensors: tierline.Tensors) -> dict[str, torch.Tensor]:
    return {name: torch.from_dlpack(tensor) for name, tensor in tensors.items()}


def raw_file(header: object, data: bytes = b"") -> bytes:
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype: str, shape: list[object], start: object, stop: object) -> dict[str, object]:
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def test_every_dtype_of_the_stock_writer_is_loaded(ends: tuple[Path, Path]) -> None:
    safetensors.torch.save_file(every_kind(), ends[0], {"step": "7"})
    loaded = tierline.load_safetensors(ends[1])
    assert described(to_torch(loaded)) == described(every_kind())
    assert loaded.metadata == {"step": "7"}


def test_the_stock_loader_reads_every_dtype_that_is_saved(ends: tuple[Path, Path]) -> None:
    tierline.save_safetensors(every_kind(), ends[0], metadata={"step": "7"})
    assert described(safetensors.torch.load_file(ends[1])) == described(every_kind())
    assert os.listdir(ends[1].parent) == [ends[1].name]


def test_six_bit_floats_survive_a_load_and_a_save(tmp_path: Path) -> None:
    (tmp_path / "in").write_bytes(raw_file({"x": entry("F6_E3M2", [2, 4], 0, 6)}, b"abcdef"))
    tierline.save_safetensors(tierline.load_safetensors(tmp_path / "in"), tmp_path / "out")
    [(_, saved)] = safetensors.deserialize((tmp_path / "out").read_bytes())
    assert saved == {"dtype": "F6_E3M2", "shape": [2, 4], "data": b"abcdef"}


def test_saved_tensors_are_aligned_by_their_order(volume: Mounts, lending: None) -> None:
    sizes = {"odd": 3, "first": MIB, "pair": 2, "second": 256, "third": 5 * MIB}
    arrays = {name: numpy.full(size, size % 251, "u1") for name, size in sizes.items()}
    tierline.save_safetensors(arrays | {"double": numpy.ones(1)}, volume.a / "file")
    loaded = tierline.load_safetensors(volume.a / "file")
    assert all(loaded[name].data_ptr() % 256 == 0 for name in ("first", "second", "third"))
    assert all(in_dram_tier(tensor.data_ptr(), volume) for tensor in loaded.values())
    assert all(loaded[name].tobytes() == array.tobytes() for name, array in arrays.items())


def test_a_tensor_is_copied_only_for_a_consumer_that_needs_alignment(tmp_path: Path) -> None:
    header = {"pad": entry("U8", [4], 0, 4), "x": entry("I32", [1], 4, 8)}
    header |= {"byte": entry("U8", [1], 8, 9), "y": entry("I32", [1], 9, 13)}
    text = json.dumps(header).encode().ljust(504)
    (tmp_path / "file").write_bytes(raw_file(text, b"....\7\0\0\0.\11\0\0\0"))
    loaded = tierline.load_safetensors(tmp_path / "file")
    x, y = loaded["x"], loaded["y"]
    assert torch.from_dlpack(x).data_ptr() == x.torch().data_ptr() == x.data_ptr()
    legacy = torch.from_dlpack(x.__dlpack__())
    assert (x.data_ptr() % 64, legacy.data_ptr() % 64, legacy.item()) == (4, 0, 7)
    assert (y.data_ptr() % 4, y.numpy().item(), y.torch().item()) == (1, 9, 9)
    with pytest.raises(BufferError):
        x.__dlpack__(copy=False)


def test_a_mapping_lasts_as_long_as_its_last_consumer(tmp_path: Path) -> None:
    def is_mapped() -> bool:
        gc.collect()
        return str(tmp_path / "file") in Path("/proc/self/maps").read_text()

    tierline.save_safetensors({"x": torch.ones(64)}, tmp_path / "file")
    x = tierline.load_safetensors(tmp_path / "file")["x"]
    holders = [x.__dlpack__(), x.__dlpack__(max_version=(1, 0)), x.numpy(), x.torch()]
    del x
    while holders:
        assert is_mapped()
        holders.pop()
    assert not is_mapped()


def test_writing_to_a_tensor_changes_no_other_view(ends: tuple[Path, Path]) -> None:
    tierline.save_safetensors({"x": torch.ones(MIB)}, ends[0])
    mine, theirs = (tierline.load_safetensors(ends[1])["x"].torch() for _ in range(2))
    mine.zero_()
    assert not mine.any() and theirs.all()
    assert safetensors.torch.load_file(ends[1])["x"].all()


def test_a_sharded_model_is_loaded_by_its_index_or_folder(volume: Mounts) -> None:
    tensors = {name: torch.rand(5) for name in "abc"}
    files = {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}
    for file in set(files.values()):
        safetensors.torch.save_file(
            {n: tensors[n] for n in files if files[n] == file}, volume.a / file
        )
    index = "model.safetensors.index.json"
    (volume.a / index).write_text(json.dumps({"weight_map": files}))
    for path in (volume.b, volume.b / index):
        assert described(to_torch(tierline.load_safetensors(path))) == described(tensors)
    (volume.a / "1.safetensors").unlink()
    assert list(tierline.load_safetensors(volume.b, names=["b"])) == ["b"]
    with pytest.raises(FileNotFoundError, match="1.safetensors"):
        tierline.load_safetensors(volume.b)
    for weight_map, words in [
        ({"z": "2.safetensors"}, "'z'"),
        ({"b": "../x"}, "outside"),
        (1, "map"),
    ]:
        (volume.a / index).write_text(json.dumps({"weight_map": weight_map}))
        with pytest.raises(tierline.FormatError, match=words):
            tierline.load_safetensors(volume.b)


def test_each_rank_loads_its_slice_along_any_dimension(ends: tuple[Path, Path]) -> None:
    tensors = {"cube": torch.rand(7, 2, 33), "wide": torch.rand(3, 300_000), "whole": torch.rand(9)}
    tensors["tall"] = torch.rand(5000, 1000)
    tierline.save_safetensors(tensors, ends[0])
    for dims in [{"cube": 0}, {"cube": 1}, {"cube": -1, "wide": 1, "tall": 1}]:
        for rank in range(3):
            slices = {name: Shard(rank, 3, dim) for name, dim in dims.items()}
            loaded = tierline.load_safetensors(ends[1], names=[*dims, "whole"], slices=slices)
            assert loaded.pop("whole").torch().equal(tensors["whole"])
            assert loaded.keys() == dims.keys()
            for name, part in to_torch(loaded).items():
                assert part.equal(tensors[name].tensor_split(3, dims[name])[rank])


def test_a_slice_fetches_only_its_own_part(volume: Mounts) -> None:
    weight = torch.rand(16, MIB)
    tierline.save_safetensors({"w": weight}, volume.a / "file")
    before = volume.report(volume.b)["reads"]["remote_bytes"]
    part = tierline.load_safetensors(volume.b / "file", slices={"w": Slice(14, 16)})["w"]
    assert part.torch().equal(weight[14:])
    assert 0 < volume.report(volume.b)["reads"]["remote_bytes"] - before < weight.nbytes / 2


def test_impossible_selections_are_refused(tmp_path: Path) -> None:
    tierline.save_safetensors({"w": torch.rand(4, 4)}, tmp_path / "file")
    for options, error in [
        ({"names": ["v"]}, KeyError),
        ({"names": "w"}, TypeError),
        ({"slices": {"v": Slice(0, 1)}}, KeyError),
        ({"slices": {"w": Slice(3, 5)}}, IndexError),
        ({"slices": {"w": Shard(0, 2, dim=2)}}, IndexError),
        ({"device": "tpu"}, ValueError),
        ({"shared": True}, ValueError),
    ]:
        with pytest.raises(error):
            tierline.load_safetensors(tmp_path / "file", **options)


BYTE = entry("U8", [1], 0, 1)
DAMAGED = {
    "truncated: 8 bytes": b"abc",
    "not safetensors": b"PK\3\4 a zip archive",
    "truncated: 108 bytes": (100).to_bytes(8, "little") + b"{}",
    "not valid JSON": raw_file(b"{\xff}"),
    "recursion": raw_file(b"[" * 100_000),
    "not a JSON object": raw_file([]),
    "occurs twice": raw_file(b'{"a": {}, "a": {}}'),
    "more than strings": raw_file({"__metadata__": {"step": 1}}),
    "'negative' lacks": raw_file({"negative": entry("U8", [-1, -1], 0, 1)}, b"."),
    "'real' lacks": raw_file({"real": entry("U8", [1], 0, 1.0)}, b"."),
    "unknown dtype": raw_file({"a": entry("F13", [1], 0, 1)}, b"."),
    "dimensions": raw_file({"a": entry("U8", [1] * 65, 0, 1)}, b"."),
    "but has 0 bytes": raw_file({"a": entry("F32", [2**62, 4], 0, 0)}),
    "follows a hole": raw_file({"a": entry("U8", [1], 1, 2)}, b".."),
    "overlaps": raw_file({"a": BYTE, "b": BYTE}, b"."),
    "truncated: its header describes": raw_file({"a": BYTE}),
    "has a tail": raw_file({"a": BYTE}, b".."),
}


@pytest.mark.parametrize("words", DAMAGED)
def test_a_damaged_file_is_refused_with_its_fault(volume: Mounts, words: str) -> None:
    (volume.a / "file").write_bytes(DAMAGED[words])
    with pytest.raises(tierline.FormatError, match=f"{volume.b / 'file'}.*{words}"):
        tierline.load_safetensors(volume.b / "file")


def test_random_damage_is_refused_whenever_the_stock_loader_refuses_it(tmp_path: Path) -> None:
    good, chance = (
        safetensors.torch.save({"a": torch.ones(2, 3), "b": torch.ones(4)}),
        random.Random(3),
    )
    refused = 0
    for _ in range(500):
        data = bytearray(good)
        data[chance.randrange(len(good))] = chance.choice(b'0123456789-.,"[]{} \0')
        (tmp_path / "file").write_bytes(data)
        try:
            loaded = to_torch(tierline.load_safetensors(tmp_path / "file"))
        except tierline.FormatError:
            refused += 1
        else:
            assert described(loaded) == described(safetensors.torch.load(bytes(data)))
    assert 0 < refused < 500


def test_a_reader_sees_only_whole_saves(volume: Mounts) -> None:
    def save(step: int) -> None:
        tierline.save_safetensors({name: numpy.full(50_000, step) for name in "ab"}, volume.a / "w")

    save(0)
    saver = threading.Thread(target=lambda: [save(step) for step in range(1, 21)])
    saver.start()
    steps = []
    while saver.is_alive() or steps[-1:] != [20]:
        loaded = tierline.load_safetensors(volume.b / "w")
        [step] = numpy.unique([tensor.numpy() for tensor in loaded.values()])
        steps.append(step)
        assert len(steps) < 100_000
    assert steps == sorted(steps)


def test_background_saves_keep_what_was_captured_and_land_in_order(volume: Mounts) -> None:
    weight = torch.nn.Parameter(torch.zeros(4 * MIB))
    handles = [tierline.save_safetensors({"w": weight}, volume.a / "zeros", wait=False)]
    weight.data.fill_(1)
    handles += [tierline.save_safetensors({"w": weight}, volume.a / "last", wait=False)]
    tierline.save_safetensors({"w": torch.tensor(2)}, volume.a / "last")
    assert [handle.result(PATIENCE_SECONDS) for handle in handles] == [None, None]
    assert not tierline.load_safetensors(volume.b / "zeros")["w"].torch().any()
    assert tierline.load_safetensors(volume.b / "last")["w"].torch().tolist() == 2


def test_python_exits_only_after_a_background_save(volume: Mounts) -> None:
    code = "    tierline.save_safetensors({'w': tierline.empty(20 << 20)}, sys.argv[1], wait=False)"
    python(code, volume.a / "file")
    assert tierline.load_safetensors(volume.b / "file")["w"].nbytes == 20 * MIB


def test_a_save_that_does_not_fit_reports_it_and_keeps_the_old_file(
    tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    with up(tmp_path, "--dram=32MiB", "--nvme=16MiB") as small:
        tierline.save_safetensors({"old": torch.ones(1)}, small.a / "file")
        handle = tierline.save_safetensors(
            {"new": tierline.empty(80 * MIB)}, small.a / "file", False
        )
        with pytest.raises(OSError) as raised:
            handle.result(PATIENCE_SECONDS)
        assert raised.value.errno == errno.ENOSPC
        assert "cannot save" in caplog.text
        assert os.listdir(small.b) == ["file"]
        assert list(tierline.load_safetensors(small.b / "file")) == ["old"]


def test_tensors_that_cannot_be_saved_are_refused_at_once(tmp_path: Path) -> None:
    for tensors, error in [
        ({"x": torch.zeros(2, 3).T}, tierline.NotContiguousError),
        ({"x": torch.zeros(2, dtype=torch.complex128)}, tierline.UnsupportedError),
        ({"x": [1, 2]}, TypeError),
        ({"__metadata__": torch.zeros(1)}, ValueError),
    ]:
        with pytest.raises(error):
            tierline.save_safetensors(tensors, tmp_path / "file", wait=False)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("mode", [0o600, 0o444])
def test_a_save_keeps_the_files_permissions(ends: tuple[Path, Path], mode: int) -> None:
    ends[0].touch()
    ends[0].chmod(mode)
    tierline.save_safetensors({"one": torch.ones(3)}, ends[0])
    assert ends[1].stat().st_mode & 0o777 == mode
    assert tierline.load_safetensors(ends[1])["one"].numpy().tolist() == [1, 1, 1]


def test_lazily_negated_or_conjugated_tensors_are_saved_by_their_values(tmp_path: Path) -> None:
    conjugated = torch.tensor([1 + 2j]).conj()
    assert conjugated.imag.is_neg()
    tierline.save_safetensors({"z": conjugated, "y": conjugated.imag}, tmp_path / "file")
    loaded = safetensors.torch.load_file(tmp_path / "file")
    assert (loaded["z"].tolist(), loaded["y"].tolist()) == ([1 - 2j], [-2])
    with pytest.raises(tierline.UnsupportedError, match="resolve_neg"):
        tierline.read_into(tmp_path / "file", conjugated.imag)


def test_numpy_takes_a_tensor_or_says_what_does() -> None:
    tensor = tierline.empty((2, 3), numpy.float32)
    array = numpy.asarray(tensor)
    assert (array.dtype, array.shape, array.ctypes.data) == ("float32", (2, 3), tensor.data_ptr())
    assert numpy.array(tensor).ctypes.data != tensor.data_ptr()
    assert tierline.empty(1, array.dtype).dtype == "float32"
    with pytest.raises(tierline.UnsupportedError, match="NumPy has no bfloat16"):
        tierline.empty(1, torch.bfloat16).numpy()
