"""A filter for XLA's log lines about memory. A report says in plain words what they mean."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator

_ABOUT_MEMORY = re.compile(
    rb"Can't reduce memory use below|exceeds the base limit|does not fit in initial limit|Registers are spilled"
    rb"|deviceless CUB"  # the scratch memory of a sort, which XLA can ask only a real GPU for
)
_STDERR = 2
_redirecting = threading.RLock()


@contextlib.contextmanager
def without_memory_complaints() -> Iterator[None]:
    """Drops those lines from the process's stderr, where XLA logs from C++, and passes all others on."""
    with _redirecting:
        sys.stderr.flush()
        original = os.dup(_STDERR)
        reading, writing = os.pipe()
        forwarder = threading.Thread(target=_forward, args=(reading, os.dup(original)), daemon=True)
        forwarder.start()
        os.dup2(writing, _STDERR)
        os.close(writing)
        try:
            yield
        finally:
            os.dup2(original, _STDERR)
            os.close(original)
            forwarder.join(timeout=1)  # a process that was started meanwhile may hold the pipe open


def _forward(source: int, target: int) -> None:
    with open(source, "rb") as lines, open(target, "wb", buffering=0) as stderr:
        for line in lines:
            if not _ABOUT_MEMORY.search(line):
                stderr.write(line)
