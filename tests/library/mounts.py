"""A `tierline up` with two nodes, and other things that tests share. Every wait has a deadline."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MIB = 1 << 20
PATIENCE_SECONDS = 120
EXAMPLES = Path(__file__).resolve().parents[2] / "examples/python"


@dataclass
class Mounts:
    """One folder as node1 and node2 see it. A file's only replica is where it was written."""

    a: Path
    b: Path
    state: Path

    def folder(self, name: str) -> "Mounts":
        (self.a / name).mkdir()
        return Mounts(self.a / name, self.b / name, self.state)

    def report(self, path: Path) -> dict[str, Any]:
        """That of the node which serves `path`."""
        status = json.loads(run(os.environ["TIERLINE_BIN"], "status", path, "--json"))
        return next(node["report"] for node in status["nodes"] if node["name"] == status["node"])

    def agent_pid(self, node: str) -> int:
        return int((self.state / node / "pid").read_text())


@contextmanager
def up(folder: Path, *options: str) -> Iterator[Mounts]:
    mounts, log = Mounts(folder / "a", folder / "b", folder / "state"), folder / "log"
    command = [os.environ["TIERLINE_BIN"], "up", mounts.a, mounts.b, "--state", mounts.state]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--replicas=1", "--rdma=off", *options], stdout=output, stderr=output
        )
    try:
        eventually("the mounts", lambda: process.poll() is not None or "ready" in log.read_text())
        assert process.poll() is None
        yield mounts
    finally:
        process.send_signal(signal.SIGTERM)
        try:
            process.wait(PATIENCE_SECONDS)
        finally:
            print(log.read_text())


def eventually(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline, f"waited {PATIENCE_SECONDS} s for {what}"
        time.sleep(0.02)


def run(*command: str | Path, **variables: str) -> str:
    done = subprocess.run(
        command,
        env=os.environ | variables,
        capture_output=True,
        timeout=PATIENCE_SECONDS,
        text=True,
    )
    assert done.returncode == 0, f"exit status {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def python(code: str, *arguments: str | Path, **variables: str) -> str:
    """Runs indented code in a new process, which has imported os, sys and tierline."""
    script = f"import os, sys, tierline\nif True:\n{code}"
    return run(sys.executable, "-c", script, *arguments, **variables)


def private_bytes() -> int:
    """The memory of this process that no file backs."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) << 10


def backing_file(address: int) -> tuple[int, int, int]:
    """The device, the inode and the offset that this address maps."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, _, offset, device, inode = line.split()[:5]
        start, stop = (int(bound, 16) for bound in addresses.split("-"))
        if start <= address < stop:
            device_number = os.makedev(*(int(part, 16) for part in device.split(":")))
            return device_number, int(inode), int(offset, 16) + address - start
    raise AssertionError(f"{address:#x} is not mapped")


def in_dram_tier(address: int, mounts: Mounts) -> bool:
    return backing_file(address)[0] == (mounts.state / "node1/tiers/dram").stat().st_dev
