"""library.py MODEL: times each pair of rivals in turns, and compares their medians.

Run it through librarybench. It exits with 1 if a ratio misses its target.
"""

import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy
import safetensors.numpy

import tierline

from mounts import up

ROUNDS = 9
BATCH_FILES = 256
SMALL_FILES = {4 << 10: 8192, 32 << 10: 4096, 128 << 10: 1024}  # Size: count.

Work = Callable[[], int]


def compare(title: str, ours: Work, theirs: Work, target: float) -> bool:
    """Each returns a digest of what it read. The first round is shown apart."""
    seconds: dict[Work, list[float]] = {ours: [], theirs: []}
    for _ in range(1 + ROUNDS):
        digests = set()
        for work, times in seconds.items():
            start = time.perf_counter()
            digests.add(work())
            times.append(time.perf_counter() - start)
        assert len(digests) == 1, "the two read different bytes"
    mine, other = (statistics.median(times[1:]) for times in seconds.values())
    first = seconds[theirs][0] / seconds[ours][0]
    is_met = other / mine >= target
    verdict = f"{target:.0f} x: {'met' if is_met else 'MISSED'}"
    cells = [f"{mine * 1e3:.1f} ms", f"{other * 1e3:.1f} ms", f"{other / mine:.2f} x"]
    print("|", " | ".join([title, *cells, f"{first:.2f} x", verdict]), "|", flush=True)
    return is_met


def touch(arrays: Iterable[numpy.ndarray]) -> int:
    return sum(int(numpy.bitwise_xor.reduce(array.ravel().view("u4"))) for array in arrays)


def compare_models(model: Path, volume: Path, memory: Path) -> bool:
    ours, theirs = (shutil.copyfile(model, folder / "model") for folder in (volume, memory))
    settle(ours)
    return compare(
        f"load {model.stat().st_size >> 20} MiB and touch every byte; safetensors, /dev/shm",
        lambda: touch(tensor.numpy() for tensor in tierline.load_safetensors(ours).values()),
        lambda: touch(safetensors.numpy.load_file(theirs).values()),
        target=2,
    )


def compare_batches(size: int, count: int, volume: Path, memory: Path) -> bool:
    chance = random.Random(size)
    names = [f"{size}/{index % 16}/{index}" for index in range(count)]
    for name in names:
        data = chance.randbytes(size)
        for path in (volume / name, memory / name):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    settle(volume / names[-1])
    chance.shuffle(names)

    def read_one(path: str) -> bytes:
        descriptor = os.open(path, os.O_RDONLY)
        data = os.read(descriptor, size)
        os.close(descriptor)
        return data

    def epoch(folder: Path, read: Callable[[list[str]], Iterable[bytes | memoryview]]) -> Work:
        paths = [str(folder / name) for name in names]
        batches = [paths[at : at + BATCH_FILES] for at in range(0, count, BATCH_FILES)]
        return lambda: sum(data[0] + data[-1] for batch in batches for data in read(batch))

    is_met = compare(
        f"read_batch of {count} files of {size >> 10} KiB; open, read, close on tmpfs",
        epoch(volume, tierline.read_batch),
        epoch(memory, lambda batch: [read_one(path) for path in batch]),
        target=1,
    )
    # Else these files would keep the descriptors that the agent has for the next ones.
    shutil.rmtree(volume / str(size))
    return is_met


def settle(path: Path) -> None:
    """Keeps write-back out of the timings."""
    with tierline.File(path) as file:
        file.sync()
    os.sync()


def main(model: Path) -> int:
    with (
        up(Path(tempfile.mkdtemp()), "--dram=2GiB", "--nvme=4GiB") as mounts,
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
    ):
        print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, median of {ROUNDS} rounds\n")
        print("| Work; rival | tierline | Rival | Ratio | First round | Target |")
        print("| --- | --- | --- | --- | --- | --- |")
        met = [compare_models(model, mounts.a, Path(folder))]
        met += [compare_batches(*files, mounts.a, Path(folder)) for files in SMALL_FILES.items()]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
