"""`sx.quantize` with calibration: from the choice of formats to a tree of packed weights in their layouts."""

import collections
import dataclasses
import logging
import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from shardax.aliases import Tree
from shardax.api.packed_trees import abstract_weight, packed_into, packed_targets
from shardax.calibration.calibrate import calibrated
from shardax.calibration.costs import costs_of
from shardax.calibration.forward import Run
from shardax.calibration.mixing import Candidates
from shardax.calibration.rows import SELF, Rows, decoder_rows, host_rows, written_by
from shardax.calibration.subject import Subject, ready
from shardax.errors import QuantizationError, ShardaxError, raise_all
from shardax.io.transfer import loader
from shardax.io.transfer.progress import Progress, Report, reporter
from shardax.layouts.ambient_mesh import is_tracing, without_mesh
from shardax.layouts.targets import is_abstract
from shardax.layouts.tree_moves import place
from shardax.layouts.trees import Leaf, flatten
from shardax.models.decoder import Decoder
from shardax.models.source_form import needing_one_format
from shardax.nn.matrices import Matrix
from shardax.nn.selection import Chosen, MixedFormats, matched
from shardax.nn.stock_layers import bind_packed
from shardax.planning.plans import Plan
from shardax.quant.formats import Affine, Format
from shardax.quant.mixed import Mixed
from shardax.quant.packed import PackedArray

logger = logging.getLogger("shardax")

_TRIAL_SHARE = 4  # one in so many batches serves the trial of a `Mixed`
_PRICED_BATCHES = 2
_FOR_WRITING = Affine(4, 32)  # of a model that writes its own text, and does not fit dense


class LazyModel(NamedTuple):
    """A model that is never held whole.

    Attributes:
        read: Loads the leaf of an index.
        writer: Loads a form of the model that fits the devices, to write calibration text with.
    """

    read: Callable[[int], Tree]
    writer: Callable[[], Decoder]


def lazy_model_of(plan: Plan, make_plan: Callable[..., Plan]) -> LazyModel:
    """Returns the dense model of `plan`. `make_plan(quantize=...)` gives the same plan in another format."""
    leaves, _ = flatten(plan.abstract())
    entries = [plan[leaf.path] for leaf in leaves]

    def read(index: int) -> Tree:
        (value,) = loader.load([entries[index]._load_request()])
        return value

    def writer() -> Decoder:
        memory_stats = jax.local_devices()[0].memory_stats() or {}
        if 2 * max(plan.device_bytes) <= memory_stats.get("bytes_limit", math.inf):
            return plan.load()
        return make_plan(quantize=_FOR_WRITING).load()

    return LazyModel(read, writer)


def quantize_calibrated(
    tree: Tree,
    formats: MixedFormats,
    rows: Rows,
    run: Run | None,
    progress: Progress,
    source: LazyModel | None = None,
) -> Tree:
    """Does the work of `sx.quantize` with calibration. With a `source`, `tree` holds only shapes."""
    leaves, rebuild = flatten(tree)
    if is_tracing() or (source is None and any(is_abstract(leaf.value) for leaf in leaves)):
        raise QuantizationError(
            "Calibration runs the model, so it needs real weights, and cannot be under `jit`."
        )
    entries = _to_quantize(tree, leaves, formats)
    readings = {index: matrix for index, (_, matrix) in entries.items()}
    if isinstance(rows, str) and rows == SELF and isinstance(tree, Decoder):
        rows = written_by(tree if source is None else source.writer())
    if isinstance(tree, Decoder) and run is None:
        rows = decoder_rows(rows, tree)
    subject = Subject(tree, host_rows(rows, tree), run, readings, None if source is None else source.read)
    fixed = {index: format for index, (format, _) in entries.items() if isinstance(format, Format)}
    mixed = {index: format for index, (format, _) in entries.items() if isinstance(format, Mixed)}
    if progress is None:
        progress = sys.stderr.isatty()
    total = sum(_dense_bytes(leaves[index]) for index in entries)
    with without_mesh():
        if mixed:
            with reporter(progress, total, "Choosing formats") as report:
                fixed |= _mixed_formats(tree, subject, fixed, mixed, report)
        with reporter(progress, total, "Calibrating") as report:
            packed = dict(_packed_weights(subject, subject.batches, fixed, report, with_drift=True))
        values = [packed[index] if index in packed else subject.read(index) for index in range(len(leaves))]
    return bind_packed(rebuild(values))


def _to_quantize(
    tree: Tree, leaves: Sequence[Leaf], formats: MixedFormats
) -> dict[int, tuple[Format | Mixed, Matrix]]:
    """Returns the format and the matrix of each leaf that is to be packed, by index. Raises what it can foresee."""
    problems: list[ShardaxError] = []
    entries = {}
    certain = {}
    for index, found in enumerate(matched(tree, leaves, formats, problems)):
        if found is None:
            continue
        format, matrix = found
        if _is_done(leaves[index], format):
            continue
        entries[index] = (format, matrix)
        if isinstance(format, Format) and not matrix.is_guess:
            certain[index] = Chosen(format, matrix)
    packed_targets(leaves, certain, problems)
    raise_all(problems)
    return entries


def _is_done(leaf: Leaf, format: Format | Mixed) -> bool:
    """Returns whether the weight is packed already as it is asked to be. `Mixed` keeps any packed weight."""
    return isinstance(leaf.value, PackedArray) and (isinstance(format, Mixed) or leaf.value.format == format)


def _packed_weights(
    subject: Subject,
    batches: Sequence[Sequence[jax.Array]],
    formats: Mapping[int, Format],
    report: Report,
    with_drift: bool,
) -> Iterator[tuple[int, PackedArray]]:
    """Yields each leaf's index and its packed weight, in its layout."""
    leaves = subject.forward.leaves
    chosen = {index: Chosen(format, subject.forward.readings[index]) for index, format in formats.items()}
    problems: list[ShardaxError] = []
    targets = packed_targets(leaves, chosen, problems)
    raise_all(problems)

    def nearest(index: int, placed: bool) -> PackedArray:
        """Returns the leaf rounded to nearest, in its layout if it is to be `placed`."""
        logger.info("%s is rounded to nearest where the model does not multiply by it", leaves[index].path)
        value = subject.read(index) if placed else subject.load(index)
        leaf = dataclasses.replace(leaves[index], value=value)
        return packed_into(leaf, chosen[index], targets[index] if placed else None)

    def finished(index: int) -> PackedArray:
        """Returns the leaf from its calibrated pieces. Matrices of a stack that have none are rounded to nearest."""
        leaf_pieces = pieces.pop(index, {})
        if not leaf_pieces:
            return nearest(index, placed=True)
        like = abstract_weight(leaves[index], chosen[index])
        calibrated_count = sum(len(parts["words"]) for parts in leaf_pieces.values())
        is_whole = calibrated_count == math.prod(like.shape[:-2])
        rest = None if is_whole else nearest(index, placed=False)
        weight = like.with_parts(_stacked(leaf_pieces, like, rest), None)
        target = targets[index]
        return weight if target is None else place(weight, target)

    pieces: dict[int, dict[int, dict[str, jax.Array]]] = collections.defaultdict(dict)
    waiting = collections.Counter(
        matrices.leaf for stage in subject.forward.stages() for matrices in stage.matrices
    )
    unwatched = [index for index in formats if index not in waiting]
    done = 0
    for matrices, parts in calibrated(subject, batches, formats, with_drift):
        leaf = leaves[matrices.leaf]
        pieces[matrices.leaf][matrices.first] = parts
        waiting[matrices.leaf] -= 1
        if not waiting[matrices.leaf]:
            yield matrices.leaf, finished(matrices.leaf)
        done += matrices.count * matrices.inputs * matrices.outputs * leaf.dtype.itemsize
        report(done, leaf.path)
    for index in unwatched:
        yield index, finished(index)
        done += _dense_bytes(leaves[index])
        report(done, leaves[index].path)


def _stacked(
    pieces: Mapping[int, Mapping[str, jax.Array]], like: PackedArray, rest: PackedArray | None
) -> dict[str, jax.Array]:
    """Returns the parts of `like` from `pieces` of its stack, by their first index, and from `rest` between those."""
    parts = {}
    for name, shaped in like.parts().items():
        by_first = {first: piece[name] for first, piece in sorted(pieces.items())}
        if rest is None:
            stack = jnp.concatenate(list(by_first.values()))
        else:
            stack = rest.parts()[name].reshape(-1, *shaped.shape[-2:])
            for first, piece in by_first.items():
                stack = jax.lax.dynamic_update_slice_in_dim(stack, piece, first, 0)
        parts[name] = stack.reshape(shaped.shape)
    return parts


def _mixed_formats(
    tree: Tree, subject: Subject, fixed: Mapping[int, Format], mixed: Mapping[int, Mixed], report: Report
) -> dict[int, Format]:
    """Returns the format that each `Mixed` gives each of its leaves."""
    leaves = subject.forward.leaves
    choices = []
    for target in dict.fromkeys(mixed.values()):
        indices = [index for index in mixed if mixed[index] == target]
        choices.append(Candidates(subject, target, _format_groups(tree, leaves, indices, target)))
    trial = dict(fixed)
    for choice in choices:
        trial |= choice.trial
    batches = subject.batches[: max(1, len(subject.batches) // _TRIAL_SHARE)]
    # A weight that makes up for the others' errors would seem to cost more than it does.
    packed = dict(_packed_weights(subject, batches, trial, report, with_drift=False))
    costs = costs_of(subject, subject.batches[-_PRICED_BATCHES:], lambda index: ready(packed[index]))
    return {index: format for choice in choices for index, format in choice.formats(costs).items()}


def _format_groups(
    tree: Tree, leaves: Sequence[Leaf], indices: Collection[int], mixed: Mixed
) -> list[list[int]]:
    """Returns the leaves in sets that an export needs in one format."""
    keys = needing_one_format(tree, mixed.formats) if isinstance(tree, Decoder) else {}
    sets = collections.defaultdict(list)
    for index in indices:
        path = leaves[index].path
        sets[keys.get(path, path)].append(index)
    return list(sets.values())


def _dense_bytes(leaf: Leaf) -> int:
    return math.prod(leaf.shape) * leaf.dtype.itemsize
