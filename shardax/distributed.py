"""The one barrier, which tells every process of any process's failure.

    with together():
        write_my_part()
        barrier()  # raises here if another process has raised before it

A process that fails sends its error in place of its next message. So inside `together`, any other
collective must run inside `collectively`.
"""

import contextlib
import contextvars
import functools
import itertools
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from shardax import errors
from shardax.errors import CheckpointError, ShardaxError, ShardaxWarning

MEETING_SECONDS = 10
"""How long a load waits for the other processes to begin theirs."""

PROCESS_AXIS = "process"

_MESSAGE_BYTES = 1024
_FAILED = "!"
_EXCHANGE_SECONDS = 1800
_KEPT_EXCHANGES = 256  # another thread of a slow process may still be reading one of these
_BACKGROUND_SECONDS = 3600  # Orbax's own time limit ends the wait before this one

_is_together = contextvars.ContextVar("is_together", default=False)
# By subject, and None outside a turn.
_turn_fingerprints = contextvars.ContextVar[dict[str, str] | None]("turn_fingerprints", default=None)
_finished_turns = 0
_meetings = itertools.count()
_verdicts = itertools.count()
_exchanges = {True: itertools.count(), False: itertools.count()}


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Wraps work that every process does. If it raises in one, it raises in all."""
    if _is_together.get() or jax.process_count() == 1:
        yield
        return
    token = _is_together.set(True)
    try:
        try:
            yield
        except BaseException as error:  # Ctrl-C too
            if _is_together.get():  # else the error is another process's
                _report_failure(error)
            raise
        barrier()
    finally:
        _is_together.reset(token)


def process_index() -> int:
    """Returns this process's place among those that work together. One that works alone is the first."""
    return jax.process_index() if _is_together.get() else 0


def process_count() -> int:
    """Returns how many processes work together."""
    return jax.process_count() if _is_together.get() else 1


def share(text: str) -> list[str]:
    """Returns each process's short `text`. It raises if one of them has failed."""
    if not _is_together.get():
        return [text]
    with _uninterrupted():
        messages = _gathered(f" {text}")
        for process, message in enumerate(messages):
            if message.startswith(_FAILED):
                _is_together.set(False)
                kind, _, cause = message[1:].partition(" ")
                ending = f": {cause}" if cause else "."
                raise getattr(errors, kind, ShardaxError)(f"Process {process} failed with {kind}{ending}")
    return [message[1:] for message in messages]


def barrier() -> None:
    """Waits for the other processes, and raises if one of them has failed."""
    share("")


@contextlib.contextmanager
def collectively() -> Iterator[None]:
    """Wraps a block of collectives, which no process enters if one has failed, and which Ctrl-C does not cut short."""
    with _uninterrupted():
        barrier()
        yield


def has_peers() -> bool:
    """Returns whether `agree` would compare anything: other processes do this work too, now or in their turn."""
    return _is_together.get() or _turn_fingerprints.get() is not None


def agree(fingerprint: str, subject: str) -> None:
    """Raises unless all processes give the same `fingerprint` of `subject`.

    Processes that work together all raise. Of those that take turns, the one that ends its turn later does.
    """
    own = _turn_fingerprints.get()
    if own is None:
        _check_equal(dict(enumerate(share(fingerprint))), subject)
        return
    own[subject] = fingerprint
    _check_equal(_posted(_turn_folder(subject)) | {jax.process_index(): fingerprint}, subject)


def _check_equal(fingerprints: dict[int, str], subject: str) -> None:
    """Raises if the fingerprints of two processes differ."""
    first = min(fingerprints)
    for process in sorted(fingerprints):
        if fingerprints[process] != fingerprints[first]:
            raise CheckpointError(
                f"Processes {first} and {process} differ in {subject}. Give every process the same files and arguments."
            )


def holds_everywhere(conditions: Sequence[bool]) -> list[bool]:
    """Returns which of the conditions are true in all processes. Every process must call it, together or not."""
    with collectively():
        return from_each_process(np.array(conditions)).all(axis=0).tolist()


def from_each_process(values: np.ndarray) -> np.ndarray:
    """Stacks every process's small `values`. Unlike `process_allgather`, it lets them differ in their devices."""
    with _uninterrupted(), jax.set_mesh(None):
        rows = row_of_each_process(values)
        assert isinstance(rows.sharding, NamedSharding)
        replicate = _identity_into(NamedSharding(rows.sharding.mesh, PartitionSpec()))
        whole = replicate(rows)
        return np.asarray(whole.addressable_data(0))


def row_of_each_process(row: np.ndarray) -> jax.Array:
    """Returns the array whose row `i` is what process `i` gives, and lies on its first device."""
    devices = [jax.local_devices(process_index=process)[0] for process in range(jax.process_count())]
    sharding = NamedSharding(Mesh(np.array(devices), (PROCESS_AXIS,)), PartitionSpec(PROCESS_AXIS))
    local = jax.device_put(row[None], devices[jax.process_index()])
    return jax.make_array_from_single_device_arrays((len(devices), *row.shape), sharding, [local])


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Puts Ctrl-C off until the end of the block, so that the processes stay in step. A second one gets through."""
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if jax.process_count() == 1 or not is_main or handler is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, handler))
    try:
        yield
    finally:
        was_pressed = signal.signal(signal.SIGINT, handler) is handler
    if was_pressed:
        raise KeyboardInterrupt


def first_difference(checksums: Sequence[int]) -> int | None:
    """Returns the first position at which the processes' lists differ, if any. Every process must call it."""
    with collectively():
        shortest, *_, longest = sorted(from_each_process(np.array(len(checksums), np.int32)))
        found = from_each_process(np.array(checksums[:shortest], np.uint32))
    different = np.flatnonzero((found != found[0]).any(axis=0))
    if different.size:
        return int(different[0])
    return None if shortest == longest else int(shortest) - 1


def exchange(text: str) -> list[str]:
    """Returns each process's `text`, without waiting for any device. Every process must call it.

    The main thread's calls are paired in their order, and so are those of the others, such as a loader's.
    """
    is_main = threading.current_thread() is threading.main_thread()
    number = next(_exchanges[is_main])
    folder = f"shardax/exchange/{is_main}/{number}"
    client = _client()
    client.key_value_set(f"{folder}/{jax.process_index()}", text)
    if not _reach_barrier(folder, _EXCHANGE_SECONDS):
        raise ShardaxError(
            f"Not every process made this call within {_EXCHANGE_SECONDS} seconds. All must make it."
        )
    texts = _posted(folder)
    if number >= _KEPT_EXCHANGES:
        client.key_value_delete(
            f"shardax/exchange/{is_main}/{number - _KEPT_EXCHANGES}/{jax.process_index()}"
        )
    return [texts[process] for process in range(jax.process_count())]


def spans_processes(mesh: Mesh | AbstractMesh | None) -> bool:
    """Returns whether there are several processes, and each has a device of `mesh`."""
    if not isinstance(mesh, jax.sharding.Mesh) or jax.process_count() == 1:
        return False
    return len({device.process_index for device in mesh.devices.flat}) == jax.process_count()


def together_if_met(mesh: Mesh | AbstractMesh | None) -> contextlib.AbstractContextManager[None]:
    """Returns the context for a load onto `mesh`: `together`, or if the others are late, a turn of its own."""
    if has_peers() or not spans_processes(mesh):
        return contextlib.nullcontext()
    if _meet_to_load():
        return together()
    warnings.warn(
        f"Not every process began to load within {MEETING_SECONDS} seconds, so this one loads alone. If another "
        "fails, this one learns of that only when their next collective times out.",
        ShardaxWarning,
        stacklevel=4,
    )
    return _own_turn()


@contextlib.contextmanager
def _own_turn() -> Iterator[None]:
    """Wraps a load that the other processes do at another time.

    Only one that succeeds counts and is posted, so that the processes can retry it or load other files.
    """
    global _finished_turns, _meetings
    own: dict[str, str] = {}
    token = _turn_fingerprints.set(own if jax.distributed.is_initialized() else None)
    try:
        yield
    finally:
        _turn_fingerprints.reset(token)
    _post_turn(own)
    _finished_turns += 1
    _meetings = itertools.count()  # as the others may have needed more attempts or fewer


def _post_turn(fingerprints: dict[str, str]) -> None:
    """Posts what this process has loaded. If another has loaded something else, it takes that back and raises."""
    with contextlib.ExitStack() as undo:
        for subject, fingerprint in fingerprints.items():
            folder = _turn_folder(subject)
            key = f"{folder}/{jax.process_index()}"
            _client().key_value_set(key, fingerprint, allow_overwrite=True)
            undo.callback(_client().key_value_delete, key)
            _check_equal(_posted(folder), subject)
        undo.pop_all()


def _turn_folder(subject: str) -> str:
    return f"shardax/turn/{_finished_turns}/{subject}"


@contextlib.contextmanager
def before_load(mesh: Mesh | AbstractMesh | None) -> Iterator[None]:
    """Wraps the work before a load onto `mesh`, and reports its failure to processes that have begun the load."""
    try:
        yield
    except BaseException as error:
        if not _is_together.get() and spans_processes(mesh) and _meet_to_load():
            _report_failure(error)
        raise


class Verdict:
    """Whether background work failed in any process. Every process makes one when the work begins.

    A collective cannot run beside the training step, so this uses the coordination service. Its
    barriers carry no message, but one that has timed out fails for whoever reaches it later.
    """

    def __init__(self) -> None:
        self._key = f"verdict:{next(_verdicts)}"

    def failed_anywhere(self, failed_here: bool) -> bool:
        """Waits for the work of all processes to end, and returns whether it failed in any."""
        if jax.process_count() == 1 or not jax.distributed.is_initialized():
            return failed_here
        if failed_here:
            _reach_barrier(self._key, 0.001)
        all_ended = _reach_barrier(f"{self._key}:ended", _BACKGROUND_SECONDS)
        return failed_here or not all_ended or not _reach_barrier(self._key, _BACKGROUND_SECONDS)


def _client() -> Any:
    """Returns the client of JAX's coordination service, whose type is private."""
    from orbax.checkpoint import multihost  # slow to import, and the public way to that service

    return multihost.get_jax_distributed_client()


def _posted(folder: str) -> dict[int, str]:
    """Returns what each process has posted under `folder` of the coordination service."""
    return {int(key.rpartition("/")[2]): value for key, value in _client().key_value_dir_get(folder)}


def _meet_to_load() -> bool:
    """Returns whether all processes begin the same attempt at the same load in time."""
    key = f"load:{_finished_turns}:{next(_meetings)}"
    return jax.distributed.is_initialized() and _reach_barrier(key, MEETING_SECONDS)


def _reach_barrier(key: str, seconds: float) -> bool:
    """Returns whether all processes reach `key` within `seconds` of the first. All get the same answer."""
    from orbax.checkpoint import multihost  # slow to import, and the public way to these barriers

    try:
        multihost.get_barrier_sync_fn()(key=f"shardax:{key}", timeout_ms=int(seconds * 1000))
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.cache
def _identity_into(sharding: NamedSharding) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda rows: rows, out_shardings=sharding)


def _report_failure(error: BaseException) -> None:
    _gathered(f"{_FAILED}{type(error).__name__} {error}")


def _gathered(message: str) -> list[str]:
    padded = message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
    rows = from_each_process(np.frombuffer(padded, np.uint8))
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in rows]
