"""`history`: the statistics of each step of a run."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardax.errors import CheckpointError, ConfigError
from shardax.inspection.stats import Stats, stats
from shardax.io.files.locations import locate
from shardax.io.transfer.progress import Progress
from shardax.shown import Shown

_STEP_FOLDER = re.compile(
    r"(?:[A-Za-z]+|[A-Za-z][\w-]*[_-])?([0-9]{1,18})"
)  # 500, step_500 or checkpoint-500


class History(Shown, Mapping[int, Stats]):
    """The statistics of a run by step, in rising order."""

    def __init__(self, name: str, steps: Mapping[int, Stats]) -> None:
        self.name = name
        self._steps = dict(sorted(steps.items()))

    @property
    def first_not_finite(self) -> int | None:
        """The first step in which a NaN or an infinity was found, or None."""
        return next((step for step, tensors in self.items() if tensors.not_finite), None)

    def __getitem__(self, step: int) -> Stats:
        return self._steps[step]

    def __iter__(self) -> Iterator[int]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        return str(self._figure().text)


def history(
    run: Any,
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
        keys: As for `sx.stats`, like `sample`, `budget` and `progress`.
    """
    name, steps = _steps_of(run)
    options: dict[str, Any] = {"sample": sample, "budget": budget, "progress": progress}
    return History(name, {step: stats(source, keys, **options) for step, source in steps.items()})


def _steps_of(run: Any) -> tuple[str, Mapping[int, Any]]:
    if isinstance(run, Mapping) and run and all(isinstance(step, int) for step in run):
        return "the given steps", run
    location = getattr(run, "directory", run)
    if not isinstance(location, str | os.PathLike):
        raise ConfigError(f"`run` is a manager, its folder or a dict from steps to sources, but got {run!r}.")
    for method in ("wait_until_finished", "wait"):  # a step that is being saved belongs to the run
        getattr(run, method, lambda: None)()
    folder = str(location).rstrip("/")
    found = locate(folder)
    steps: dict[int, str] = {}
    for name in sorted(found[0].listed()[1]) if found and found[1] is None else ():
        if match := _STEP_FOLDER.fullmatch(name):
            if (step := int(match[1])) in steps:
                raise CheckpointError(
                    f"{steps[step]} and {name} beside it are both step {step}. Pass a dict from steps to folders."
                )
            steps[step] = f"{folder}/{name}"
    if not steps:
        raise CheckpointError(
            f"Expected folders such as 100 or checkpoint-100 in {folder}, but found none. "
            "For one checkpoint, call sx.stats."
        )
    return folder, steps
