"""`show`: the table of a checkpoint, view, plan, layout, packed weight or tree."""

import math
import os
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from shardax.calibration.quality import Quality
from shardax.display import pictures
from shardax.display.checkpoint_tables import checkpoint_table, view_table
from shardax.display.explorer import Cell, Column, explorer
from shardax.display.figure import Figure, in_units, table
from shardax.display.fit_chart import fit_chart
from shardax.display.history_chart import history_chart
from shardax.display.name_groups import folded, sort_key, without_indices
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
from shardax.quant.packed import PackedArray
from shardax.sizing.report import Fit


def show(value: Any) -> Figure:
    """Returns a short account of a checkpoint, view, plan, layout, packed weight, report or any tree, with layers
    folded.

    It reads no weights. Print it, or let Jupyter show it.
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


def device_bytes(value: Any) -> int:
    """Returns the bytes that each device holds of a leaf's value."""
    arrays = (part for part in parts_of(value).values() if hasattr(part, "dtype"))
    return sum(math.prod(placement_of(part).local_shape) * part.dtype.itemsize for part in arrays)


def _plan_table(plan: Plan) -> Figure:
    groups: dict[Any, list[Entry]] = {}
    for entry in plan.values():
        names = tuple(map(without_indices, (entry.path, *entry.keys[:1])))
        groups.setdefault(
            (names, entry.target, entry.format, entry.lossy, entry.kept, entry.steps), []
        ).append(entry)
    rows = []
    each_entry = []
    on_host = 0
    for (_, target, format, lossy, kept, steps), entries in groups.items():
        ((name, count, _),) = folded((entry.path, None) for entry in entries)
        keys = ", ".join(key for key, _, _ in folded((key, None) for entry in entries for key in entry.keys))
        notes = [*(f"replicated along {axis}" for axis in target.uncut), *["lossy"] * lossy, *["kept"] * kept]
        value = target.abstract()
        cells = _cells(name, count, value, format)
        on_host += count * device_bytes(value) * lies_on_host(value)
        rows.append((*cells, ", ".join(notes), "" if keys == name else keys, " ".join(steps)))
        each_entry += [(entry, value, format, ", ".join(notes), " ".join(steps)) for entry in entries]
    rows.sort(key=lambda row: sort_key(str(row[0])))
    held = plan.device_bytes
    padding = plan.padding_bytes
    title = f"Plan for {plan.checkpoint.name}: {len(plan):,} parameters on {len(held):,} device(s)"
    footer = [
        f"Each device holds at most {in_units(max(held))}, of which up to {in_units(max(padding))} is padding."
    ]
    footer += [f"Each also has {in_units(on_host)} on its host."] if on_host else []
    footer += [f"Ignored: {name}" for name, _, _ in folded((key, None) for key in plan.ignored)[:8]]
    footer += [f"Skipped: {name}" for name, _, _ in folded((key, None) for key in plan.skipped)[:8]]
    static = table(title, (*_HEADER, "notes", "stored as", "steps"), rows, footer)
    columns = [
        *_array_columns([(value, format) for _, value, format, _, _ in each_entry]),
        Column("notes", [notes for *_, notes, _ in each_entry]),
        Column("stored as", [_stored_as(entry) for entry, *_ in each_entry]),
        Column("steps", [steps for *_, steps in each_entry]),
    ]
    return explorer(static, [entry.path for entry, *_ in each_entry], columns, title=title, notes=footer)


def _stored_as(entry: Entry) -> str:
    if len(entry.keys) > 1:
        return f"{entry.keys[0]} and {len(entry.keys) - 1} more"
    return "".join(key for key in entry.keys if key != entry.path)


def _array_columns(arrays: list[tuple[Any, Any]]) -> list[Column]:
    """Returns the columns for pairs of a value and its format. Like arrays share one value, which is described once."""
    distinct = {id(value): (value, format) for value, format in arrays}
    cells: dict[int, list[Cell]] = {
        key: [*map(str, _cells("", 1, *pair)[2:6]), device_bytes(pair[0])] for key, pair in distinct.items()
    }
    rows = [cells[id(value)] for value, _ in arrays]
    texts = [Column(name, [row[at] for row in rows]) for at, name in enumerate(_HEADER[2:6])]
    return [*texts, Column("per device", [row[-1] for row in rows], "bytes", "sum")]


def _comparison_table(comparison: Comparison) -> Figure:
    """Returns the modules around the first that differs."""
    modules = comparison.modules
    first = comparison.first
    if first is None:
        worst = max(modules, key=lambda module: module.error)
        title = f"All {len(modules)} modules agree within {comparison.tolerance:g}. The farthest:"
        shown = [worst]
    else:
        at = modules.index(first)
        title = f"{first.path} is the first of {len(modules)} modules to differ by more than {comparison.tolerance:g}"
        shown = list(modules[max(at - 3, 0) : at + 3])
    rows = [(m.path, m.name, f"{m.error:.1e}", "<- first" * (m is first)) for m in shown]
    notes = ["The cause is in its weights or settings, or in the code just before it."] * (first is not None)
    return table(title, ("module", "in PyTorch", "relative error", ""), rows, notes)


def _tree_table(tree: Any) -> Figure:
    leaves = flatten(tree)[0]
    examples: dict[Any, Any] = {}
    named = []
    for leaf in leaves:
        format = leaf.value.format if isinstance(leaf.value, PackedArray) else None
        kind = (leaf.shape, leaf.dtype, format, current_layout(leaf.value), lies_on_host(leaf.value))
        examples.setdefault(kind, leaf.value)
        named.append((leaf.path, kind))
    groups = folded(named)
    rows = [_cells(name, count, examples[kind], kind[2]) for name, count, kind in groups]
    total, on_host = (
        sum(count * device_bytes(examples[kind]) for _, count, kind in groups if kind[-1] == host)
        for host in (False, True)
    )
    title = f"{type(tree).__name__}: {len(leaves):,} arrays, {in_units(total)} on each device"
    title += f", and {in_units(on_host)} on its host" if on_host else ""
    columns = _array_columns([(examples[kind], kind[2]) for _, kind in named])
    return explorer(table(title, _HEADER, rows), [path for path, _ in named], columns, title=title)


_HEADER = ("path", "count", "shape", "dtype", "format", "layout", "per device")


def _cells(name: str, count: int, value: Any, format: Any) -> tuple[object, ...]:
    flat, sharding = current_layout(value)
    spec = getattr(sharding, "spec", None)
    layout = flat or ("" if spec is None else spec if any(spec) else "replicated")
    shape = list(getattr(value, "shape", ()))
    dtype = getattr(value, "dtype", type(value).__name__)
    return (
        name,
        count if count > 1 else "",
        shape,
        dtype,
        format or "",
        f"{layout} on host".strip() if lies_on_host(value) else layout,
        in_units(count * device_bytes(value)),
    )


def _packed_table(weight: PackedArray) -> Figure:
    rows = [
        (name, list(part.shape), part.dtype, in_units(math.prod(part.shape) * part.dtype.itemsize))
        for name, part in weight.parts().items()
    ]
    bits = 8 * weight.nbytes / max(weight.size, 1)
    return table(repr(weight), ("part", "shape", "dtype", "size"), rows, [f"{bits:.2f} bits for each value"])


def _layout_figure(layout: Axes | Flat | Ragged) -> Figure:
    """A layout knows no shape, so it is shown on a small example."""
    if isinstance(layout, Axes) or isinstance(layout.within, Axes):
        axes = layout if isinstance(layout, Axes) else layout.within
        assert isinstance(axes, Axes)
        rows = [(name, ", ".join(over)) for name, over in axes.mapping]
        return table(repr(layout), ("parameter axis", "mesh axes"), rows)
    splits = splits_of(layout.within or PartitionSpec(), layout.keep + 2)
    world = len(layout.units) if isinstance(layout, Ragged) else 4
    sizes = (
        {axis: 2 for axes in splits for axis in axes}
        | dict.fromkeys(layout.axes, 1)
        | {layout.axes[0]: world}
    )
    base = (*(1,) * (len(splits) - 2), 5, 7)
    shape = tuple(
        size * math.prod(sizes[axis] for axis in axes) for size, axes in zip(base, splits, strict=True)
    )
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    example = shard(jax.ShapeDtypeStruct(shape, np.float32), layout, mesh=mesh)
    return Figure(repr(layout), pictures.shards(example).html)
