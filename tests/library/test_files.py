"""Ranges, mappings, batches, locations and changes."""

import asyncio
import random
import threading
from pathlib import Path

import numpy
import pytest
import torch

import tierline

from mounts import MIB, PATIENCE_SECONDS, Mounts, eventually, in_dram_tier, python

DATA = random.Random(1).randbytes(9 * MIB + 321)


def test_ranges_are_read_into_any_kind_of_buffer(ends: tuple[Path, Path]) -> None:
    assert tierline.write(ends[0], DATA) == len(DATA)
    array, tensor = numpy.zeros((1000, 1200), "f4"), torch.zeros(99, 7, dtype=torch.bfloat16)
    parameter, plain = torch.nn.Parameter(torch.zeros(50)), bytearray(len(DATA))
    for buffer, offset, contents in [
        (plain, 0, lambda: bytes(plain)),
        (array, 4 * MIB - 3, array.tobytes),
        (tensor[3:], 77, lambda: tensor[3:].view(torch.uint8).numpy().tobytes()),
        (parameter, 1, lambda: parameter.detach().numpy().tobytes()),
    ]:
        count = tierline.read_into(ends[1], buffer, offset)
        assert contents() == DATA[offset : offset + count]
    assert not tensor[:3].any()


def test_a_read_stops_at_the_end_or_at_its_length(ends: tuple[Path, Path]) -> None:
    tierline.write(ends[0], b"0123456789")
    buffer = bytearray(b"......")
    assert tierline.read_into(ends[1], buffer, offset=6) == 4
    assert tierline.read_into(ends[1], buffer, length=2) == 2
    assert tierline.read_into(ends[1], buffer, offset=99) == 0
    assert tierline.read_into(ends[1], bytearray()) == 0
    assert buffer == b"0189.."


def test_a_write_replaces_the_file_or_changes_a_part(ends: tuple[Path, Path]) -> None:
    tierline.write(ends[0], b"end", offset=4)
    assert ends[1].read_bytes() == b"\0\0\0\0end"
    tierline.write(ends[0], b"the ", offset=0)
    assert ends[1].read_bytes() == b"the end"
    tierline.write(ends[0], torch.tensor([1, 2], dtype=torch.uint8))
    assert ends[1].read_bytes() == b"\1\2"


def test_a_mapping_can_be_written_back_to_its_own_file(ends: tuple[Path, Path]) -> None:
    tierline.write(ends[0], DATA)
    view = tierline.map(ends[1])
    view[:5] = b"hello"
    tierline.write(ends[1], view[:-7])
    assert ends[0].read_bytes() == b"hello" + DATA[5:-7]


def test_a_file_that_was_written_over_is_still_lent(volume: Mounts, lending: None) -> None:
    path = volume.a / "file"
    for contents in (DATA[9:], DATA, DATA[: 5 * MIB]):
        tierline.write(path, contents)
    mapped = numpy.frombuffer(tierline.map(path), "u1")
    assert in_dram_tier(mapped.ctypes.data, volume)
    assert mapped.tobytes() == DATA[: 5 * MIB]


def test_a_transfer_names_its_route(volume: Mounts, tmp_path: Path) -> None:
    buffer = bytearray(len(DATA))
    for folder in (volume.a, tmp_path):
        tierline.write(folder / "file", DATA)
    assert tierline.read_into(volume.b / "file", buffer).route == "shared"
    assert tierline.read_into(tmp_path / "file", buffer).route == "ordinary"


def test_writing_to_a_mapping_changes_nothing_else(ends: tuple[Path, Path]) -> None:
    tierline.write(ends[0], DATA)
    first, second = tierline.map(ends[1]), tierline.map(ends[1])
    first[:5] = b"hello"
    assert bytes(second) == ends[1].read_bytes() == DATA
    assert bytes(first) == b"hello" + DATA[5:]


def test_a_local_mapping_is_the_tier_and_outlives_its_file(volume: Mounts, lending: None) -> None:
    tierline.write(volume.a / "file", DATA)
    mapped = numpy.frombuffer(tierline.map(volume.a / "file"), "u1")
    (volume.a / "file").unlink()
    assert in_dram_tier(mapped.ctypes.data, volume)
    assert mapped.tobytes() == DATA


def test_an_empty_file_maps_to_nothing(ends: tuple[Path, Path]) -> None:
    tierline.write(ends[0], b"")
    assert bytes(tierline.map(ends[1])) == b""


def test_a_batch_has_one_buffer_for_each_path(volume: Mounts, tmp_path: Path) -> None:
    sizes = [0, 1, 4096, 70_001, len(DATA), *range(100, 140)]
    writers, readers = [volume.a, volume.b, tmp_path], [volume.a, volume.a, tmp_path]
    for index, size in enumerate(sizes):
        (writers[index % 3] / str(index)).write_bytes(DATA[index : index + size])
    order = [*range(len(sizes)), 3, 3]
    buffers = tierline.read_batch(readers[index % 3] / str(index) for index in order)
    tierline.read_batch([volume.a / "3"] * 50)  # Must not reuse the memory of the first batch.
    assert [bytes(buffer) for buffer in buffers] == [DATA[i : i + sizes[i]] for i in order]
    assert tierline.read_batch([]) == []


def test_asynchronous_reads_can_be_waited_for_or_awaited(ends: tuple[Path, Path]) -> None:
    tierline.write(ends[0], DATA)
    buffers = [bytearray(MIB) for _ in range(10)]
    reads = [tierline.read_into_async(ends[1], b, i * MIB) for i, b in enumerate(buffers)]

    async def last() -> int:
        return await reads[-1]

    assert asyncio.run(last()) == 321
    assert sum(read.result(PATIENCE_SECONDS) for read in reads) == len(DATA)
    assert all(read.done() for read in reads)
    assert b"".join(buffers)[: len(DATA)] == DATA
    with pytest.raises(FileNotFoundError):
        tierline.read_into_async(ends[1].with_name("absent"), buffers[0]).result(PATIENCE_SECONDS)


def test_a_prefetched_file_is_read_with_no_more_traffic(volume: Mounts) -> None:
    def cached() -> int:
        return volume.report(volume.b)["reads"]["remote_bytes"]

    tierline.write(volume.a / "file", DATA)
    before = cached()
    tierline.prefetch(volume.b / "file")
    eventually("the prefetch", lambda: cached() >= before + len(DATA))
    after = cached()
    assert bytes(tierline.map(volume.b / "file")) == DATA
    assert cached() - after < len(DATA)


def test_a_file_is_located_on_the_node_that_wrote_it(volume: Mounts, tmp_path: Path) -> None:
    tierline.write(volume.b / "file", DATA)
    assert tierline.locate(volume.a / "file") == [(0, len(DATA), ["node2"])]
    assert [tierline.node_name(path) for path in (volume.a, volume.b / "file", tmp_path)] == [
        "node1",
        "node2",
        None,
    ]


def test_a_wait_lets_other_threads_run_and_ends_at_the_change(ends: tuple[Path, Path]) -> None:
    seen = tierline.version(ends[1])
    assert seen is None
    for step in range(3):
        tensors = {"step": numpy.array(step)}
        saver = threading.Timer(0.05, tierline.save_safetensors, [tensors, ends[0]])
        saver.start()
        seen = tierline.wait_for_change(ends[1], seen, PATIENCE_SECONDS)
        assert tierline.load_safetensors(ends[1])["step"].numpy() == step
        saver.join()
    with pytest.raises(TimeoutError):
        tierline.wait_for_change(ends[1], seen, timeout=0.15)


def test_a_signal_interrupts_an_endless_wait(volume: Mounts) -> None:
    code = """
    import signal
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        tierline.wait_for_change(sys.argv[1])
    except KeyboardInterrupt:
        print("interrupted")
    """
    assert python(code, volume.a / "never") == "interrupted\n"


def test_a_blocked_call_does_not_hold_the_gil(tmp_path: Path) -> None:
    code = """
    import threading
    os.mkfifo(sys.argv[1])
    opener = threading.Thread(target=lambda: tierline.File(sys.argv[1]))
    opener.start()
    opener.join(0.2)
    os.close(os.open(sys.argv[1], os.O_RDWR))
    print("ran")
    os._exit(0)
    """
    assert python(code, tmp_path / "pipe") == "ran\n"


def test_bad_buffers_are_refused_and_lose_nothing(volume: Mounts) -> None:
    path = volume.a / "file"
    tierline.write(path, b"precious")
    frozen = numpy.zeros(4)
    frozen.flags.writeable = False
    for buffer, error in [
        (b"1234", tierline.ReadOnlyBufferError),
        (frozen, tierline.ReadOnlyBufferError),
        (numpy.zeros(8)[::2], tierline.NotContiguousError),
        (torch.zeros(2, 3).T, tierline.NotContiguousError),
        (torch.zeros(1).expand(1000), tierline.NotContiguousError),
        (numpy.array([object()]), TypeError),
        ("text", TypeError),
    ]:
        with pytest.raises(error):
            tierline.read_into(path, buffer)
        if error is not tierline.ReadOnlyBufferError:
            with pytest.raises(error):
                tierline.write(path, buffer)
    with pytest.raises(tierline.BufferTooSmallError, match="4 bytes, but 8 are needed"):
        tierline.read_into(path, bytearray(4), length=8)
    with pytest.raises(ValueError, match="offset is -1"):
        tierline.read_into(path, bytearray(4), -1)
    assert path.read_bytes() == b"precious"


def test_bad_paths_raise_the_usual_errors(volume: Mounts) -> None:
    (volume.a / "present").write_bytes(b"1")
    with pytest.raises(FileNotFoundError) as raised:
        tierline.read_batch([volume.a / "present", volume.a / "absent"])
    assert raised.value.filename == str(volume.a / "absent")
    with pytest.raises(IsADirectoryError):
        tierline.read_batch([volume.a])
    with pytest.raises(IsADirectoryError):
        tierline.read_into(volume.a, bytearray(1))
    with pytest.raises(TypeError, match="expected a list"):
        tierline.read_batch(str(volume.a / "present"))
    with tierline.File(volume.a / "present") as file, pytest.raises(OSError):
        file.write(b"2")
    with pytest.raises(ValueError, match="closed"):
        file.size()
    assert (volume.a / "present").read_bytes() == b"1"
