"""Shares files among ranks: evenly, and with as many bytes as possible on each rank's own node."""

import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from ._files import Path, listed, locate

P = TypeVar("P", bound=Path)
Node = str | None

_LOCATING_THREADS = 8


class Held(NamedTuple):
    """The nodes that hold most of a file, and how much that is."""

    nbytes: int
    nodes: tuple[Node, ...]


def _name(path: Path) -> str:
    """mypy cannot pick an overload of `fspath` for `P`."""
    return os.fspath(path)


def plan_shards(
    paths: Iterable[P], nodes: Sequence[str | None], *, drop_last: bool = True
) -> list[list[P]]:
    """A list of paths for each rank, given each rank's `tierline.node_name`.

    The lists are disjoint and of equal length, which leaves out fewer paths than there are ranks.
    With `drop_last=False` none is left out, and the first lists may be longer by one. Replicas
    move, so plan on one rank and send the others their lists.
    """
    paths, nodes = listed(paths), listed(nodes)
    if not nodes:
        raise ValueError("nodes is empty; give one node's name for each rank")
    mentions = Counter(map(_name, paths))
    if twice := [path for path, count in mentions.items() if count > 1]:
        raise ValueError(f"{twice[0]} is listed twice, so the lists could not be disjoint")
    each, spare = divmod(len(paths), len(nodes))
    counts = [each + (rank < spare and not drop_last) for rank in range(len(nodes))]
    known = set(nodes)

    def hold(chunk: Sequence[P]) -> list[Held]:
        return [_held(path, known) for path in chunk]

    step = len(paths) // _LOCATING_THREADS + 1
    with ThreadPoolExecutor(_LOCATING_THREADS) as pool:
        chunks = pool.map(hold, (paths[at : at + step] for at in range(0, len(paths), step)))
        files = [held for chunk in chunks for held in chunk]
    return [[paths[file] for file in share] for share in assign(files, nodes, counts)]


def _held(path: Path, known: set[Node]) -> Held:
    amounts: Counter[Node] = Counter()
    for start, stop, holders in locate(path):
        amounts.update(dict.fromkeys((node for node in holders if node in known), stop - start))
    most = max(amounts.values(), default=0)
    return Held(most, tuple(node for node, amount in amounts.items() if amount == most))


def assign(files: Sequence[Held], nodes: Sequence[Node], counts: Sequence[int]) -> list[list[int]]:
    """The indices of each rank's files.

    The sets of files that can all be local form a matroid, so taking the largest first, and
    moving earlier ones between their holders to make room, gives the most local bytes.
    """
    room: Counter[Node] = Counter()
    for node, count in zip(nodes, counts, strict=True):
        room[node] += count
    matching = _Matching(files, room)
    by_size = sorted(range(len(files)), key=lambda file: -files[file].nbytes)
    remote = deque(file for file in by_size if not matching.add(file))
    local: defaultdict[Node, deque[int]] = defaultdict(deque)
    for file in by_size:
        if file in matching.home:
            local[matching.home[file]].append(file)

    # Dealing in turns, largest first, evens out the bytes and the remote files among ranks.
    shares: list[list[int]] = [[] for _ in nodes]
    for turn in range(max(counts)):
        for share, node, count in zip(shares, nodes, counts, strict=True):
            if turn < count:
                share.append((local[node] or remote).popleft())
    return [sorted(share) for share in shares]


class _Matching:
    """Files on nodes that hold them, with no node over its room."""

    def __init__(self, files: Sequence[Held], room: Counter[Node]) -> None:
        self.home: dict[int, Node] = {}
        self._files, self._room = files, room
        # [a][b]: files that are on a, and could be on b.
        self._movable: defaultdict[Node, dict[Node, set[int]]] = defaultdict(dict)
        # Nodes from which no chain of moves reaches room. That never changes back.
        self._stuck: set[Node] = set()

    def add(self, file: int) -> bool:
        holders = sorted(self._files[file].nodes, key=lambda node: -self._room[node])
        came_from = {node: node for node in holders if node not in self._stuck}
        queue = deque(came_from)
        while queue:
            node = queue.popleft()
            if self._room[node] > 0:
                self._room[node] -= 1
                while (previous := came_from[node]) != node:
                    self._put(self._movable[previous][node].pop(), node)
                    node = previous
                self._put(file, node)
                return True
            for other, movable in self._movable[node].items():
                if movable and other not in came_from and other not in self._stuck:
                    came_from[other] = node
                    queue.append(other)
        self._stuck.update(came_from)
        return False

    def _put(self, file: int, node: Node) -> None:
        for holder in self._files[file].nodes:
            if file in self.home:
                self._movable[self.home[file]][holder].discard(file)
            self._movable[node].setdefault(holder, set()).add(file)
        self.home[file] = node
