"""Forks, restarts of the agent, and the watchdog that these tests run under."""

import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy
import pytest
from torch.utils.data import DataLoader

import tierline
from tierline.dataset import FileDataset

from mounts import MIB, PATIENCE_SECONDS, Mounts, eventually, python

DATA = random.Random(2).randbytes(6 * MIB)


def test_s22_forked_workers_read_while_the_parent_keeps_reading(volume: Mounts) -> None:
    tierline.write(volume.b / "large", DATA)
    paths = [volume.a / str(index) for index in range(40)]
    for index, path in enumerate(paths):
        path.write_bytes(DATA[index : index + 3000])
    inherited, held = tierline.File(volume.a / "large"), tierline.read_batch(paths)
    stop, parent_reads = threading.Event(), []

    def keep_reading() -> None:
        buffer = bytearray(len(DATA))
        while not stop.is_set():
            tierline.read_into_async(volume.a / "large", buffer).result(PATIENCE_SECONDS)
            parent_reads.append(buffer == DATA and inherited.read_into(buffer) == len(DATA))

    def decode(path: str, data: memoryview) -> tuple[int, bool]:
        index, first, second = int(Path(path).name), bytearray(3000), bytearray(3000)
        inherited.read_into(first, index)
        tierline.read_into_async(volume.a / "large", second, index).result(PATIENCE_SECONDS)
        return index, data == first == second == held[index] == DATA[index : index + 3000]

    parent = threading.Thread(target=keep_reading)
    parent.start()
    try:
        eventually("the parent's first read", lambda: parent_reads)
        dataset = FileDataset(paths, decode, read_size=8)
        options = {"multiprocessing_context": "fork", "timeout": PATIENCE_SECONDS}
        for _ in range(3):
            seen = DataLoader(dataset, batch_size=None, num_workers=2, **options)
            assert sorted(map(tuple, seen)) == [(index, True) for index in range(40)]
        so_far = len(parent_reads)
        eventually("the parent to read on", lambda: len(parent_reads) > so_far)
    finally:
        stop.set()
        parent.join()
        inherited.close()
    assert all(parent_reads)
    assert tierline.read_batch(paths) == held


def test_s22_a_child_cannot_wait_for_its_parents_save_but_can_save(volume: Mounts) -> None:
    code = """
    os.chdir(sys.argv[1])
    handle = tierline.save_safetensors({"w": tierline.empty(30 << 20)}, "parent", wait=False)
    if os.fork() == 0:
        try:
            handle.result()
        except tierline.ForkedError:
            tierline.save_safetensors({"w": tierline.empty(1)}, "child")
        sys.exit()
    assert os.wait()[1] == 0
    handle.result()
    """
    python(code, volume.a)
    sizes = {path.name: tierline.load_safetensors(path)["w"].nbytes for path in volume.b.iterdir()}
    assert sizes == {"parent": 30 * MIB, "child": 1}


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_calls_and_tensors_outlast_a_restart_of_the_agent(volume: Mounts, how: int) -> None:
    tierline.write(volume.b / "remote", DATA)
    tierline.save_safetensors({"w": numpy.frombuffer(DATA, "u1")}, volume.a / "local")
    tensor, buffer = tierline.load_safetensors(volume.a / "local")["w"], bytearray(len(DATA))
    with (
        tierline.File(volume.a / "remote") as reader,
        tierline.File(volume.a / "new", "w") as writer,
    ):
        assert reader.read_into(buffer, length=MIB).route == "shared"
        writer.write(DATA)
        old = volume.agent_pid("node1")
        os.kill(old, how)
        assert tensor.tobytes() == DATA
        assert bytes(tierline.read_batch([volume.a / "remote"])[0]) == DATA
        eventually("a new agent", lambda: volume.agent_pid("node1") != old)
        assert reader.read_into(buffer).route != "ordinary" and buffer == DATA
        writer.write(DATA, len(DATA))
    assert (volume.b / "new").read_bytes() == DATA + DATA


def test_the_watchdog_ends_a_run_that_hangs_on_its_mount(tmp_path: Path) -> None:
    code = """if True:
    import os, pathlib, signal, tempfile, mounts
    with mounts.up(pathlib.Path(tempfile.gettempdir()), "--dram=16MiB", "--nvme=16MiB") as volume:
        os.kill(volume.agent_pid("node1"), signal.SIGSTOP)
        print(volume.agent_pid("node1"), flush=True)
        os.listdir(volume.a)
    """
    here = Path(__file__).parent
    command = [sys.executable, "watchdog.py", str(PATIENCE_SECONDS), sys.executable, "-c", code]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    watchdog = subprocess.Popen(command, cwd=here, env=environment, stdout=subprocess.PIPE)
    agent = int(watchdog.stdout.readline())
    watchdog.terminate()  # Its deadline ends the wait in the same way.
    watchdog.wait(PATIENCE_SECONDS)
    assert not Path(f"/proc/{agent}").exists()
    assert os.listdir(tmp_path) == []
    late = subprocess.run(
        [*command[:2], "0.1", "sleep", "1000"], cwd=here, timeout=PATIENCE_SECONDS
    )
    assert late.returncode == 124
