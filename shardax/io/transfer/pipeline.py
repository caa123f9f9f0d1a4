"""The one loop that keeps reads and writes in flight, within a budget of host memory."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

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
        self.ahead = self._staging = (budget or DEFAULT_BUDGET) // 2
        self.window = max(
            SMALLEST_WINDOW, min(WINDOW_BYTES, self._staging // ((threads or cores) * _STAGING_COPIES))
        )
        threads = min(threads or (_REMOTE_THREADS if remote else cores), MAX_THREADS)
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="shardax")
        self._pending: collections.deque[tuple[list[Any], int, Callable[[], None]]] = collections.deque()
        self._in_flight = self._staged = 0
        self._room = threading.Condition()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        try:
            if failure is None:
                self.drain()
        finally:
            # Even after a failure, nothing may still be running when the caller clears up.
            self._pool.shutdown(cancel_futures=True)
            for future in (future for futures, _, _ in self._pending for future in futures):
                with contextlib.suppress(Exception):
                    future.result()

    def make_room(self, nbytes: int) -> None:
        """Finishes the oldest work until buffers of `nbytes` more fit."""
        while self._pending and self._in_flight + nbytes > self.ahead:
            self._finish_oldest()

    def start(self, tasks: Iterable[Task], nbytes: int = 0, then: Callable[[], None] = lambda: None) -> None:
        """Starts tasks on buffers of `nbytes`. `then` runs in the calling thread once they have ended."""
        self.follow([self._pool.submit(self._run, task) for task in tasks], nbytes, then)

    def follow(self, futures: list[Any], nbytes: int, then: Callable[[], None] = lambda: None) -> None:
        """As `start`, for work that runs elsewhere."""
        self._pending.append((futures, nbytes, then))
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
        if not task.nbytes:
            return task.run()
        with self._room:
            self._room.wait_for(lambda: not self._staged or self._staged + task.nbytes <= self._staging)
            self._staged += task.nbytes
        try:
            return task.run()
        finally:
            with self._room:
                self._staged -= task.nbytes
                self._room.notify_all()
