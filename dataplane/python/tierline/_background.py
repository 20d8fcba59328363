"""Work that goes on after its call has returned."""

import os
import threading
from collections.abc import Callable, Generator
from concurrent import futures
from typing import Any, Generic, TypeVar

from .errors import ForkedError

T = TypeVar("T")


class Handle(Generic[T]):
    """A read or a save in progress. It can be awaited. Python does not exit before it ends."""

    def __init__(self, future: futures.Future[T]) -> None:
        self._future = future
        self._process = os.getpid()

    def done(self) -> bool:
        return self._own_future().done()

    def result(self, timeout: float | None = None) -> T:
        """Waits, and raises what the work raised. After a TimeoutError the work goes on."""
        return self._own_future().result(timeout)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # Slow to import, and already loaded by whoever awaits.

        return asyncio.shield(asyncio.wrap_future(self._own_future())).__await__()

    def _own_future(self) -> futures.Future[T]:
        if os.getpid() != self._process:
            raise ForkedError("this was started before the fork; wait for it in the parent")
        return self._future


class Workers:
    """Threads that start on first use, and afresh in a forked child."""

    def __init__(self, name: str, threads: int, backlog: int) -> None:
        def reset() -> None:
            self._pool = futures.ThreadPoolExecutor(threads, f"tierline-{name}")
            self._room = threading.Semaphore(backlog)
            self._unfinished: set[futures.Future[Any]] = set()

        reset()
        os.register_at_fork(after_in_child=reset)

    def start(self, prepare: Callable[[], Callable[[], T]]) -> Handle[T]:
        """Waits for room in the backlog, calls `prepare`, and queues the work that it returns."""
        self._room.acquire()
        try:
            future = self._pool.submit(prepare())
        except BaseException:
            self._room.release()
            raise
        self._unfinished.add(future)
        future.add_done_callback(self._finished)
        return Handle(future)

    def drain(self) -> None:
        futures.wait(self._unfinished.copy())

    def _finished(self, future: futures.Future[Any]) -> None:
        self._unfinished.discard(future)
        self._room.release()
