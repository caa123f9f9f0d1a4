"""Warning that an accelerator has to take a slower path."""

import inspect
import os
import traceback
import warnings
from pathlib import Path

from shardax.errors import ShardaxWarning

_announced: set[str] = set()


def announce(what: str, cause: str, remedy: str) -> None:
    """Warns that `what` happens, once for each `cause`."""
    if cause in _announced:
        return
    _announced.add(cause)
    warnings.warn(f"{what}: {cause}. {remedy}".strip(), ShardaxWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    """Returns the `stacklevel` of the first frame outside shardax."""
    package = f"{Path(__file__).parents[1]}{os.sep}"
    stack = traceback.walk_stack(inspect.currentframe())
    for level, (frame, _) in enumerate(stack):
        if not frame.f_code.co_filename.startswith(package):
            return level
    return 1
