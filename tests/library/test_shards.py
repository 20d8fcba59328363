"""Plans, and the Dataset in one process. test_examples.py runs it with several ranks."""

import itertools
import random
from pathlib import Path

import pytest

import tierline
from tierline._shards import Held, assign
from tierline.dataset import FileDataset

from mounts import Mounts


def test_each_rank_gets_as_many_local_files_as_balance_allows(volume: Mounts) -> None:
    names = [f"a{index}" for index in range(4)] + [f"b{index}" for index in range(9)]
    for name in names:
        (getattr(volume, name[0]) / name).write_bytes(b"data")
    paths = [volume.a / name for name in random.Random(0).sample(names, len(names))]

    def writers(*nodes: str, **options: bool) -> list[str]:
        plan = tierline.plan_shards(paths, nodes, **options)
        assert len(set(itertools.chain(*plan))) == sum(map(len, plan))
        return ["".join(sorted(path.name[0] for path in share)) for share in plan]

    assert writers("node2", "node1", "node2") == ["bbbb", "aaaa", "bbbb"]
    assert writers("node1", "node2") == ["aaaabb", "bbbbbb"]
    assert writers("node1", "node2", drop_last=False) == ["aaaabbb", "bbbbbb"]
    assert writers("elsewhere", "node2")[1] == "bbbbbb"


def test_no_other_plan_has_more_local_bytes() -> None:
    for seed in range(150):
        chance = random.Random(seed)
        nodes = chance.choices("xyz", k=3)
        holders = sorted(set(nodes))
        files = [
            Held(
                chance.randint(1, 5), tuple(chance.sample(holders, chance.randint(0, len(holders))))
            )
            for _ in range(6)
        ]
        worth = [[file.nbytes * (node in file.nodes) for file in files] for node in nodes]
        best = max(
            sum(worth[place // 2][file] for place, file in enumerate(order))
            for order in itertools.permutations(range(6))
        )
        plan = assign(files, nodes, [2, 2, 2])
        assert sorted(itertools.chain(*plan)) == list(range(6)), seed
        assert sum(worth[rank][file] for rank in range(3) for file in plan[rank]) == best, seed


def test_off_a_volume_the_lists_are_still_equal_and_disjoint(tmp_path: Path) -> None:
    paths = [tmp_path / str(index) for index in range(5)]
    for path in paths:
        path.write_bytes(b"data")
    first, second = tierline.plan_shards(paths, [None, None])
    assert len(first) == len(second) == 2 and not set(first) & set(second)
    with pytest.raises(ValueError, match="twice"):
        tierline.plan_shards(paths * 2, [None])
    with pytest.raises(ValueError, match="empty"):
        tierline.plan_shards(paths, [])


def test_each_epoch_has_every_file_in_a_new_order(volume: Mounts) -> None:
    contents = [b"%02d" % index for index in range(20)]
    for data in contents:
        (volume.a / data.decode()).write_bytes(data)
    dataset = FileDataset(volume.b.iterdir(), read_size=7, shuffle=True)
    first = list(dataset)
    assert list(dataset) == first and len(dataset) == 20
    dataset.set_epoch(1)
    assert list(dataset) != first and sorted(dataset) == sorted(first) == contents
