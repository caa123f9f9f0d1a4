"""Taking records from a live tree in flat shards, and loading them into one."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import jax
from flax import nnx

from shardax import distributed
from shardax.aliases import Tree
from shardax.errors import LayoutError, RecordError, ShardaxError, raise_all
from shardax.io.formats.leaf_info import describe
from shardax.io.formats.records.record import Record, check_rank, disagreement, listed
from shardax.layouts import buffers
from shardax.layouts.flat_array import FlatArray, LeafValue, as_flat
from shardax.layouts.kinds import Flat
from shardax.layouts.reshard import move
from shardax.layouts.trees import Leaf, flatten
from shardax.state.replicated_records import expected_of, fields_of, is_replicated, value_from, values_of
from shardax.state.stored_tree import strings_of

State = TypeVar("State")

_Records: TypeAlias = dict[tuple[str, int], Record]  # by path and rank


class _LiveRecord(Record):
    """A record of a device's own shard. Flattening a shard copies it, so that is put off until `values` is read."""

    @property
    def values(self) -> Any:
        with jax.set_mesh(None):
            return self._shard if len(self._shard.shape) == 1 else self._shard.reshape(-1)

    @values.setter
    def values(self, shard: Any) -> None:
        self._shard: Any
        object.__setattr__(self, "_shard", shard)


def take(tree: Tree, rank: int, *, save_id: str, trainable: nnx.filterlib.Filter = None) -> list[Record]:
    """Returns one rank's record of each leaf of `tree`. No parameter or moment is sent or copied.

    Step counts, injected hyperparameters, PRNG keys and statistics are the same on all ranks, so each rank's
    record has all of their values.

    Args:
        tree: A tree whose parameters have a plain `sx.Flat` layout.
        rank: The position along the layout's mesh axes. It must belong to this process.
        save_id: A name for this save, such as the run and step, that all its ranks use.
        trainable: An NNX filter for which parameters are trainable, as for `sx.save`.
    """
    strings = strings_of(tree)
    if strings:
        raise RecordError(f"{strings[0]} is a string, which no record holds. Leave it out, or use sx.save.")
    leaves = flatten(tree)[0]
    records: list[Record] = []
    for _, array, fields in _recorded(leaves, trainable):
        check_rank(rank, fields["world"], fields["path"])
        shards = _shards(array)
        holder = next((held for held in shards if array.placement.shard_id(held)[-1] == rank), None)
        if holder is None:
            raise RecordError(
                f"Rank {rank} of {fields['path']} is in another process. Take its records there."
            )
        records.append(_LiveRecord(**fields, rank=rank, save_id=save_id, values=shards[holder]))
    for leaf in filter(is_replicated, leaves):
        if not records:
            raise RecordError("The tree has no flat parameter, so it has no ranks. Use sx.save.")
        shared: dict[str, Any] = {"rank": rank, "world": records[0].world, "save_id": save_id}
        records.append(Record(**fields_of(leaf), **shared, values=values_of(leaf)))
    return records


def load(
    tree: State,
    records: Iterable[Record],
    *,
    rank: int | None = None,
    trainable: nnx.filterlib.Filter = None,
    partial: bool = False,
) -> State:
    """Returns a new tree that holds the records' values, bit for bit.

    Identity, shape, rank, world, dtype and trainability must all match, and are checked before any
    values are read.

    Args:
        tree: A real tree, as for `take`.
        records: One for each leaf, and each rank of this process.
        rank: Load only this rank, and leave the shards of the others as they are.
        trainable: An NNX filter for which parameters are trainable, as for `take`.
        partial: Whether a step count, a PRNG key or the like may have no record, and stay as it is in `tree`.
    """
    leaves, rebuild = flatten(tree)
    arrays = (as_flat(leaf.value) for leaf in leaves)
    placements = [array.placement for array in arrays if isinstance(array, FlatArray)]
    # A loop over single ranks need not take equally many turns in every process.
    mesh = placements[0].mesh if placements and rank is None else None
    with distributed.together_if_met(mesh):
        return rebuild(_loaded(leaves, records, rank, trainable, partial))


def _loaded(
    leaves: list[Leaf],
    records: Iterable[Record],
    rank: int | None,
    trainable: nnx.filterlib.Filter,
    partial: bool,
) -> list[LeafValue]:
    """Returns each leaf's new value, once all records have been checked."""
    by_key = _by_path_and_rank(records)
    save_ids = {record.save_id for record in by_key.values()}
    distributed.agree(repr(save_ids), "the save that their records are of")

    problems: list[ShardaxError] = []
    sharded: dict[int, dict[int, Record]] = {}
    used: set[tuple[str, int]] = set()
    for index, array, fields in _recorded(leaves, trainable):
        sharded[index] = _matched(array, fields, by_key, rank, problems)
        used.update((record.path, record.rank) for record in sharded[index].values())
    loaded_ranks = sorted({loaded_rank for _, loaded_rank in used})

    replicated: dict[int, Record] = {}
    for index, leaf in enumerate(leaves):
        if not is_replicated(leaf):
            continue
        keys = [
            (leaf.path, loaded_rank) for loaded_rank in loaded_ranks if (leaf.path, loaded_rank) in by_key
        ]
        used.update(keys)
        if keys:
            record = by_key[keys[0]]
            replicated[index] = record
            if error := disagreement(record, expected_of(record, leaf), "the live tree"):
                problems.append(error)
        elif loaded_ranks and not partial:
            message = (
                f"{leaf.path} has no record. To keep the value that it has in the tree, pass partial=True."
            )
            problems.append(RecordError(message))
    raise_all(problems)
    _check_all_used(by_key, used)

    values = [leaf.value for leaf in leaves]
    for index, record in replicated.items():
        values[index] = value_from(record, leaves[index])
    for index, by_device in sharded.items():
        values[index] = _with_records(as_flat(values[index]), by_device)
    return values


def _by_path_and_rank(records: Iterable[Record]) -> _Records:
    """Indexes the records, and raises unless they are distinct and of one save."""
    by_key: _Records = {}
    for record in listed(records):
        first = next(iter(by_key.values()), record)
        if error := disagreement(record, {"save_id": first.save_id}, f"that of {first.path}"):
            raise error
        if by_key.setdefault((record.path, record.rank), record) is not record:
            raise RecordError(f"Rank {record.rank} has two records of {record.path}. Remove the copy.")
    return by_key


def _check_all_used(by_key: _Records, used: set[tuple[str, int]]) -> None:
    problems = [
        RecordError(f"Rank {rank}'s record of {path} belongs to no parameter or rank that is being loaded.")
        for path, rank in by_key
        if (path, rank) not in used
    ]
    raise_all(problems)


def _with_records(array: FlatArray, by_device: dict[int, Record]) -> FlatArray:
    """Returns `array` with the values of a record on some devices, which are given by their place in the mesh."""
    placement = array.placement
    shards = _shards(array)
    for holder, record in by_device.items():
        values = record.to(placement.devices[holder]).values
        with jax.set_mesh(None):
            if record.device is not None:  # or donating the tree would delete the record's values
                values = values.copy()
            shards[holder] = buffers.put_on_rank(values.reshape(placement.local_shape), placement, holder)
    return FlatArray(buffers.global_buffer(shards, placement, array.dtype), placement)


def _recorded(
    leaves: list[Leaf], trainable: nnx.filterlib.Filter
) -> Iterator[tuple[int, FlatArray, dict[str, Any]]]:
    """Yields the index of each leaf that is cut among the ranks, its array, and the fields that all of them share."""
    for index, (leaf, description) in enumerate(zip(leaves, describe(leaves, trainable), strict=True)):
        if is_replicated(leaf):
            continue
        array = as_flat(leaf.value)
        layout = array.placement.flat if isinstance(array, FlatArray) else None
        is_plain = isinstance(layout, Flat) and not layout.keep and not layout.within
        if not is_plain or not isinstance(array.buffer, jax.Array):
            raise LayoutError(
                f"{leaf.path} must be a real dense array in a plain Flat layout to have records, but its "
                f"flat layout is {layout}. Move it with sx.shard, leave it out, or use sx.save."
            )
        fields = {
            "path": leaf.path,
            "aliases": leaf.aliases,
            "shape": description.shape,
            "world": array.placement.world,
            "dtype": array.dtype,
            "trainable": bool(description.trainable),
            "replicated": False,
        }
        yield index, array, fields


def _matched(
    array: FlatArray,
    fields: dict[str, Any],
    by_key: _Records,
    only: int | None,
    problems: list[ShardaxError],
) -> dict[int, Record]:
    """Returns the record for each of this process's devices, by its place in the mesh."""
    path = fields["path"]
    placement = array.placement
    ranks = {holder: placement.shard_id(holder)[-1] for holder in placement.local_ranks()}
    if only is not None:
        check_rank(only, placement.world, path)
        ranks = {holder: rank for holder, rank in ranks.items() if rank == only}
    matches = {holder: by_key[path, rank] for holder, rank in ranks.items() if (path, rank) in by_key}
    errors = (disagreement(record, fields, "the live parameter") for record in matches.values())
    error = next(filter(None, errors), None)
    missing = sorted({rank for holder, rank in ranks.items() if holder not in matches})
    if error is not None:
        problems.append(error)
    elif missing:
        others = sorted(rank for name, rank in by_key if name == path)
        problems.append(
            RecordError(
                f"{path} needs the records of ranks {missing}, but got those of {others}. "
                "To load a single rank, pass `rank=`."
            )
        )
    return matches


def _shards(array: FlatArray) -> dict[int, jax.Array]:
    return buffers.shards_by_rank(move(array, array.placement), array.placement)
