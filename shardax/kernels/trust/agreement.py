"""Having the processes of one program take the same kernels, or their collectives might not meet.

This runs while a step is being traced, where no collective can, so it uses the coordination service.
"""

import time

import jax
from jax._src import distributed

WAIT_SECONDS = 300
"""How long the first process waits for the others. After that it takes it that it traces alone."""

_POLL_SECONDS = 0.1
_traces_alone = False


def first_obstacle(key: str, own: str | None, processes: int) -> str | None:
    """Tells the other `processes` this one's obstacle to the case `key`, and returns the first that any has."""
    global _traces_alone
    client = distributed.global_state.client
    if processes == 1 or client is None:
        return own
    folder = f"shardax/kernel-checks/{key}/"
    told = f"in process {jax.process_index()}, {own}" if own else ""
    client.key_value_set(f"{folder}{jax.process_index()}", told, allow_overwrite=True)
    deadline = time.monotonic() + WAIT_SECONDS
    while len(reports := client.key_value_dir_get(folder)) < processes and not _traces_alone:
        _traces_alone = time.monotonic() > deadline
        time.sleep(_POLL_SECONDS)
    return own or next((obstacle for _, obstacle in sorted(reports) if obstacle), None)
