"""Converting a checkpoint's entries to another dtype or format, with no model to load them into."""

import dataclasses
from collections.abc import Mapping, Sequence

from jax.typing import DTypeLike

from shardax.dtypes import float_dtype, is_float
from shardax.errors import CheckpointError, ConfigError, QuantizationError, raise_all
from shardax.io.transfer.loader import check_constants
from shardax.io.transfer.requantize import dequantized, quantized
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import View
from shardax.layouts.globs import Globs
from shardax.nn.selection import ALL_LAYERS, Formats, hidden_globs, picked_by
from shardax.planning.carried import check_all_read
from shardax.planning.key_globs import globs_of, matching_keys
from shardax.planning.stored_forms import keeps_dtype
from shardax.quant.formats import Format


def converted(
    source: Checkpoint, dtype: DTypeLike | None, formats: Formats | None, dequantize: bool = False
) -> dict[str, View]:
    """Returns the lazy entries, with floats cast to `dtype` and the `<module>.weight` matrices in their `formats`."""
    dtype = float_dtype(dtype)
    table = _format_table(formats)
    matrices = _matrix_names(source, table)
    views = {}
    for key, view in source.items():
        check_constants(view)
        names = matrices.get(key, ())
        format = table.get(names)
        is_listed = table.index(names) is not None  # with the format None, it asks for a dense weight
        if format is not None:
            view = quantized(view, format, -1, key)
        elif view.format is not None and (dequantize or is_listed):
            view = dequantized(view if dtype is None else view.astype(dtype))  # rounded once
        if dtype is not None and is_float(view.dtype) and (view.format or not keeps_dtype(key, source)):
            view = view.astype(dtype)
        views[key] = view
    return views


def _format_table(formats: Formats | None) -> Globs[Format | None]:
    if formats is None:
        formats = {}
    elif not isinstance(formats, Mapping):
        formats = {"*": formats}
    return Globs({"**" if glob == ALL_LAYERS else glob: format for glob, format in formats.items()})


def _matrix_names(source: Checkpoint, table: Globs[Format | None]) -> dict[str, tuple[str, ...]]:
    """Returns the names by which a glob may match each matrix, by key. Raises if a glob of `table` matches none."""
    weights = [key for key, view in source.items() if key.endswith(".weight") and _is_matrix(view)]
    matrices: dict[str, tuple[str, ...]] = {key: (key, key.removesuffix(".weight")) for key in weights}
    if _unmatched(table, matrices):  # the table may have been written for a built-in model's paths
        matrices = {key: (*names, *_paths(key)) for key, names in matrices.items()}
    if unmatched := _unmatched(table, matrices):
        raise QuantizationError(f"{unmatched} match no `<module>.weight` matrix of {source.name}.")
    raise_all(hidden_globs(table, {glob: picked_by(glob, matrices) for glob in table.globs}))
    return matrices


def without(source: Checkpoint, ignore: str | Sequence[str]) -> Checkpoint:
    """Returns `source` without the tensors, unread arrays and scalars that a user's `ignore` matches."""
    if not globs_of(ignore):
        return source
    scalars = source.scalars
    ignored = set(matching_keys([*source, *source.unread, *scalars], ignore, "ignore", source.name))
    kept = source._with_views({key: view for key, view in source.items() if key not in ignored})
    if not kept:
        raise CheckpointError(f"Nothing of {source.name} is left.")
    kept._extras = dataclasses.replace(
        source._extras,
        unread={key: kind for key, kind in source.unread.items() if key not in ignored},
        read_scalars=lambda: {key: value for key, value in scalars.items() if key not in ignored},
    )
    return kept


def check_whole(source: Checkpoint, ranks: int | None) -> None:
    """Raises unless a conversion gets all of `source`. `ranks` is how many the user says have written it."""
    check_all_read(source, source.unread)
    found = source._extras.ranks
    if found is None and ranks is not None:
        raise ConfigError(f"{source.name} does not need the number of ranks that wrote it. Leave that out.")
    if found is not None and ranks is None:
        raise CheckpointError(
            f"Without a model, nothing shows that the tensors are whole. {source._extras.if_short} If they are all "
            f"there, say so with ranks={found}, which is --source-ranks {found} on the command line."
        )
    if found != ranks:
        raise CheckpointError(f"{source.name} has the files of {found} ranks, and not of {ranks!r}.")


def _unmatched(table: Globs[Format | None], matrices: Mapping[str, tuple[str, ...]]) -> list[str]:
    return [glob for glob in table.globs if not picked_by(glob, matrices)]


def _paths(key: str) -> tuple[str, str]:
    """Returns the paths that the weight's layer and the weight would have in a built-in model."""
    path = key.removesuffix(".weight").removeprefix("model.")
    leaf = "embedding" if "embed" in path else "kernel"
    return path, f"{path}.{leaf}"


def _is_matrix(view: View) -> bool:
    """Returns whether it is a matrix or a stack of them. A convolution's kernel has an axis of one, or four axes."""
    return is_float(view.dtype) and (view.ndim == 2 or (view.ndim == 3 and 1 not in view.shape[1:]))
