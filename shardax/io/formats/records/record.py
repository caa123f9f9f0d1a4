"""One rank's flat piece of a parameter, with what is needed to put it back."""

import dataclasses
import math
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from shardax.errors import (
    DtypeMismatchError,
    GeometryError,
    RecordError,
    ShardaxError,
    TrainabilityMismatchError,
)
from shardax.geometry.box import Shape, checked_shape
from shardax.geometry.intervals import even_interval
from shardax.io.transfer.read_path import read_box
from shardax.io.views.view import View
from shardax.layouts.buffers import host_copy, unshared

VERSION = 1
"""The version of a record itself. Its file has one too."""

DTYPES = ("float32", "float16", "bfloat16")

# By the field in which two records differ.
_ERRORS: dict[str, type[ShardaxError]] = {"dtype": DtypeMismatchError, "trainable": TrainabilityMismatchError}
_ADVICE = {
    "save_id": "They come from different saves; use the files of one.",
    "world": "Use the files of one set, and sx.records.repartition to change their number.",
    "rank": "Give each rank its own records.",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Record:
    """One rank's piece of a parameter of `n` elements: an `interval` of it, flattened and padded with zeros.

    Making one validates it, without reading `values`.

    Attributes:
        path: The parameter's canonical path. With `aliases`, the other paths of a tie, it is its identity.
        shape: The logical shape.
        dtype: float32, float16 or bfloat16, unless it is `replicated`.
        save_id: The same for all records of one save, and for no other.
        values: `[ceil(n / world)]`: a JAX or NumPy array, or a view of a file that has not been read.
        replicated: Whether every rank has all `n` values, as of a step count, a PRNG key or a statistic.

    Raises:
        GeometryError: for a zero or overflowing size, a rank outside the world or a wrong length.
        RecordError: for another version, or an identity that is not made of strings.
    """

    path: str
    shape: Shape
    rank: int
    world: int
    dtype: np.dtype
    trainable: bool
    save_id: str
    values: Any = dataclasses.field(repr=False)
    aliases: tuple[str, ...] = ()
    version: int = VERSION
    replicated: bool = False

    def __post_init__(self) -> None:
        check_version(self.version, VERSION, f"The record of {self.path}")
        names = (self.path, self.save_id, *self.aliases)
        are_strings = not isinstance(self.aliases, str) and all(isinstance(name, str) for name in names)
        if not are_strings or not self.save_id:
            raise RecordError(
                f"A record's path, aliases and save_id are strings, the last not empty, but got {names}."
            )
        if not isinstance(self.trainable, bool):
            raise TrainabilityMismatchError(
                f"{self.path} has trainable={self.trainable!r}, but it must be True or False."
            )
        object.__setattr__(self, "aliases", tuple(self.aliases))
        object.__setattr__(self, "shape", checked_shape(self.shape))
        object.__setattr__(self, "dtype", self._checked_dtype())
        check_rank(self.rank, self.world, self.path)
        object.__setattr__(self, "rank", int(self.rank))
        object.__setattr__(self, "world", int(self.world))
        if 0 in self.shape and not self.replicated:
            raise GeometryError(
                f"{self.path} has the shape {self.shape}, but a record has no zero dimension."
            )
        size = math.prod(self.shape)
        length = size if self.replicated else -(-size // self.world)
        if tuple(self.values.shape) != (length,):
            raise GeometryError(
                f"{self.path}, {self.shape} over {self.world} ranks, needs values of shape ({length},), "
                f"but rank {self.rank} has {tuple(self.values.shape)}."
            )

    @property
    def interval(self) -> tuple[int, int]:
        """Which elements of the flattened parameter it holds. The rest of `values` is padding."""
        if self.replicated:
            return 0, math.prod(self.shape)
        return even_interval(math.prod(self.shape), self.world, self.rank)

    @property
    def device(self) -> jax.Device | None:
        """The device of its values, or None if they are on the host or in a file."""
        return self.values.device if isinstance(self.values, jax.Array) else None

    def to(self, device: jax.Device | None) -> "Record":
        """Returns the record with its values on `device`.

        They become a NumPy array instead if `device` is None, or if JAX would narrow their dtype.
        """
        values = read_box(self.values) if isinstance(self.values, View) else self.values
        if device is None or jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            return dataclasses.replace(self, values=host_copy(unshared(values)))
        with jax.set_mesh(None):
            # A CPU device would adopt a NumPy array, which its owner may go on to change.
            owned = values.copy() if values is self.values and isinstance(values, np.ndarray) else values
            return dataclasses.replace(self, values=jax.device_put(owned, device))

    def _checked_dtype(self) -> np.dtype:
        held = getattr(self.values, "dtype", type(self.values).__name__)
        name = getattr(self.dtype, "__name__", str(self.dtype))
        if name not in DTYPES and not self.replicated:
            raise DtypeMismatchError(f"{self.path} is {name}, but a record is one of {DTYPES}. Use sx.save.")
        if str(held) != name:
            raise DtypeMismatchError(f"The record of {self.path} says {name}, but its values are {held}.")
        return np.dtype(self.values.dtype)


def listed(records: object) -> list[Record]:
    """Returns `records` as a list. Raises unless it is a flat collection of records."""
    found = list(records) if isinstance(records, Iterable) else None
    if found is None or not all(isinstance(record, Record) for record in found):
        raise RecordError(
            "The records must be one flat list, as from sx.records.take, read or repartition, but got "
            f"{reprlib.repr(records)}."
        )
    return found


def check_version(version: object, newest: int, subject: str) -> None:
    """Raises unless `version` is one that this release reads."""
    if type(version) is not int or not 1 <= version <= newest:
        raise RecordError(
            f"{subject} has version {version!r}, but this release reads up to version {newest}. Upgrade shardax."
        )


def check_rank(rank: int, world: int, subject: str) -> None:
    """Raises unless both are integers, and `rank` is one of `world` ranks."""
    integers = all(isinstance(n, (int, np.integer)) and not isinstance(n, bool) for n in (rank, world))
    if not integers or not 0 <= rank < world:
        raise GeometryError(
            f"{subject}: a rank is an integer with 0 <= rank < world, but got rank {rank!r} of {world!r}."
        )


def _agrees(field: str, found: object, expected: object) -> bool:
    if field == "aliases" and isinstance(found, Iterable) and isinstance(expected, Iterable):
        return set(found) == set(expected)
    return found == expected


def disagreement(record: Record, expected: Mapping[str, object], holder: str) -> ShardaxError | None:
    """Returns the error for the first of the `expected` fields in which `record` differs from `holder`."""
    for name, value in expected.items():
        found = getattr(record, name)
        if not _agrees(name, found, value):
            kind = _ERRORS.get(name, RecordError)
            advice = _ADVICE.get(name, "Use records that were taken from the same parameter.")
            return kind(
                f"Rank {record.rank}'s record of {record.path} has {name} {found!r}, "
                f"but {holder} has {value!r}. {advice}"
            )
    return None
