"""One interface over every kind of checkpoint."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from shardax.aliases import Parsed
from shardax.errors import MissingSourceError
from shardax.io.files.file import Meter
from shardax.io.files.folder import Folder, RemotePath, is_inside
from shardax.io.views.view import View
from shardax.shown import Shown
from shardax.text import suggestion

Scalar = bool | int | float | str | list[Parsed]
"""A value that is no tensor, such as a step count, a name or a list of numbers."""


@dataclasses.dataclass(frozen=True)
class Extras:
    """What files hold or say beside their tensors.

    Attributes:
        unread: The kind of each array that cannot be read, by key.
        read_scalars: Reads the numbers and strings, by key.
        ranks: For files that do not say how many ranks wrote them, the number that are there.
        if_short: For those, the advice to give if a tensor turns out too small because later ranks are missing.
    """

    unread: Mapping[str, str] = dataclasses.field(default_factory=dict)
    read_scalars: Callable[[], Mapping[str, Scalar]] = dict
    ranks: int | None = None
    if_short: str = ""

    def over(self, base: "Extras") -> "Extras":
        """Returns the extras of two sources together. Where both have a key, these take precedence."""
        return Extras(
            {**base.unread, **self.unread},
            lambda: {**base.read_scalars(), **self.read_scalars()},
            self.ranks or base.ranks,
            self.if_short or base.if_short,
        )


class Entries(dict[str, View]):
    """The views of some files by key, with their `extras`."""

    def __init__(self, views: Mapping[str, View], extras: Extras) -> None:
        super().__init__(views)
        self.extras = extras


def extras_of(views: Mapping[str, View]) -> Extras:
    """Returns what a format's reader found beside `views`."""
    return views.extras if isinstance(views, Entries) else Extras()


class Checkpoint(Shown, Mapping[str, View]):
    """A mapping from each key of a checkpoint to its lazy `View`. `sx.open` makes one, from the headers alone.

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
        config: Mapping[str, Parsed] | None = None,
        side_file: Callable[[str], Path | RemotePath | None] = lambda name: None,
        side_names: Callable[[str], Sequence[str]] | None = None,
    ) -> None:
        self.name = name
        self.config = None if config is None else dict(config)
        self._views = dict(views)
        self._meters = tuple(dict.fromkeys(meters))
        self._side_file = side_file
        self._side_names = side_names
        self._side_files: Mapping[str, bytes] | None = None  # if they were read in advance
        self._entry: str | None = None  # the file or index that its readers start from
        self._extras = Extras()

    @property
    def scalars(self) -> dict[str, Scalar]:
        """The numbers and strings that were saved beside the tensors, such as a step count, by key."""
        return dict(self._extras.read_scalars())

    @property
    def unread(self) -> dict[str, str]:
        """The kind of each stored array that has no view, such as a sparse tensor, by key."""
        return dict(self._extras.unread)

    @property
    def bytes_read(self) -> int:
        """The payload bytes that this process has read so far. Headers do not count."""
        return sum(meter.bytes for meter in self._meters)

    @property
    def reads(self) -> int:
        """The number of reads that fetched them."""
        return sum(meter.reads for meter in self._meters)

    def side_file(self, name: str) -> Path | RemotePath | None:
        """Returns the path of a file beside the weights, such as tokenizer.json, or None. It is fetched if need be."""
        return self._side_file(name)

    def _listed(self, subfolder: str) -> Sequence[str]:
        """Returns the names of the files beside the weights, or in a subfolder there."""
        return () if self._side_names is None else self._side_names(subfolder)

    def _with_views(self, views: Mapping[str, View]) -> "Checkpoint":
        changed = copy.copy(self)
        changed._views = dict(views)
        return changed

    def __getitem__(self, key: str) -> View:
        if key in self._extras.unread and key not in self._views:
            raise MissingSourceError(
                f"{key!r} in {self.name} cannot be read: it is {self._extras.unread[key]}. Save it as a plain "
                "dense array."
            )
        if key not in self._views:
            raise MissingSourceError(f"{self.name} has no {key!r}.{suggestion(key, self._views)}")
        return self._views[key]

    def __contains__(self, key: object) -> bool:
        return key in self._views

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the view under `key`, or `default`."""
        return self._views.get(key, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def __repr__(self) -> str:
        nbytes = sum(tensor.nbytes for view in self._views.values() for tensor in view.tensors)
        return f"Checkpoint({self.name!r}, {len(self)} entries, {nbytes:,} bytes)"


class SideFiles(TypedDict):
    """The arguments of a `Checkpoint` that find the files beside its weights."""

    side_file: Callable[[str], Path | RemotePath | None]
    side_names: Callable[[str], Sequence[str]]


def files_of(folder: Folder) -> SideFiles:
    """Returns the arguments that give a `Checkpoint` the side files in `folder`."""

    def side_file(name: str) -> Path | RemotePath | None:
        return folder.path(name) if is_inside(name) and folder.has(name) else None

    return {"side_file": side_file, "side_names": folder.names}


def overlay(top: Checkpoint, base: Checkpoint) -> Checkpoint:
    """Returns `base`, with each entry, side file and config that `top` has taken from `top`."""
    both = Checkpoint(
        base._views | top._views,
        name=f"{top.name} over {base.name}",
        meters=top._meters + base._meters,
        config=base.config if top.config is None else top.config,
        side_file=lambda name: top.side_file(name) or base.side_file(name),
        side_names=lambda subfolder: sorted({*top._listed(subfolder), *base._listed(subfolder)}),
    )
    both._entry = base._entry or top._entry
    both._extras = top._extras.over(base._extras)
    return both
