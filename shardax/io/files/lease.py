"""A lock that works between hosts on any storage: a file that only one writer can create."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shardax.io.files.folder import WAIT_SECONDS, WritableFolder, busy

LEASE_SECONDS = 15
"""A lease that has not been renewed for this long belongs to a process that has died."""


@contextlib.contextmanager
def leased(folder: WritableFolder, name: str) -> Iterator[None]:
    """Holds the file `name`, and keeps rewriting it as a sign of life."""
    released = threading.Event()

    def renew(version: Any) -> Any:
        while version is not None and not released.wait(LEASE_SECONDS / 5):
            version = folder.claim(name, version)
        return version

    with ThreadPoolExecutor(1) as pool:
        renewing = pool.submit(renew, _taken(folder, name))
        folder.refresh()
        try:
            yield
        finally:
            released.set()
            with contextlib.suppress(OSError):  # then it runs out by itself
                if renewing.result() is not None:
                    folder.remove(name)


def _taken(folder: WritableFolder, name: str) -> Any:
    seen, since, deadline = None, 0.0, time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        is_free = seen is None or time.monotonic() - since > LEASE_SECONDS
        if is_free and (version := folder.claim(name, seen)) is not None:
            return version
        time.sleep(0.05)
        if (found := folder.version(name)) != seen:
            seen, since = found, time.monotonic()
    raise busy()
