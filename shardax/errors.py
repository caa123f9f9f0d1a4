"""The typed errors. Each message names its subject, what was expected and found, and what to do."""

import re
from collections.abc import Sequence

from shardax.text import printable

_PROBLEMS_SHOWN = 40
_FOLDED_FROM = 4
_INDEX_OR_FILE = re.compile(r"(?<=\.)\d+\b|\d+-of-\d+")


class _Printable(Exception):
    def __str__(self) -> str:
        return "\n".join(map(printable, Exception.__str__(self).split("\n")))


class ShardaxError(_Printable):
    """The base of every error that shardax raises."""

    _problems: tuple["ShardaxError", ...] = ()

    @property
    def problems(self) -> tuple["ShardaxError", ...]:
        """One typed error for each problem, if several were reported together; else this one."""
        return self._problems or (self,)


class ShardaxWarning(_Printable, UserWarning):
    """The call gives the right result, but may take more time or memory than it needs to."""


class GeometryError(ShardaxError, ValueError):
    """A shape, interval, rank or size that describes no array."""


class LayoutError(ShardaxError, ValueError):
    """A layout that does not fit its mesh or its parameter, or a parameter without a layout."""


class ConfigError(ShardaxError, ValueError):
    """A setting that is unknown, not implemented, or of the wrong type or range."""


class CheckpointError(ShardaxError):
    """A checkpoint that is absent, damaged or ambiguous."""


class UnreachableError(CheckpointError):
    """A checkpoint on a server that does not answer."""


class VersionError(CheckpointError):
    """Stored data in a newer format than this release reads."""


class RecordError(CheckpointError):
    """A rank record of the wrong version, identity, rank, world or shape, or an incomplete set."""


class RuleError(ShardaxError, ValueError):
    """A rule or a view step that does not apply to its tensor."""


class ExportError(ShardaxError):
    """Weights that cannot be written whole."""


class FormatError(ShardaxError, ValueError):
    """A quantization format that is unknown, or that the stored tensors contradict."""


class QuantizationError(ShardaxError, ValueError):
    """A weight that cannot be quantized as asked."""


class BackendError(ShardaxError):
    """A matmul back end that was asked for and cannot run."""


class TrainingError(ShardaxError, ValueError):
    """A batch, loss or model state that a sharded step cannot handle correctly."""


class CapacityError(ShardaxError, ValueError):
    """More tokens than the key-value cache holds."""


class MismatchError(ShardaxError, ValueError):
    """A tree and a checkpoint that disagree, or problems of several kinds."""


class MissingSourceError(MismatchError, KeyError):
    """A parameter or key that the checkpoint does not hold."""


class UnusedSourceError(MismatchError):
    """A stored tensor that no parameter takes and that was not ignored."""


class ShapeMismatchError(MismatchError):
    """Shapes that differ."""


class DtypeMismatchError(MismatchError):
    """Dtypes that differ, with no cast asked for."""


class RangeError(DtypeMismatchError, RuleError):
    """A value that is out of range for the dtype that it is cast to, or logits that are not finite."""


class TieMismatchError(MismatchError):
    """Parameters that are tied on one side and separate on the other."""


class TrainabilityMismatchError(MismatchError):
    """A parameter that is trainable on one side and frozen on the other."""


class DeviceMismatchError(MismatchError):
    """Arrays that should be on one device and are not."""


def raise_all(problems: Sequence[ShardaxError]) -> None:
    """Raises `problems`, if any, as one error: of their type if they share one, else `MismatchError`."""
    if not problems:
        return
    if len(problems) == 1:
        raise problems[0]
    lines = _folded(problems)
    if len(lines) > _PROBLEMS_SHOWN:
        lines[_PROBLEMS_SHOWN:] = ["and more, which `error.problems` lists"]
    kinds = {type(problem) for problem in problems}
    kind = kinds.pop() if len(kinds) == 1 else MismatchError
    error = kind("\n- ".join([f"{len(problems)} problems:", *lines]))
    error._problems = tuple(problems)
    raise error


def _folded(problems: Sequence[ShardaxError]) -> list[str]:
    """Returns a line for each problem. One mistake that repeats in every layer would otherwise hide the others."""
    alike: dict[str, list[str]] = {}
    for problem in problems:
        line = f"{type(problem).__name__}: {problem}"
        # What follows the first sentence is advice, such as the nearest names.
        alike.setdefault(_INDEX_OR_FILE.sub("", line.partition(". ")[0]), []).append(line)
    lines = []
    advice_shown = set()
    for group in alike.values():
        is_folded = len(group) >= _FOLDED_FROM
        for line in group[:1] if is_folded else group:
            facts, _, advice = line.rpartition(". ")
            shown = f"{facts}." if facts and advice in advice_shown else line
            if is_folded:
                shown += f" The same goes for {len(group) - 1} more, with other indices."
            lines.append(shown)
            advice_shown.add(advice)
    return lines
