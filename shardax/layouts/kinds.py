"""The layouts that a user writes. They know no shape and no mesh."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from jax.sharding import PartitionSpec, Sharding

from shardax.errors import LayoutError
from shardax.shown import Shown
from shardax.text import printable

MeshAxes: TypeAlias = str | Sequence[str]


@dataclass(frozen=True, init=False, repr=False)
class Axes(Shown):
    """Splits a parameter's named axes over mesh axes: `Axes(heads="tp", mlp="tp", experts="ep")`.

    The names come from the parameter's `axes` metadata or from Flax's logical axis annotations.
    An axis that is not named here, or that its mesh axes do not divide, is replicated. A mesh axis
    splits the first of a parameter's axes that asks for it and can be cut.
    """

    mapping: tuple[tuple[str, tuple[str, ...]], ...]

    def __init__(self, /, **mapping: MeshAxes | None) -> None:
        pairs = ((name, _names(axes, "Axes")) for name, axes in mapping.items() if axes is not None)
        object.__setattr__(self, "mapping", tuple(sorted(pairs)))

    def __repr__(self) -> str:
        entries = [f"{printable(name)}={_shown(axes)}" for name, axes in self.mapping]
        return f"Axes({', '.join(entries)})"


@dataclass(frozen=True, init=False, repr=False)
class Flat(Shown):
    """Flattens a parameter in row-major order and gives each device `ceil(n / world)` elements.

    The last shards are padded with zeros, so any shape fits any number of devices.

    Args:
        axes: The mesh axis or axes to shard over. The shards are replicated over the others.
        keep: How many leading axes stay as they are, such as the layer axis of a scan.
        within: A spec or `Axes` that splits the parameter first. Each piece is then flattened.
    """

    axes: tuple[str, ...]
    keep: int
    within: PartitionSpec | Axes | None

    def __init__(self, axes: MeshAxes, *, keep: int = 0, within: PartitionSpec | Axes | None = None) -> None:
        _set_flat_fields(self, axes, keep, within)

    def __repr__(self) -> str:
        return f"Flat({_shown(self.axes)}{_shown_options(self)})"


@dataclass(frozen=True, init=False, repr=False)
class Ragged(Shown):
    """Flattens a parameter in row-major order and cuts it into unequal shares.

    JAX needs equal shards, so each device's buffer is as long as the longest share.

    Args:
        axes: The mesh axis or axes to shard over.
        units: One proportion for each device along `axes`. Zero gives that device nothing.
        block: Cuts fall on multiples of this many elements, or with `"row"` between whole rows.
        keep: How many leading axes stay as they are, as for `Flat`.
        within: A spec or `Axes` that splits the parameter first, as for `Flat`.
    """

    axes: tuple[str, ...]
    units: tuple[float, ...]
    block: int | Literal["row"]
    keep: int
    within: PartitionSpec | Axes | None

    def __init__(
        self,
        axes: MeshAxes,
        units: Sequence[float],
        block: int | Literal["row"] = 1,
        *,
        keep: int = 0,
        within: PartitionSpec | Axes | None = None,
    ) -> None:
        _set_flat_fields(self, axes, keep, within)
        if block != "row" and not (_is_count(block) and block != 0):
            raise LayoutError(f"Ragged's block is a positive number of elements or 'row', but got {block!r}.")
        object.__setattr__(self, "units", _checked_units(units))
        object.__setattr__(self, "block", block if block == "row" else int(block))

    def __repr__(self) -> str:
        block = "" if self.block == 1 else f", block={self.block!r}"
        return f"Ragged({_shown(self.axes)}, units={self.units}{block}{_shown_options(self)})"


Split: TypeAlias = PartitionSpec | Sharding | Axes | Flat | Ragged


@dataclass(frozen=True, repr=False)
class InMemory:
    """Puts arrays in the host's pinned memory, or back in their devices' own.

        state = sx.shard(state, {"optimizer.*": sx.InMemory("host"), "*": sx.Flat("fsdp")}, mesh=mesh)

    Without it an array stays in the memory that it is in, unless its layout is a `Sharding`, which names a memory.

    Args:
        memory: "host" or "device".
        layout: How they are split. None leaves that to the table's other globs, or else as it is.
    """

    memory: Literal["host", "device"]
    layout: Split | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.memory, str) or self.memory not in ("host", "device"):
            raise LayoutError(
                f"InMemory takes 'host' or 'device' and then a layout, but got {self.memory!r}."
            )
        if not isinstance(self.layout, Split | None):
            raise LayoutError(f"InMemory takes one layout, such as Flat('fsdp'), but got {self.layout!r}.")

    def __repr__(self) -> str:
        layout = "" if self.layout is None else f", {self.layout}"
        return f"InMemory({self.memory!r}{layout})"


Layout: TypeAlias = Split | InMemory
Layouts: TypeAlias = Layout | Mapping[str, Layout]


def split_of(layout: Layout | None) -> Split | None:
    """Returns `layout` without its choice of memory."""
    return layout.layout if isinstance(layout, InMemory) else layout


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def _names(axes: MeshAxes, owner: str) -> tuple[str, ...]:
    names = tuple(axes) if isinstance(axes, (tuple, list)) else (axes,)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise LayoutError(f"{owner} takes a mesh axis name or a tuple of distinct names, but got {axes!r}.")
    return tuple(map(str, names))


def _checked_units(units: Sequence[float]) -> tuple[float, ...]:
    shares = tuple(units) if hasattr(units, "__iter__") else ()
    if not shares or not all(isinstance(share, numbers.Real) and math.isfinite(share) for share in shares):
        raise LayoutError(f"Ragged's units are one finite number for each device, but got {units!r}.")
    if min(shares) < 0 or max(shares) == 0:
        raise LayoutError(f"Ragged's units need a positive share and no negative one, but got {units!r}.")
    return tuple(int(share) if share == int(share) else float(share) for share in shares)


def _set_flat_fields(layout: Flat | Ragged, axes: MeshAxes, keep: int, within: object) -> None:
    owner = type(layout).__name__
    if not _is_count(keep):
        raise LayoutError(f"{owner}'s keep is a number of leading axes, but got {keep!r}.")
    if not isinstance(within, (PartitionSpec, Axes, type(None))):
        raise LayoutError(f"{owner}'s within is a PartitionSpec or Axes, but got {within!r}.")
    object.__setattr__(layout, "axes", _names(axes, owner))
    object.__setattr__(layout, "keep", int(keep))
    object.__setattr__(layout, "within", within)


def _shown(axes: tuple[str, ...]) -> str:
    return repr(axes[0] if len(axes) == 1 else axes)


def _shown_options(layout: Flat | Ragged) -> str:
    keep = f", keep={layout.keep}" if layout.keep else ""
    within = "" if layout.within is None else f", within={layout.within}"
    return keep + within
