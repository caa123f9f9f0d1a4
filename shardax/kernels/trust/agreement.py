"""Making all processes of a program take the same kernels, without which their collectives might not match.

This runs while a step is being traced, where no collective can run, so it uses the coordination service.
"""

import time

import jax
from jax._src import distributed

WAIT_SECONDS = 300
"""How long a process waits for the others. After that it assumes that it traces alone, and never waits again."""

_POLL_SECONDS = 0.1
_traces_alone = False


def first_obstacle(key: str, own: str | None, processes: int) -> str | None:
    """Shares this process's obstacle to the case `key`, and returns it, or else the first that another has."""
    global _traces_alone
    client = distributed.global_state.client
    if processes == 1 or client is None:
        return own
    folder = f"shardax/kernel-checks/{key}/"
    report = f"in process {jax.process_index()}, {own}" if own else ""
    client.key_value_set(f"{folder}{jax.process_index()}", report, allow_overwrite=True)
    deadline = time.monotonic() + WAIT_SECONDS
    reports = client.key_value_dir_get(folder)
    while len(reports) < processes and not _traces_alone:
        _traces_alone = time.monotonic() > deadline
        time.sleep(_POLL_SECONDS)
        reports = client.key_value_dir_get(folder)
    if own:
        return own
    for _, obstacle in sorted(reports):
        if obstacle:
            return obstacle
    return None
