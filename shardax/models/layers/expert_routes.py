"""Taking tokens to their experts and back, on one device or between several.

Between devices, tokens travel by all-to-all in rounds. The first carries a quarter more than an even load would send
to each device, and its buffers do not grow with the mesh. What an uneven load leaves over goes in further, smaller
rounds, so no token is dropped and little is sent in vain.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from shardax.parallel.roles import Roles
from shardax.parallel.rows import is_row_wise
from shardax.parallel.token_ids import token_ids_in, with_token_ids, without_token_ids

_FIRST_ROUND = 1.25  # of an even load
_LATER_ROUND = 0.25
_ROW_MULTIPLE = 16


@dataclasses.dataclass(frozen=True)
class Spread:
    """How a layer's experts lie on a mesh.

    Attributes:
        experts: The mesh axes that split the experts.
        tokens: Axes outside any `shard_map` so far, whose devices each take a share of the tokens.
    """

    experts: tuple[str, ...] = ()
    tokens: tuple[str, ...] = ()

    @staticmethod
    def of(roles: Roles | None) -> "Spread":
        """Returns where the experts and the tokens are in a step with these roles."""
        if roles is None or not roles.tokens:
            return Spread()
        manual = jax.sharding.get_abstract_mesh().manual_axes
        if not manual:
            return Spread(roles.experts, tuple(dict.fromkeys(roles.tokens + roles.experts)))
        if set(roles.experts).issubset(manual):
            return Spread(roles.experts)
        return Spread(roles.experts, roles.experts) if set(roles.experts).isdisjoint(manual) else Spread()


def mixture(
    experts: Any, tokens: jax.Array, choices: jax.Array, weights: jax.Array, count: int, spread: Spread
) -> jax.Array:
    """float32 `[tokens, hidden]`: the sum of each token's chosen experts' outputs, times their weights.

    Args:
        experts: A pytree that maps rows sorted by expert, and the number for each, to their outputs.
        tokens: `[tokens, hidden]`.
        choices: int32 `[tokens, active]`, among `count` experts.
        weights: float32 `[tokens, active]`.
    """
    ids = token_ids_in(experts)
    if ids is not None:  # one for each choice, so that each expert drops other features of a token
        ids = ids.reshape(-1, 1) * choices.shape[1] + jnp.arange(choices.shape[1], dtype=ids.dtype)
    return _mixture(experts, tokens, Choices(choices, ids), weights, count, spread)


class Choices(NamedTuple):
    """Each token's experts, and what their adapters' dropout draws by if there is any. Both `[tokens, active]`."""

    experts: jax.Array
    ids: jax.Array | None


def _mixture(
    experts: Any, tokens: jax.Array, choices: Choices, weights: jax.Array, count: int, spread: Spread
) -> jax.Array:
    if spread.tokens:
        return _on_shares(experts, (tokens, choices, weights), count, spread)
    if spread.experts:
        return _between_devices(experts, tokens, choices, weights, count, spread.experts)
    outputs = _in_expert_order(experts, tokens, jax.tree.map(jnp.ravel, choices), count)
    return _weighted_sum(outputs.reshape(*weights.shape, -1), weights)


def _in_expert_order(experts: Any, rows: jax.Array, choices: Choices, count: int) -> jax.Array:
    """Returns the output for each of the flat choices. Each row makes equally many, and one of `count` gives zeros."""
    order = jnp.argsort(choices.experts)
    places = _inverse(order)
    sizes = (choices.experts[:, None] == jnp.arange(count)).sum(axis=0, dtype=jnp.int32)
    ids = None
    if choices.ids is not None:
        ids = choices.ids[order]
        experts = (
            jax.tree.map(lambda leaf: leaf, experts) if is_row_wise(experts) else experts
        )  # a branch may set it
    with with_token_ids(experts, ids):
        outputs = experts(
            _moved(rows, order // (len(order) // len(rows)), places.reshape(len(rows), -1)), sizes
        )
    return _moved(outputs, places, order[:, None])


@jax.custom_vjp
def _moved(rows: jax.Array, sources: jax.Array, places: jax.Array) -> jax.Array:
    """Returns `rows[sources]`, with zeros for a source past the end.

    `places` `[rows, copies]` says where each row goes, so that its gradient is a gather and a float32 sum. A scatter
    would add in the rows' own dtype, in no fixed order.
    """
    return rows.at[sources].get(mode="fill", fill_value=0)


def _moved_back(places: jax.Array, gradient: jax.Array) -> tuple[jax.Array, None, None]:
    copies = gradient.at[places].get(mode="fill", fill_value=0)
    return copies.sum(axis=1, dtype=jnp.float32).astype(gradient.dtype), None, None


_moved.defvjp(lambda rows, sources, places: (_moved(rows, sources, places), places), _moved_back)


def _inverse(order: jax.Array) -> jax.Array:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)


def _weighted_sum(outputs: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.sum(weights[..., None] * outputs.astype(jnp.float32), axis=1)


def _on_shares(experts: Any, arrays: tuple[Any, ...], count: int, spread: Spread) -> jax.Array:
    mesh = jax.sharding.get_abstract_mesh()
    mesh = jax.typeof(jax.tree.leaves(experts)[0]).sharding.mesh if mesh.empty else mesh
    length = len(arrays[0])
    shares = jax.P(spread.tokens)
    padding = ((0, -length % math.prod(mesh.shape[axis] for axis in spread.tokens)), (0, 0))
    experts = without_token_ids(experts)
    own = jax.P(tuple(axis for axis in spread.experts if axis in spread.tokens))
    expert_specs = [own if leaf.ndim else jax.P() for leaf in jax.tree.leaves(experts)]
    mapped = jax.shard_map(
        functools.partial(_mixture, count=count, spread=Spread(spread.experts)),
        mesh=mesh,
        in_specs=(jax.tree.unflatten(jax.tree.structure(experts), expert_specs), shares, shares, shares),
        out_specs=shares,
        axis_names=frozenset(spread.tokens),
        check_vma=False,
    )
    return mapped(experts, *jax.tree.map(lambda array: jnp.pad(array, padding, "wrap"), arrays))[:length]


@dataclasses.dataclass(frozen=True)
class _Rounds:
    """Rounds of `capacity` tokens for each device along `axes`, which has `held` experts.

    At most `count` of them follow the `sent` tokens that each device has had.
    """

    axes: tuple[str, ...]
    held: int
    capacity: int
    count: int = 1
    sent: int = 0

    def start(self, index: int | jax.Array) -> int | jax.Array:
        """Returns how many tokens each device has had before round `index`."""
        return self.sent + index * self.capacity

    def loads(self, choices: jax.Array) -> jax.Array:
        """Returns how many tokens this device sends to each."""
        devices = jnp.arange(lax.axis_size(self.axes))
        return (choices.reshape(-1, 1) // self.held == devices).sum(axis=0, dtype=jnp.int32)

    def run(self, index: Any, given: Choices, experts: Any, tokens: jax.Array, weights: jax.Array) -> Any:
        """Returns what round `index` adds to the mixture."""
        choices = given.experts
        sent, places = self._seats(index, choices)
        wanted = (choices.reshape(-1) % self.held).at[sent].get(mode="fill", fill_value=self.held)
        rows = self._swapped(_moved(tokens, sent // choices.shape[1], places))
        ids = None if given.ids is None else self._swapped(given.ids.reshape(-1).at[sent].get(mode="clip"))
        arrived = Choices(self._swapped(wanted), ids)
        outputs = self._swapped(_in_expert_order(experts, rows, arrived, self.held))
        returned = _moved(outputs, places.reshape(-1), sent[:, None])
        return _weighted_sum(returned.reshape(*choices.shape, -1), weights)

    def _seats(self, index: int | jax.Array, choices: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the flat choice in each seat of round `index`, and each choice's seat. Past the end means none."""
        loads = self.loads(choices)
        order = jnp.argsort(choices.reshape(-1))
        firsts = jnp.cumsum(loads) - loads
        turns = self.start(index) + jnp.arange(self.capacity)[None]
        sent = order.at[firsts[:, None] + turns].get(mode="clip")
        sent = jnp.where(turns < loads[:, None], sent, choices.size)

        device = choices // self.held
        seat = _inverse(order).reshape(choices.shape) - firsts[device] - self.start(index)
        is_seated = (seat >= 0) & (seat < self.capacity)
        return sent.reshape(-1), jnp.where(is_seated, device * self.capacity + seat, sent.size)

    def _swapped(self, rows: jax.Array) -> jax.Array:
        return lax.all_to_all(rows, self.axes, 0, 0, tiled=True)


def _between_devices(
    experts: Any, tokens: jax.Array, choices: Choices, weights: jax.Array, count: int, axes: tuple[str, ...]
) -> jax.Array:
    devices = lax.axis_size(axes)
    most = len(tokens) * min(weights.shape[1], count // devices)

    def seats(share: float) -> int:
        return math.ceil(share * weights.size / devices / _ROW_MULTIPLE) * _ROW_MULTIPLE

    first = _Rounds(axes, count // devices, min(most, seats(_FIRST_ROUND)))
    mixed = first.run(0, choices, experts, tokens, weights)
    if first.capacity == most:
        return mixed
    capacity = seats(_LATER_ROUND)
    rounds = _Rounds(
        axes, first.held, capacity, math.ceil((most - first.capacity) / capacity), first.capacity
    )
    # Every device takes the same branches, so that none waits in a collective for one that left it out.
    largest = lax.pmax(rounds.loads(choices.experts).max(), jax.sharding.get_abstract_mesh().manual_axes)
    return mixed + _later_rounds(rounds, largest, choices, (experts, tokens, weights))


def _over_later_rounds(rounds: _Rounds, largest: jax.Array, step: Any, zeros: Any) -> Any:
    """Returns the sum of `step(index)` over the rounds that carry anything."""

    def add(index: jax.Array, total: Any) -> Any:
        added = lambda total: jax.tree.map(jnp.add, total, step(index))  # noqa: E731
        return lax.cond(largest > rounds.start(index), added, lambda total: total, total)

    loop = functools.partial(lax.fori_loop, 0, rounds.count, add)
    return lax.cond(largest > rounds.sent, lambda: loop(zeros()), zeros)


# With a gradient of its own, so that no policy sets memory aside for rounds that seldom run.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _later_rounds(rounds: _Rounds, largest: jax.Array, choices: Choices, operands: Any) -> jax.Array:
    zeros = functools.partial(jnp.zeros_like, operands[1], jnp.float32)
    return _over_later_rounds(rounds, largest, lambda index: rounds.run(index, choices, *operands), zeros)


def _later_forward(rounds: _Rounds, *arguments: Any) -> Any:
    return _later_rounds(rounds, *arguments), arguments


def _later_backward(rounds: _Rounds, kept: Any, gradient: jax.Array) -> Any:
    largest, choices, operands = kept
    leaves, structure = jax.tree.flatten(operands)
    floats = {index: leaf for index, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.inexact)}

    def pulled_back(index: jax.Array) -> Any:
        def run(floats: Any) -> jax.Array:
            operands = jax.tree.unflatten(structure, [floats.get(at, leaf) for at, leaf in enumerate(leaves)])
            return rounds.run(index, choices, *operands)

        return jax.vjp(run, floats)[1](gradient)[0]

    sums = _over_later_rounds(rounds, largest, pulled_back, lambda: jax.tree.map(jnp.zeros_like, floats))
    return None, None, jax.tree.unflatten(structure, map(sums.get, range(len(leaves))))


_later_rounds.defvjp(_later_forward, _later_backward)
