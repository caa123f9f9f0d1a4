"""A lock that works between hosts on any storage: a file that only one writer can create."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from shardax.io.files.folder import WAIT_SECONDS, WritableFolder, busy

LEASE_SECONDS = 15
"""A lease that has not been renewed for this long belongs to a process that has died."""


@contextlib.contextmanager
def leased(folder: WritableFolder, name: str) -> Iterator[None]:
    """Holds the file `name`, and keeps rewriting it as a sign of life."""
    released = threading.Event()
    version = _taken(folder, name)

    def renew() -> None:
        nonlocal version
        with contextlib.suppress(OSError):  # then it runs out by itself
            while version is not None and not released.wait(LEASE_SECONDS / 5):
                version = folder.claim(name, version)

    renewing = threading.Thread(target=renew, name="shardax-lease", daemon=True)
    try:
        renewing.start()
        folder.refresh()
        yield
    finally:
        released.set()
        if renewing.is_alive():
            renewing.join()
        with contextlib.suppress(OSError):
            if version is not None and folder.version(name) == version:
                folder.remove(name)


def _taken(folder: WritableFolder, name: str) -> Any:
    seen = None
    since = 0.0
    deadline = time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        is_free = seen is None or time.monotonic() - since > LEASE_SECONDS
        if is_free and (version := folder.claim(name, seen)) is not None:
            return version
        time.sleep(0.05)
        if (found := folder.version(name)) != seen:
            seen = found
            since = time.monotonic()
    raise busy()
