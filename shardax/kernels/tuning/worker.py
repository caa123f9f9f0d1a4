"""Running functions in a process of their own, so that a hang or a crash costs one result and no more."""

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import jax

from shardax.errors import BackendError


class Worker:
    """A process that starts on first use, and again after any failure: a fault leaves CUDA unusable."""

    def __init__(self, seconds: float, *, on_cpu: bool) -> None:
        self._seconds, self._on_cpu = seconds, on_cpu
        self._process: Any = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`. Raises `BackendError` if it raises, crashes, or is not done in time."""
        try:
            if self._process is None:
                self._start()
            self._pipe.send((function, arguments))
            if self._pipe.poll(self._seconds):
                failure, result = self._pipe.recv()
            else:
                failure = f"it did not end within {self._seconds:g} s"
        except (EOFError, ConnectionError):
            self._process.join(self._seconds)
            failure = f"its process died with status {self._process.exitcode}"
        if failure is None:
            return result
        self.stop()
        raise BackendError(failure)

    def stop(self) -> None:
        """Ends the process, if there is one."""
        if self._process is not None:
            self._process.kill()
            self._process.join(self._seconds)
            self._pipe.close()
            self._process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._on_cpu), daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.recv()  # importing does not count against the limit


def _serve(pipe: Connection, on_cpu: bool) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share one GPU
    if on_cpu:
        jax.config.update("jax_platforms", "cpu")
    pipe.send(None)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((None, function(*arguments)))
        except Exception as error:  # whatever the compiler or the driver raises is the finding
            pipe.send((f"{type(error).__name__}: {error}", None))
