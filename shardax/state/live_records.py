"""Taking records from a live tree in flat shards, and loading them into one."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import jax

from shardax import distributed
from shardax.errors import LayoutError, RecordError, ShardaxError, raise_all
from shardax.io.formats.leaf_info import describe
from shardax.io.formats.records.record import Record, check_rank, disagreement, listed
from shardax.layouts import buffers
from shardax.layouts.flat_array import FlatArray, as_flat
from shardax.layouts.kinds import Flat
from shardax.layouts.reshard import move
from shardax.layouts.trees import Leaf, flatten
from shardax.state.replicated_records import expected_of, fields_of, is_replicated, value_from, values_of
from shardax.state.stored_tree import strings_of

Tree = TypeVar("Tree")


class _LiveRecord(Record):
    """A record of a device's own shard. That may have rows, and flattening it copies, so it waits for a reader."""

    @property
    def values(self) -> Any:
        with jax.set_mesh(None):
            return self._shard if len(self._shard.shape) == 1 else self._shard.reshape(-1)

    @values.setter
    def values(self, shard: Any) -> None:
        self._shard: Any
        object.__setattr__(self, "_shard", shard)


def take(tree: Any, rank: int, *, save_id: str, trainable: Any = None) -> list[Record]:
    """Returns one rank's record of each leaf of `tree`. No parameter or moment is sent or copied.

    Step counts, injected hyperparameters, PRNG keys and statistics are the same on all ranks, so each rank's
    record has all of their values.

    Args:
        tree: Any tree whose parameters have a plain `sx.Flat` layout.
        rank: The position along the layout's mesh axes. It must belong to this process.
        save_id: A name for this save, such as the run and step, that all its ranks use.
        trainable: An NNX filter for which parameters are trainable, as for `sx.save`.
    """
    if strings := strings_of(tree):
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
    tree: Tree,
    records: Iterable[Record],
    *,
    rank: int | None = None,
    trainable: Any = None,
    partial: bool = False,
) -> Tree:
    """Returns a new tree that holds the records' values, bit for bit.

    Identity, shape, rank, world, dtype and trainability must all match, and are checked before any
    values are read.

    Args:
        tree: A real tree, as for `take`.
        records: One for each leaf, and each rank of this process.
        rank: Load only this rank, and leave the shards of the others as they are.
        trainable: As for `take`.
        partial: Whether a step count, a PRNG key or the like may have no record, and stay as it is in `tree`.
    """
    leaves, rebuild = flatten(tree)
    arrays = (as_flat(leaf.value) for leaf in leaves)
    placements = [array.placement for array in arrays if isinstance(array, FlatArray)]
    # A loop over single ranks need not take equally many turns in every process.
    with distributed.together_if_met(placements[0].mesh if placements and rank is None else None):
        return rebuild(_loaded(leaves, records, rank, trainable, partial))


def _loaded(
    leaves: list[Leaf], records: Iterable[Record], rank: int | None, trainable: Any, partial: bool
) -> list[Any]:
    given: dict[tuple[str, int], Record] = {}
    for record in listed(records):
        first = next(iter(given.values()), record)
        if error := disagreement(record, {"save_id": first.save_id}, f"that of {first.path}"):
            raise error
        if given.setdefault((record.path, record.rank), record) is not record:
            raise RecordError(f"Rank {record.rank} has two records of {record.path}. Remove the copy.")
    distributed.agree(
        repr({record.save_id for record in given.values()}), "the save that their records are of"
    )
    problems: list[ShardaxError] = []
    chosen: dict[int, dict[int, Record]] = {}
    for index, array, fields in _recorded(leaves, trainable):
        chosen[index] = _matched(array, fields, given, rank, problems)
    used = {(record.path, record.rank) for found in chosen.values() for record in found.values()}
    loaded_ranks = {held for _, held in used}
    replicas: dict[int, Record] = {}
    for index, leaf in enumerate(leaves):
        if not is_replicated(leaf):
            continue
        own = [given[leaf.path, held] for held in sorted(loaded_ranks) if (leaf.path, held) in given]
        used.update((record.path, record.rank) for record in own)
        if own and (error := disagreement(own[0], expected_of(own[0], leaf), "the live tree")):
            problems.append(error)
        elif own:
            replicas[index] = own[0]
        elif loaded_ranks and not partial:
            problems.append(
                RecordError(
                    f"{leaf.path} has no record. To keep the value that it has in the tree, pass partial=True."
                )
            )
    raise_all(problems)
    raise_all(
        [
            RecordError(
                f"Rank {held}'s record of {path} belongs to no parameter or rank that is being loaded."
            )
            for path, held in given
            if (path, held) not in used
        ]
    )
    values = [value_from(replicas[i], leaf) if i in replicas else leaf.value for i, leaf in enumerate(leaves)]
    for index, found in chosen.items():
        array = as_flat(values[index])
        placement = array.placement
        shards = _shards(array)
        for holder, record in found.items():
            loaded = record.to(placement.devices[holder]).values
            with jax.set_mesh(None):  # a copy, or donating the tree would take the record's values
                own = loaded if record.device is None else loaded.copy()
                shards[holder] = buffers.put_on_rank(own.reshape(placement.local_shape), placement, holder)
        values[index] = FlatArray(buffers.global_buffer(shards, placement, values[index].dtype), placement)
    return values


def _recorded(leaves: list[Leaf], trainable: Any) -> Iterator[tuple[int, FlatArray, dict[str, Any]]]:
    """Yields the index of each leaf that is cut among the ranks, its array, and the fields that all of them share."""
    for index, (leaf, description) in enumerate(zip(leaves, describe(leaves, trainable), strict=True)):
        if is_replicated(leaf):
            continue
        array = as_flat(leaf.value)
        layout = array.placement.flat if isinstance(array, FlatArray) else None
        if (
            not isinstance(layout, Flat)
            or layout.keep
            or layout.within
            or not isinstance(array.buffer, jax.Array)
        ):
            raise LayoutError(
                f"{leaf.path} must be a real dense array in a plain Flat layout to have records, but its "
                f"flat layout is {layout}. Move it with sx.shard, leave it out, or use sx.save."
            )
        identity = {"path": leaf.path, "aliases": leaf.aliases, "shape": description.shape}
        yield (
            index,
            array,
            {
                **identity,
                "world": array.placement.world,
                "dtype": array.dtype,
                "trainable": bool(description.trainable),
                "replicated": False,
            },
        )


def _matched(
    array: FlatArray,
    fields: dict[str, Any],
    given: dict[tuple[str, int], Record],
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
    found = {holder: given[path, rank] for holder, rank in ranks.items() if (path, rank) in given}
    errors = (disagreement(record, fields, "the live parameter") for record in found.values())
    if error := next(filter(None, errors), None):
        problems.append(error)
    elif missing := sorted({rank for holder, rank in ranks.items() if holder not in found}):
        others = sorted(rank for name, rank in given if name == path)
        problems.append(
            RecordError(
                f"{path} needs the records of ranks {missing}, but got those of {others}. "
                "To load a single rank, pass `rank=`."
            )
        )
    return found


def _shards(array: FlatArray) -> dict[int, jax.Array]:
    return buffers.shards_by_rank(move(array, array.placement), array.placement)
