"""One `tierline up` serves most tests, and each test has a folder of its own on it."""

import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import pytest

from mounts import Mounts, up


@pytest.fixture(scope="session")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Mounts]:
    with up(tmp_path_factory.mktemp("cluster"), "--dram=1GiB", "--nvme=2GiB") as mounts:
        yield mounts


@pytest.fixture
def volume(cluster: Mounts) -> Iterator[Mounts]:
    folder = cluster.folder(uuid.uuid4().hex)
    yield folder
    shutil.rmtree(folder.a)


@pytest.fixture(params=["local", "remote", "off-volume"])
def ends(request: pytest.FixtureRequest, volume: Mounts, tmp_path: Path) -> tuple[Path, Path]:
    """A path to write a file at, and one to read it at."""
    folders = {"local": (volume.a, volume.a), "remote": (volume.a, volume.b)}
    writer, reader = folders.get(request.param, (tmp_path, tmp_path))
    return writer / "file", reader / "file"


@pytest.fixture
def lending() -> None:
    if os.geteuid() != 0:
        assert not os.getenv("CI"), "CI must run these tests as root"
        pytest.skip("only an agent with root lends its files")
