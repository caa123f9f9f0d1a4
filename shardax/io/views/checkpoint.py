"""One interface over every kind of checkpoint."""

import difflib
import heapq
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from shardax.errors import MissingSourceError
from shardax.io.files.file import Meter
from shardax.io.views.view import View
from shardax.shown import Shown

_CANDIDATES = 300


class Checkpoint(Shown, Mapping[str, View]):
    """Lazy views by key. Make one with `shardax.open`; that reads headers only.

    A quantized weight is one entry, `<module>.weight`, whatever tensors store it.

    Attributes:
        name: Where it came from.
        config: The object in its config.json, or None.
    """

    def __init__(
        self,
        views: Mapping[str, View],
        *,
        name: str,
        meters: Sequence[Meter],
        config: Mapping[str, Any] | None = None,
        side_file: Callable[[str], Any] = lambda name: None,
    ) -> None:
        self.name = name
        self.config = None if config is None else dict(config)
        self._views = dict(views)
        self._meters = tuple(dict.fromkeys(meters))
        self._side_file = side_file

    @property
    def bytes_read(self) -> int:
        """The payload bytes that this process has read so far. Headers do not count."""
        return sum(meter.bytes for meter in self._meters)

    @property
    def reads(self) -> int:
        """The number of reads that fetched them."""
        return sum(meter.reads for meter in self._meters)

    def side_file(self, name: str) -> Any:
        """The path of a file beside the weights, such as tokenizer.json, or None. It is fetched if need be."""
        return self._side_file(name)

    def __getitem__(self, key: str) -> View:
        if key not in self._views:
            raise MissingSourceError(f"{self.name} has no {key!r}.{suggestion(key, self._views)}")
        return self._views[key]

    def __contains__(self, key: object) -> bool:
        return key in self._views

    def get(self, key: str, default: Any = None) -> Any:
        """The view under `key`, or `default`."""
        return self._views.get(key, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def __repr__(self) -> str:
        nbytes = sum(tensor.nbytes for view in self._views.values() for tensor in view.tensors)
        return f"Checkpoint({self.name!r}, {len(self)} entries, {nbytes:,} bytes)"


def overlay(top: Checkpoint, base: Checkpoint) -> Checkpoint:
    """`base`, with each entry, side file and config that `top` has taken from `top`."""
    return Checkpoint(
        base._views | top._views,
        name=f"{top.name} over {base.name}",
        meters=top._meters + base._meters,
        config=base.config if top.config is None else top.config,
        side_file=lambda name: top.side_file(name) or base.side_file(name),
    )


def suggestion(name: object, known: Collection[str], kind: str = "keys") -> str:
    """A sentence with the names in `known` that are nearest to `name`, or nothing."""
    name = str(name)
    if len(known) > _CANDIDATES:
        steps = set(name.split("."))
        known = heapq.nlargest(
            _CANDIDATES, known, key=lambda other: len(steps.intersection(other.split(".")))
        )
    nearest = difflib.get_close_matches(name, known, n=3, cutoff=0.4)
    return f" The nearest {kind} are {', '.join(map(repr, nearest))}." if nearest else ""
