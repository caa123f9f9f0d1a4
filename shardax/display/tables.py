"""`show`: the table of a checkpoint, view, plan, layout, packed weight or tree."""

import math
import os
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from shardax.aliases import Tree
from shardax.calibration.quality import Quality
from shardax.display import pictures
from shardax.display.checkpoint_tables import checkpoint_table, view_table
from shardax.display.explorer import Cell, Column, explorer
from shardax.display.figure import Figure, in_units, table
from shardax.display.fit_chart import fit_chart
from shardax.display.history_chart import history_chart
from shardax.display.name_groups import folded, folded_names, sort_key, without_indices
from shardax.display.quality_chart import quality_chart
from shardax.display.value_tables import differences_table, stats_table
from shardax.errors import ConfigError
from shardax.inspection.differences import Differences
from shardax.inspection.history import History
from shardax.inspection.stats import Stats
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import View
from shardax.layouts.flat_array import FlatArray, placement_of
from shardax.layouts.kinds import Axes, Flat, Ragged
from shardax.layouts.placement import splits_of
from shardax.layouts.targets import current_layout, lies_on_host, parts_of
from shardax.layouts.tree_moves import shard
from shardax.layouts.trees import flatten
from shardax.planning.entries import Entry
from shardax.planning.plans import Plan
from shardax.planning.porting.comparison import Comparison
from shardax.quant.formats import Format
from shardax.quant.packed import PackedArray
from shardax.sizing.report import Fit

_FACTS = ("shape", "dtype", "format", "layout")
_HEADER = ("path", "count", *_FACTS, "per device")


class _ArrayKind(NamedTuple):
    """What arrays have in common that share a row."""

    shape: tuple[int, ...]
    dtype: object
    format: Format | None
    layout: object
    on_host: bool


def show(value: object) -> Figure:
    """Returns a table or a picture of a checkpoint, view, plan, layout, packed weight, report or any tree.

    Rows that differ only in their layer are folded into one, and no weight is read. Print the result, or let
    Jupyter show it.
    """
    if isinstance(value, (str, os.PathLike)):
        raise ConfigError(f"Expected an open checkpoint or a tree, but got {value!r}. Pass sx.open(source).")
    if isinstance(value, Checkpoint):
        return checkpoint_table(value)
    if isinstance(value, View):
        return view_table(value)
    if isinstance(value, Plan):
        return _plan_table(value)
    if isinstance(value, Comparison):
        return _comparison_table(value)
    if isinstance(value, (Entry, FlatArray)):
        return pictures.shards(value)
    if isinstance(value, (Axes, Flat, Ragged)):
        return _layout_figure(value)
    if isinstance(value, PackedArray):
        return _packed_table(value)
    if isinstance(value, Quality):
        return quality_chart(value)
    if isinstance(value, Fit):
        return fit_chart(value)
    if isinstance(value, Stats):
        return stats_table(value)
    if isinstance(value, Differences):
        return differences_table(value)
    if isinstance(value, History):
        return history_chart(value)
    return _tree_table(value)


def device_bytes(value: Tree) -> int:
    """Returns the bytes that each device holds of a leaf's value."""
    arrays = (part for part in parts_of(value).values() if hasattr(part, "dtype"))
    return sum(math.prod(placement_of(part).local_shape) * part.dtype.itemsize for part in arrays)


def _plan_table(plan: Plan) -> Figure:
    rows = []
    # The static table has a row for each group, and the explorer a cell for each entry.
    listed: list[Entry] = []
    values = []
    notes = []
    steps = []
    on_host = 0
    for entries in _alike_entries(plan):
        first = entries[0]
        value = first.target.abstract()
        (name,) = folded_names(entry.path for entry in entries)
        keys = ", ".join(folded_names(key for entry in entries for key in entry.keys))
        cells = _cells(name, len(entries), value, first.format)
        own_notes = _notes(first)
        own_steps = " ".join(first.steps)
        rows.append((*cells, own_notes, "" if keys == name else keys, own_steps))
        if lies_on_host(value):
            on_host += len(entries) * device_bytes(value)
        listed += entries
        values += [(value, first.format)] * len(entries)
        notes += [own_notes] * len(entries)
        steps += [own_steps] * len(entries)
    rows.sort(key=lambda row: sort_key(str(row[0])))

    title = (
        f"Plan for {plan.checkpoint.name}: {len(plan):,} parameters on {len(plan.device_bytes):,} device(s)"
    )
    footer = _plan_footer(plan, on_host)
    static = table(title, (*_HEADER, "notes", "stored as", "steps"), rows, footer)
    columns = [
        *_array_columns(values),
        Column("notes", notes),
        Column("stored as", list(map(_stored_as, listed))),
        Column("steps", steps),
    ]
    return explorer(static, [entry.path for entry in listed], columns, title=title, notes=footer)


def _alike_entries(plan: Plan) -> list[list[Entry]]:
    """Groups the entries that differ only in the indices in their names."""
    groups: dict[Hashable, list[Entry]] = {}
    for entry in plan.values():
        names = tuple(map(without_indices, (entry.path, *entry.keys[:1])))
        kind = (names, entry.target, entry.format, entry.lossy, entry.kept, entry.steps)
        groups.setdefault(kind, []).append(entry)
    return list(groups.values())


def _notes(entry: Entry) -> str:
    notes = [f"replicated along {axis}" for axis in entry.target.uncut]
    if entry.lossy:
        notes.append("lossy")
    if entry.kept:
        notes.append("kept")
    return ", ".join(notes)


def _plan_footer(plan: Plan, on_host: int) -> list[str]:
    held = in_units(max(plan.device_bytes))
    padding = in_units(max(plan.padding_bytes))
    footer = [f"Each device holds at most {held}, of which up to {padding} is padding."]
    if on_host:
        footer.append(f"Each also has {in_units(on_host)} on its host.")
    footer += [f"Ignored: {name}" for name in folded_names(plan.ignored)[:8]]
    footer += [f"Skipped: {name}" for name in folded_names(plan.skipped)[:8]]
    return footer


def _stored_as(entry: Entry) -> str:
    if len(entry.keys) > 1:
        return f"{entry.keys[0]} and {len(entry.keys) - 1} more"
    return "".join(key for key in entry.keys if key != entry.path)


def _array_columns(arrays: list[tuple[Tree, Format | None]]) -> list[Column]:
    """Returns the columns for pairs of a value and its format. Like arrays share one value, which is described once."""
    described: dict[int, list[Cell]] = {}
    rows = []
    for value, format in arrays:
        if id(value) not in described:
            described[id(value)] = [*_facts(value, format), device_bytes(value)]
        rows.append(described[id(value)])
    texts = [Column(name, [row[index] for row in rows]) for index, name in enumerate(_FACTS)]
    return [*texts, Column("per device", [row[-1] for row in rows], "bytes", "sum")]


def _comparison_table(comparison: Comparison) -> Figure:
    """Returns the modules around the first that differs."""
    modules = comparison.modules
    first = comparison.first
    if first is None:
        worst = max(modules, key=lambda module: module.error)
        title = f"All {len(modules)} modules agree within {comparison.tolerance:g}. The farthest:"
        shown = [worst]
        notes = []
    else:
        at = modules.index(first)
        title = f"{first.path} is the first of {len(modules)} modules to differ by more than {comparison.tolerance:g}"
        shown = list(modules[max(at - 3, 0) : at + 3])
        notes = ["The cause is in its weights or settings, or in the code just before it."]
    rows = []
    for module in shown:
        mark = "<- first" if module is first else ""
        rows.append((module.path, module.name, f"{module.error:.1e}", mark))
    return table(title, ("module", "in PyTorch", "relative error", ""), rows, notes)


def _tree_table(tree: Tree) -> Figure:
    leaves, _ = flatten(tree)
    examples: dict[_ArrayKind, Tree] = {}
    named = []
    for leaf in leaves:
        format = leaf.value.format if isinstance(leaf.value, PackedArray) else None
        kind = _ArrayKind(
            leaf.shape, leaf.dtype, format, current_layout(leaf.value), lies_on_host(leaf.value)
        )
        examples.setdefault(kind, leaf.value)
        named.append((leaf.path, kind))
    rows = []
    on_device = 0
    on_host = 0
    for name, count, kind in folded(named):
        rows.append(_cells(name, count, examples[kind], kind.format))
        nbytes = count * device_bytes(examples[kind])
        if kind.on_host:
            on_host += nbytes
        else:
            on_device += nbytes
    title = f"{type(tree).__name__}: {len(leaves):,} arrays, {in_units(on_device)} on each device"
    if on_host:
        title += f", and {in_units(on_host)} on its host"
    columns = _array_columns([(examples[kind], kind.format) for _, kind in named])
    return explorer(table(title, _HEADER, rows), [path for path, _ in named], columns, title=title)


def _cells(name: str, count: int, value: Tree, format: Format | None) -> tuple[object, ...]:
    """Returns the row under `_HEADER` for `count` arrays like `value`."""
    return name, count if count > 1 else "", *_facts(value, format), in_units(count * device_bytes(value))


def _facts(value: Tree, format: Format | None) -> tuple[str, str, str, str]:
    """Returns the cells under `_FACTS`."""
    shape = list(getattr(value, "shape", ()))
    dtype = getattr(value, "dtype", type(value).__name__)
    layout = _layout_text(value)
    if lies_on_host(value):
        layout = f"{layout} on host".strip()
    return str(shape), str(dtype), str(format or ""), layout


def _layout_text(value: Tree) -> str:
    flat, sharding = current_layout(value)
    if flat:
        return str(flat)
    spec = getattr(sharding, "spec", None)
    if spec is None:
        return ""
    return str(spec) if any(spec) else "replicated"


def _packed_table(weight: PackedArray) -> Figure:
    rows = [
        (name, list(part.shape), part.dtype, in_units(math.prod(part.shape) * part.dtype.itemsize))
        for name, part in weight.parts().items()
    ]
    bits = 8 * weight.nbytes / max(weight.size, 1)
    return table(repr(weight), ("part", "shape", "dtype", "size"), rows, [f"{bits:.2f} bits for each value"])


def _layout_figure(layout: Axes | Flat | Ragged) -> Figure:
    """Returns a table of named axes, or a picture of a flat layout on a small example, as a layout has no shape."""
    axes = layout if isinstance(layout, Axes) else layout.within
    if isinstance(axes, Axes):
        rows = [(name, ", ".join(mesh_axes)) for name, mesh_axes in axes.mapping]
        return table(repr(layout), ("parameter axis", "mesh axes"), rows)
    assert not isinstance(layout, Axes)
    splits = splits_of(axes or PartitionSpec(), layout.keep + 2)
    mesh_sizes = {axis: 2 for names in splits for axis in names}
    mesh_sizes |= dict.fromkeys(layout.axes, 1)
    mesh_sizes[layout.axes[0]] = len(layout.units) if isinstance(layout, Ragged) else 4
    tile = (1,) * (len(splits) - 2) + (5, 7)
    shape = []
    for size, names in zip(tile, splits, strict=True):
        shape.append(size * math.prod(mesh_sizes[axis] for axis in names))
    mesh = AbstractMesh(tuple(mesh_sizes.values()), tuple(mesh_sizes))
    example = shard(jax.ShapeDtypeStruct(tuple(shape), np.float32), layout, mesh=mesh)
    return Figure(repr(layout), pictures.shards(example).html)
