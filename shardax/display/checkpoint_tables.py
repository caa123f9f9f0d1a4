"""The tables of checkpoints and views. They need no JAX."""

import functools

from shardax.display.explorer import Column, explorer
from shardax.display.figure import Figure, in_units, table
from shardax.display.name_groups import folded
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import Tensor, View


def stored_bytes(view: View) -> int:
    return sum(tensor.nbytes for tensor in view.tensors)


def checkpoint_table(checkpoint: Checkpoint, fold: bool = True) -> Figure:
    entries = [
        (key, (view.shape, view.dtype, view.format, stored_bytes(view))) for key, view in checkpoint.items()
    ]
    groups = folded(entries) if fold else [(key, 1, facts) for key, facts in entries]
    rows = [
        (name, count if count > 1 else "", list(shape), dtype, format or "", in_units(count * nbytes))
        for name, count, (shape, dtype, format, nbytes) in groups
    ]
    views = set(checkpoint.values())  # tied entries are one view
    values = sum(view.size for view in views)
    total = sum(tensor.nbytes for tensor in {tensor for view in views for tensor in view.tensors})
    family = (checkpoint.config or {}).get("model_type")
    title = f"{checkpoint.name}: {len(checkpoint):,} entries, {values:,} values, {in_units(total)}"
    header = ("key", "count", "shape", "dtype", "format", "stored")
    title += f", {family}" if family else ""
    written = functools.cache(_written)
    columns = [
        Column("shape", [written(shape) for _, (shape, *_) in entries]),
        Column("dtype", [written(view.dtype) for view in checkpoint.values()]),
        Column("format", [written(view.format) for view in checkpoint.values()]),
        Column("stored", [nbytes for _, (*_, nbytes) in entries], "bytes", "sum"),
    ]
    return explorer(table(title, header, rows, whole=not fold), list(checkpoint), columns, title=title)


def _written(fact: object) -> str:
    return "" if fact is None else str(list(fact) if isinstance(fact, tuple) else fact)


def view_table(view: View) -> Figure:
    tensors = view.tensors
    if len(tensors) > 8:
        groups = folded((tensor.key, (tensor.shape, tensor.dtype)) for tensor in tensors)
        rows: list[tuple[object, ...]] = [
            (name, count, list(shape), dtype, "", "") for name, count, (shape, dtype) in groups
        ]
    else:
        rows = [(t.key, "", list(t.shape), t.dtype, *_place(t)) for t in tensors]
    title = f"View {view.dtype}{list(view.shape)}" + (f", {view.format}" if view.format else "")
    notes = ["A step rounds the stored values."] if view.lossy else []
    notes.append("sx.display.heat_map and sx.stats show its values.")
    return table(title, ("stored tensor", "count", "shape", "dtype", "file", "bytes"), rows, notes)


def _place(tensor: Tensor) -> tuple[str, str]:
    span = tensor.byte_range
    return (tensor.file or "").rpartition("/")[2], f"{span[0]}..{span[1]}" if span else ""
