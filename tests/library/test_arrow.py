"""Arrow files that pyarrow wrote."""

import datetime
import decimal
import random
from pathlib import Path

import numpy
import pyarrow
import pytest
import torch

import tierline

from mounts import MIB, Mounts, in_dram_tier

NUMBERS = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64"


def write(path: Path, table: pyarrow.Table, rows: int | None = None, **options: object) -> None:
    with pyarrow.ipc.new_file(
        path, table.schema, options=pyarrow.ipc.IpcWriteOptions(**options)
    ) as writer:
        writer.write_table(table, rows)


def mixed() -> pyarrow.Table:
    """The last column is found only if the buffers of all the others are counted right."""
    array, day = pyarrow.array, datetime.date(1970, 1, 3)
    tags, places = array([0, 0, 0], "int8"), array([0, 1, 2], "int32")
    return pyarrow.table(
        {
            "nullable": array([1, None, 3], "int16"),
            "flag": [True, False, True],
            "text": ["a", "", "bcd"],
            "large": array([b"a", b"", b"bcd"], pyarrow.large_binary()),
            "list": [[1.0], [], [2.0, 3.0]],
            "vector": array([[1, 2], [3, 4], [5, 6]], pyarrow.list_(pyarrow.float32(), 2)),
            "struct": [{"x": 1}, {"x": 2}, {"x": 3}],
            "map": array([[("k", 1)], [], []], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
            "category": array(["x", "y", "x"]).dictionary_encode(),
            "date": [day] * 3,
            "time": array([1, 2, 3], pyarrow.time64("us")),
            "stamp": array([1, 2, 3], pyarrow.timestamp("s")),
            "decimal": [decimal.Decimal(5)] * 3,
            "fixed": array([b"ab", b"cd", b"ef"], pyarrow.binary(2)),
            "null": pyarrow.nulls(3),
            "view": array(["longer than twelve bytes"] * 3, pyarrow.string_view()),
            "list_view": array([[1], [2], [3]], pyarrow.list_view(pyarrow.int8())),
            "runs": pyarrow.RunEndEncodedArray.from_arrays([3], [9]),
            "sparse": pyarrow.UnionArray.from_sparse(tags, [places]),
            "dense": pyarrow.UnionArray.from_dense(tags, places, [places]),
            "last": [7, 8, 9],
        }
    )


OFFERED = [*mixed().column_names[:15], "last"]


@pytest.mark.parametrize("rows", [None, 300])
def test_numeric_columns_become_tensors(ends: tuple[Path, Path], rows: int | None) -> None:
    columns = {name: numpy.arange(1000).astype(name) for name in NUMBERS.split()}
    write(ends[0], pyarrow.table(columns), rows)
    table = tierline.open_arrow(ends[1])
    assert (table.names, table.num_rows) == (list(columns), 1000)
    assert len(table.batches) == (4 if rows else 1)
    for name, expected in columns.items():
        numpy.testing.assert_array_equal(table[name].numpy(), expected, strict=True)
    assert torch.from_dlpack(table.batches[-1]["int32"])[-1] == 999


def test_other_columns_give_their_buffers(ends: tuple[Path, Path]) -> None:
    write(ends[0], mixed())
    table = tierline.open_arrow(ends[1], columns=OFFERED)
    [batch] = table.batches
    assert (batch["nullable"].null_count, batch["nullable"].validity.tobytes()) == (1, b"\5")
    assert batch["flag"].values.tobytes() == b"\5"
    for name in ("text", "large"):
        assert batch[name].offsets.numpy().tolist() == [0, 1, 1, 4]
        assert batch[name].values.tobytes()[:4] == b"abcd"
    assert batch["list"].children[0].values.numpy().tolist() == [1, 2, 3]
    assert batch["struct"].children[0].values.numpy().tolist() == [1, 2, 3]
    assert batch["category"].dictionary.values.tobytes()[:2] == b"xy"
    expected = {"vector": [[1, 2], [3, 4], [5, 6]], "category": [0, 1, 0], "date": [2, 2, 2]}
    expected |= {"time": [1, 2, 3], "stamp": [1, 2, 3], "last": [7, 8, 9]}
    assert {name: table[name].numpy().tolist() for name in expected} == expected
    assert (table["decimal"].shape, table["fixed"].tobytes()) == ((3, 16), b"abcdef")
    for name in ("nullable", "flag", "text", "list", "null"):
        with pytest.raises(tierline.UnsupportedError, match=name):
            table[name]
    assert tierline.open_arrow(ends[1], columns=["last"])["last"].numpy().tolist() == [7, 8, 9]


def test_a_local_column_is_not_copied(volume: Mounts, lending: None) -> None:
    write(volume.a / "file", pyarrow.table({"x": numpy.ones(MIB), "y": numpy.ones(MIB)}))
    for columns in (None, ["y"]):
        column = tierline.open_arrow(volume.a / "file", columns=columns)["y"].torch()
        assert in_dram_tier(column.data_ptr(), volume) and column.sum() == MIB


def test_what_cannot_be_mapped_is_refused_with_a_remedy(tmp_path: Path) -> None:
    path = tmp_path / "file"
    write(path, mixed())
    with pytest.raises(tierline.UnsupportedError, match="'view'.*columns="):
        tierline.open_arrow(path)
    with pytest.raises(KeyError, match="absent"):
        tierline.open_arrow(path, columns=["absent"])
    write(path, mixed().select(["last"]), compression="lz4")
    with pytest.raises(tierline.UnsupportedError, match="uncompressed"):
        tierline.open_arrow(path)
    with pyarrow.ipc.new_stream(path, mixed().schema):
        pass
    with pytest.raises(tierline.FormatError, match="IPC file format"):
        tierline.open_arrow(path)


def test_every_truncation_is_refused(tmp_path: Path) -> None:
    write(tmp_path / "file", mixed().select(["last"]))
    good = (tmp_path / "file").read_bytes()
    for length in range(len(good)):
        (tmp_path / "file").write_bytes(good[:length])
        with pytest.raises(tierline.FormatError):
            tierline.open_arrow(tmp_path / "file")


def test_random_damage_gives_a_specific_error_or_buffers_inside_the_file(tmp_path: Path) -> None:
    path, chance, refused = tmp_path / "file", random.Random(5), 0
    write(path, mixed())
    good = path.read_bytes()
    for _ in range(600):
        data = bytearray(good)
        for _ in range(3):
            data[chance.randrange(len(good))] = chance.choice([0, 1, 8, 127, 128, 255])
        path.write_bytes(data)
        try:
            batches = tierline.open_arrow(path, columns=OFFERED).batches
        except (tierline.FormatError, tierline.UnsupportedError, KeyError):
            refused += 1
            continue
        for column in (column for batch in batches for column in batch.values()):
            assert column.values is None or column.values.tobytes() in data
    assert 0 < refused < 600
