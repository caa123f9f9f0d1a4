"""The base of the results that are read as a mapping, and printed as a table."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from shardax.shown import Shown

Key = TypeVar("Key")
Value = TypeVar("Value")


class ShownMapping(Shown, Mapping[Key, Value]):
    """A mapping that cannot be changed. Its `repr` is what `sx.show` prints."""

    def __init__(self, entries: Mapping[Key, Value]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, key: Key) -> Value:
        if key not in self._entries:
            raise self._missing(key)
        return self._entries[key]

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[Key]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return str(self._figure().text)

    def _missing(self, key: Key) -> KeyError:
        """Returns the error for a key that is not there."""
        return KeyError(key)
