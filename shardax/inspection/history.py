"""`history`: the statistics of each step of a run."""

import os
import re
from collections.abc import Mapping, Sequence

from shardax.aliases import Tree
from shardax.errors import CheckpointError, ConfigError
from shardax.inspection.shown_mapping import ShownMapping
from shardax.inspection.stats import Stats, stats
from shardax.io.files.locations import PathLike, locate
from shardax.io.transfer.progress import Progress

# Such as 500, step_500 or checkpoint-500.
_STEP_FOLDER = re.compile(r"(?:[A-Za-z]+|[A-Za-z][\w-]*[_-])?([0-9]{1,18})")


class History(ShownMapping[int, Stats]):
    """The statistics of a run by step, in rising order."""

    def __init__(self, name: str, steps: Mapping[int, Stats]) -> None:
        self.name = name
        super().__init__({step: steps[step] for step in sorted(steps)})

    @property
    def first_not_finite(self) -> int | None:
        """The first step in which a NaN or an infinity was found, or None."""
        return next((step for step, tensors in self.items() if tensors.not_finite), None)


def history(
    run: object,
    keys: str | Sequence[str] | None = None,
    *,
    sample: int | None = None,
    budget: int | None = None,
    progress: Progress = None,
) -> History:
    """Returns `sx.stats` of every saved step, which shows each layer's norm through time.

        sx.history(manager).first_not_finite

    Args:
        run: An Orbax manager, a folder with a numbered folder for each step, or `{step: source}`.
        keys: Globs of the tensors to look at. By default it takes all.
        sample: Reads only about so many values of each tensor, as for `sx.stats`.
        budget: The bytes of host memory for reading.
        progress: True for a bar for each step, or a function of `(bytes_done, name)`.
    """
    name, steps = _steps_of(run)
    by_step = {
        step: stats(source, keys, sample=sample, budget=budget, progress=progress)
        for step, source in steps.items()
    }
    return History(name, by_step)


def _step_folders(path: str) -> dict[int, str]:
    """Returns the path of each numbered folder in `path`, by its number."""
    folder, file = locate(path) or (None, None)
    if folder is None or file is not None:
        return {}
    _, children = folder.listed()
    steps: dict[int, str] = {}
    for name in sorted(children):
        match = _STEP_FOLDER.fullmatch(name)
        if match is None:
            continue
        step = int(match[1])
        if step in steps:
            raise CheckpointError(
                f"{steps[step]} and {name} beside it are both step {step}. Pass a dict from steps to folders."
            )
        steps[step] = f"{path}/{name}"
    return steps


def _steps_of(run: object) -> tuple[str, Mapping[int, PathLike | Tree]]:
    """Returns what to call the run, and the source of each of its steps."""
    if isinstance(run, Mapping) and run and all(isinstance(step, int) for step in run):
        return "the given steps", run
    location = getattr(run, "directory", run)
    if not isinstance(location, str | os.PathLike):
        raise ConfigError(f"`run` is a manager, its folder or a dict from steps to sources, but got {run!r}.")
    for method in ("wait_until_finished", "wait"):  # a step that is being saved belongs to the run
        if hasattr(run, method):
            getattr(run, method)()
    folder = str(location).rstrip("/")
    steps = _step_folders(folder)
    if not steps:
        raise CheckpointError(
            f"Expected folders such as 100 or checkpoint-100 in {folder}, but found none. "
            "For one checkpoint, call sx.stats."
        )
    return folder, steps
