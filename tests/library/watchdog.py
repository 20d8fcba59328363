"""watchdog.py SECONDS COMMAND...: runs a command that may mount things under its $TMPDIR.

However it ends, its FUSE connections are aborted, its descendants killed and its mounts removed.
This process never touches a live mount, so it cannot hang on one.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
MNT_FORCE, MNT_DETACH = 1, 2
KILLING_SECONDS = 20
libc = ctypes.CDLL(None)


def mounts_under(folder: str) -> list[tuple[str, str, bool]]:
    """The path, the minor number and whether it is FUSE, innermost first."""
    lines = Path("/proc/self/mountinfo").read_text().splitlines()
    found = [(line.split()[4], line.split()[2].split(":")[1], " - fuse" in line) for line in lines]
    return [mount for mount in reversed(found) if mount[0].startswith(folder + "/")]


def unmount_all(folder: str) -> None:
    for path, minor, is_fuse in mounts_under(folder):
        if is_fuse:
            # The first serves an ordinary user; for root, a forced unmount aborts too.
            with contextlib.suppress(OSError):
                Path(f"/sys/fs/fuse/connections/{minor}/abort").write_text("1")
        if libc.umount2(path.encode(), MNT_FORCE | MNT_DETACH) != 0 and is_fuse:
            subprocess.run(["fusermount3", "-uz", path], timeout=10)


def kill_descendants() -> None:
    """Orphans become our children, so killing children until none is left gets them all."""
    deadline = time.monotonic() + KILLING_SECONDS
    while time.monotonic() < deadline:
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                if int(stat.read_text().rsplit(")", 1)[1].split()[1]) == os.getpid():
                    os.kill(int(stat.parent.name), signal.SIGKILL)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.05)
    print("watchdog: some processes cannot be killed", file=sys.stderr)


def main(seconds: float, command: list[str]) -> int:
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    scratch = os.path.realpath(tempfile.mkdtemp(prefix="tierline-"))
    try:
        environment = os.environ | {"TMPDIR": scratch}
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL).wait(seconds)
    except subprocess.TimeoutExpired:
        print(f"watchdog: still running after {seconds:.0f} s; ending it", file=sys.stderr)
        return 124
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        unmount_all(scratch)
        kill_descendants()
        unmount_all(scratch)
        if not mounts_under(scratch):
            shutil.rmtree(scratch)


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
