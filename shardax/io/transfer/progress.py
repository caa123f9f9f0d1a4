"""Reporting the progress of a load or an export."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

from shardax.errors import ConfigError

Report: TypeAlias = Callable[[int, str], None]
Progress: TypeAlias = Report | bool | None


@contextlib.contextmanager
def reporter(progress: Progress, total: int, verb: str) -> Iterator[Report]:
    """Yields a function of the bytes done and a message: the user's own, a bar for True, or one that does nothing."""
    if callable(progress):
        yield progress
    elif progress is None or progress is False:
        yield lambda done, message: None
    elif progress is True:
        from rich import console
        from rich import progress as bars

        columns = (bars.TextColumn(verb), bars.BarColumn(), bars.DownloadColumn(), bars.TimeElapsedColumn())
        with bars.Progress(*columns, console=console.Console(stderr=True)) as bar:
            task = bar.add_task(verb, total=total)
            yield lambda done, message: bar.update(task, completed=done)
    else:
        raise ConfigError(f"`progress` is True or a function of (bytes_done, message), but got {progress!r}.")
