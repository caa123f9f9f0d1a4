"""Running functions in a process of their own, so that a hang or a crash costs one result and no more.

The process is a fresh Python that never imports the user's script, as `multiprocessing` would.
"""

import concurrent.futures
import contextlib
import faulthandler
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import IO, TypeVar

import jax

from shardax.aliases import Parsed
from shardax.errors import BackendError

Result = TypeVar("Result")

_START_SECONDS = 300  # importing JAX from a cold network disk
_GRACE_SECONDS = 10


class Worker:
    """A process that starts on first use, and again after any failure, since a fault leaves CUDA unusable.

    Args:
        seconds: How long one call may take.
        config: JAX's options in the process, such as the GPU that it sees.
    """

    def __init__(self, seconds: float, config: dict[str, str]) -> None:
        self._seconds = seconds
        self._config = config
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Returns `function(*arguments)`. Raises `BackendError` if it raises, crashes, or is not done in time."""
        if self._process is None:
            self._start()
            self._exchange(_START_SECONDS, _configure, (self._config,))
        return self._exchange(self._seconds, function, arguments)

    def stop(self) -> None:
        """Ends the process, if there is one, which frees its share of the GPU."""
        if self._process is None:
            return
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver can hold a process that was killed
            self._process.wait(_GRACE_SECONDS)
        self._process = None
        with contextlib.suppress(BrokenPipeError):
            self._resources.close()

    def _start(self) -> None:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the job has taken most of the GPU
            "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE": "false",
        }
        command = [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve()"]
        self._resources = contextlib.ExitStack()
        try:
            self._log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment)
        except OSError as error:
            self._resources.close()
            raise BackendError(f"its process could not start: {error}") from error
        assert process.stdin and process.stdout
        self._requests = self._resources.enter_context(process.stdin)
        self._replies = self._resources.enter_context(process.stdout)
        self._process = process

    def _exchange(
        self, seconds: float, function: Callable[..., Result], arguments: tuple[object, ...]
    ) -> Result:
        """Sends one call to the process and returns its result. After any failure the process is stopped."""

        def send_and_receive() -> tuple[str | None, Result]:
            _send(self._requests, (seconds, function, arguments))
            return _receive(self._replies)

        thread = concurrent.futures.ThreadPoolExecutor(1)  # as a pipe has no time limit of its own
        try:
            failure, result = thread.submit(send_and_receive).result(seconds)
        except TimeoutError:
            failure = f"it did not end within {seconds:g} s"
        except (EOFError, BrokenPipeError):
            failure = self._cause_of_death()
        except BaseException:  # such as Ctrl-C, after which the next call would get this one's reply
            self.stop()
            raise
        finally:
            thread.shutdown(wait=False)
        if failure is None:
            return result
        self.stop()
        raise BackendError(failure)

    def _cause_of_death(self) -> str:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        self._log.seek(0)
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = f"its process died with status {self._process.returncode}"
        return f"{cause}: {last_line}" if last_line else cause


def serve() -> None:
    """Answers a `Worker` until its process closes the pipe."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a kernel or a driver may print
    with contextlib.suppress(EOFError):
        while True:
            seconds, function, arguments = _receive(sys.stdin.buffer)
            # If the job was killed, nobody else would end a kernel that hangs.
            faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True)
            reply: tuple[str | None, object]
            try:
                reply = None, function(*arguments)
            except Exception as error:  # whatever the compiler or the driver raises is the finding
                reply = f"{type(error).__name__}: {error}", None
            faulthandler.cancel_dump_traceback_later()
            _send(replies, reply)


def _configure(config: dict[str, str]) -> None:
    for name, value in config.items():
        jax.config.update(name, value)


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Parsed:
    try:
        return pickle.load(pipe)
    except pickle.UnpicklingError as error:  # the other side ended within a message
        raise EOFError from error
