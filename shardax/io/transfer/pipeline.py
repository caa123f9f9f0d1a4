"""The one loop that keeps reads and writes in flight, within a budget of host memory."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol, Self

import numpy as np

from shardax.errors import ConfigError

WINDOW_BYTES = 2 << 20
"""How much one task stages. It should stay in the cache between the read and the copy out."""

SMALLEST_WINDOW = 4096
DEFAULT_BUDGET = 256 << 20
MAX_THREADS = 1024

_REMOTE_THREADS = 32  # they mostly wait for a server
_STAGING_COPIES = 8  # a generous count of the temporaries that a cast or a quantizer makes of its window


class Task(NamedTuple):
    """Work that can run on any thread, and the bytes that it holds meanwhile if those may exceed a window."""

    run: Callable[[], None]
    nbytes: int = 0


class _Future(Protocol):
    """A future of a thread pool or of TensorStore."""

    def result(self) -> object: ...


class _Work(NamedTuple):
    """Work in flight, the bytes of its buffers, and what to call once it has ended."""

    futures: Sequence[_Future]
    nbytes: int
    then: Callable[[], None]


class Pipeline:
    """Runs tasks on threads, and finishes them in the order of their start.

    Half of the budget is for what the tasks stage, and half for the buffers that they fill or drain.
    Whatever is larger than its half runs alone.

    Attributes:
        window: The bytes that one task should stage.
        ahead: The bytes of buffers that may be in flight.
    """

    def __init__(self, budget: int | None = None, threads: int | None = None, remote: bool = False) -> None:
        for name, value in (("budget", budget), ("threads", threads)):
            if value is not None and (not isinstance(value, (int, np.integer)) or value < 1):
                raise ConfigError(f"`{name}` must be a positive integer, but got {value!r}.")
        cores = min(16, max(2, os.cpu_count() or 2))
        self._staging_budget = (budget or DEFAULT_BUDGET) // 2
        self.ahead = self._staging_budget
        affordable_window = self._staging_budget // ((threads or cores) * _STAGING_COPIES)
        self.window = max(SMALLEST_WINDOW, min(WINDOW_BYTES, affordable_window))
        if threads is None:
            threads = _REMOTE_THREADS if remote else cores
        self._pool = ThreadPoolExecutor(min(threads, MAX_THREADS), thread_name_prefix="shardax")
        self._pending: collections.deque[_Work] = collections.deque()
        self._in_flight = 0
        self._staged = 0
        self._staging_freed = threading.Condition()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self.drain()
        finally:
            # Even after a failure, nothing may still be running when the caller clears up.
            self._pool.shutdown(cancel_futures=True)
            for work in self._pending:
                for future in work.futures:
                    with contextlib.suppress(Exception):
                        future.result()

    def make_room(self, nbytes: int) -> None:
        """Finishes the oldest work until buffers of `nbytes` more fit."""
        while self._pending and self._in_flight + nbytes > self.ahead:
            self._finish_oldest()

    def start(self, tasks: Iterable[Task], nbytes: int = 0, then: Callable[[], None] = lambda: None) -> None:
        """Starts tasks on buffers of `nbytes`. `then` runs in the calling thread once they have ended."""
        self.follow([self._pool.submit(self._run, task) for task in tasks], nbytes, then)

    def follow(
        self, futures: Sequence[_Future], nbytes: int, then: Callable[[], None] = lambda: None
    ) -> None:
        """Counts work that runs elsewhere against the budget, as `start` does for its tasks."""
        self._pending.append(_Work(futures, nbytes, then))
        self._in_flight += nbytes

    def drain(self) -> None:
        """Finishes all that was started."""
        while self._pending:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        futures, nbytes, then = self._pending[0]
        for future in futures:
            future.result()
        self._pending.popleft()
        then()
        self._in_flight -= nbytes

    def _run(self, task: Task) -> None:
        """Runs a task once what it stages fits the budget, or nothing else is staged."""
        if not task.nbytes:
            task.run()
            return

        def fits() -> bool:
            return not self._staged or self._staged + task.nbytes <= self._staging_budget

        with self._staging_freed:
            self._staging_freed.wait_for(fits)
            self._staged += task.nbytes
        try:
            task.run()
        finally:
            with self._staging_freed:
                self._staged -= task.nbytes
                self._staging_freed.notify_all()
