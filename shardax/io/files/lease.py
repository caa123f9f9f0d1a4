"""A lock that works between hosts on any storage: a file that only one writer can create."""

import contextlib
import threading
import time
from collections.abc import Iterator

from shardax.io.files.folder import WAIT_SECONDS, Version, WritableFolder, busy

LEASE_SECONDS = 15
"""A lease that has not been renewed for this long belongs to a process that has died."""


@contextlib.contextmanager
def leased(folder: WritableFolder, name: str) -> Iterator[None]:
    """Holds the file `name`, and keeps rewriting it as a sign of life."""
    released = threading.Event()
    version: Version | None = _acquire(folder, name)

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


def _acquire(folder: WritableFolder, name: str) -> Version:
    """Waits until the lease is free or has run out, takes it, and returns its version."""
    last_seen = None
    seen_at = 0.0
    deadline = time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        if last_seen is None or time.monotonic() - seen_at > LEASE_SECONDS:
            claimed = folder.claim(name, last_seen)
            if claimed is not None:
                return claimed
        time.sleep(0.05)
        current = folder.version(name)
        if current != last_seen:
            last_seen = current
            seen_at = time.monotonic()
    raise busy()
