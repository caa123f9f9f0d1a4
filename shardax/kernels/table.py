"""The table from which a GPU product takes its kernel and tiles. The first entry that fits wins."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path

from shardax.aliases import Parsed
from shardax.errors import ConfigError
from shardax.kernels.mosaic.limits import CODES, KERNELS, codes_of, rows_per_matrix, tiles_obstacle
from shardax.kernels.problems import Problem, Tiles

VARIABLE = "SHARDAX_KERNEL_TABLE"
BUILT_IN = Path(__file__).with_name("table.json")
_VERSION = 2


@dataclasses.dataclass(frozen=True)
class TableRow:
    """An entry of the table: a kernel, or "xla", for the problems within some limits. None means no limit."""

    kernel: str
    tiles: Tiles | None = None
    blocks_a_core: int = 1
    architecture: int | None = None
    codes: str | None = None
    least_rows: int = 1
    most_rows: int | None = None
    most_outputs: int | None = None
    grouped: bool | None = None

    def covers(self, problem: Problem) -> bool:
        """Returns whether `problem` is within the limits."""
        return (
            self.architecture in (None, problem.device.architecture)
            and self.codes in (None, codes_of(problem.format))
            and self.grouped in (None, problem.experts > 0)
            and self.least_rows <= rows_per_matrix(problem) <= (self.most_rows or math.inf)
            and problem.outputs <= (self.most_outputs or math.inf)
        )


@dataclasses.dataclass(frozen=True)
class Table:
    """The entries in order, and the name by which the reason of a `Choice` refers to them."""

    name: str
    entries: tuple[TableRow, ...]


def tables() -> list[Table]:
    """Returns the table that `SHARDAX_KERNEL_TABLE` names, if it is set, and then the built-in one."""
    tuned = os.environ.get(VARIABLE)
    if tuned:
        return [read_table(Path(tuned)), read_table(BUILT_IN)]
    return [read_table(BUILT_IN)]


@functools.cache
def read_table(path: Path) -> Table:
    """Returns the table in the file at `path`, which is read once."""
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["version"] not in (1, _VERSION):
            raise ValueError(f"it has version {stored['version']!r}, and this release reads up to {_VERSION}")
        stored_entries = stored["entries"]
        if stored["version"] == 1:
            stored_entries = map(_from_version_1, stored_entries)
        entries = tuple(map(_checked_entry, stored_entries))
        device = stored["measured_on"]
    except (OSError, ValueError, TypeError, KeyError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ConfigError(
            f"Cannot use the kernel table {path}: {cause}. Write it again with "
            f"`python -m shardax.kernels.tune`, or unset {VARIABLE}."
        ) from error
    name = "the built-in table" if path == BUILT_IN else str(path)
    if not device:
        origin = "not measured on a GPU"
    elif stored["version"] == 1:
        origin = f"measured on {device} with earlier kernels"
    else:
        origin = f"measured on {device}"
    return Table(f"{name} ({origin})", entries)


def write_table(path: Path, entries: Sequence[TableRow], measured_on: str | None) -> None:
    """Replaces the file at `path` in one step."""
    stored = {
        "version": _VERSION,
        "measured_on": measured_on,
        "entries": list(map(dataclasses.asdict, entries)),
    }
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
    partial.replace(path)


def _from_version_1(stored: dict[str, Parsed]) -> dict[str, Parsed]:
    """Returns an entry of version 1 with the built-in tiles of its kernel, as its own do not suit the kernels."""
    for entry in read_table(BUILT_IN).entries:
        if entry.kernel == stored["kernel"] and entry.tiles is not None:
            return {**stored, "tiles": dataclasses.asdict(entry.tiles), "blocks_a_core": entry.blocks_a_core}
    return stored


def _checked_entry(stored: dict[str, Parsed]) -> TableRow:
    entry = TableRow(**stored)
    if entry.kernel not in (*KERNELS, "xla") or entry.codes not in (*CODES, None):
        raise ValueError(f"kernel must be in {(*KERNELS, 'xla')} and codes in {CODES}, but found {stored}")
    limits = (entry.architecture, entry.most_rows, entry.most_outputs)
    numbers = [entry.blocks_a_core, entry.least_rows]
    numbers += [limit for limit in limits if limit is not None]
    if any(type(number) is not int or number < 1 for number in numbers):
        raise ValueError(f"limits and counts must be positive integers, but found {stored}")
    if not isinstance(entry.grouped, bool | None):
        raise ValueError(f"grouped must be true, false or null, but found {stored}")
    if entry.kernel == "xla":
        return dataclasses.replace(entry, tiles=None)  # an entry that was edited by hand may still have some
    tiles = Tiles(**stored["tiles"])
    if reason := tiles_obstacle(entry.kernel, tiles):
        raise ValueError(reason)
    return dataclasses.replace(entry, tiles=tiles)
