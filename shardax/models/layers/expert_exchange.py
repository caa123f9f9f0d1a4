"""Sends tokens to the devices that hold their experts, and brings the outputs back.

Tokens travel by all-to-all in rounds. The first carries a quarter more than an even load would send to each device,
and its buffers do not grow with the mesh. What an uneven load leaves over goes in further, smaller rounds, so no token
is dropped and little is sent in vain. Where each expert lies on one device only, a large first round goes in two
halves, one of which travels while the experts work on the other.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from shardax.aliases import Tree
from shardax.models.layers.expert_order import (
    CallableExperts,
    Choices,
    inverse_permutation,
    run_experts,
    take_rows,
    weighted_sum,
)

_FIRST_ROUND = 1.25  # of an even load
_LATER_ROUND = 0.25
_ROW_MULTIPLE = 16
_OVERLAP_FROM_BYTES = 2**24  # sent by a device. Less takes hardly longer than the launches of a second half.

_Operands: TypeAlias = tuple[
    CallableExperts, jax.Array, jax.Array
]  # the experts, the tokens and the choices' weights


def mixture_between_devices(
    experts: CallableExperts,
    tokens: jax.Array,
    choices: Choices,
    weights: jax.Array,
    count: int,
    axes: tuple[str, ...],
) -> jax.Array:
    """Returns the mixture for this device's tokens, inside a `shard_map` whose `axes` split the `count` experts."""
    devices = lax.axis_size(axes)
    held = count // devices
    most = len(tokens) * min(weights.shape[1], held)  # that one device can be sent

    def capacity_for(share: float) -> int:
        return math.ceil(share * weights.size / devices / _ROW_MULTIPLE) * _ROW_MULTIPLE

    first = _Rounds(axes, held, capacity=min(most, capacity_for(_FIRST_ROUND)))
    if _halves_pay(first, tokens):
        mixed = _run_in_halves(first, choices, experts, tokens, weights)
    else:
        mixed = first.run(0, choices, experts, tokens, weights)
    if first.capacity == most:
        return mixed

    capacity = capacity_for(_LATER_ROUND)
    later_count = math.ceil((most - first.capacity) / capacity)
    later = _Rounds(axes, held, capacity, later_count, sent=first.capacity)
    # Every device takes the same branches, so that none waits in a collective for one that left it out.
    all_axes = jax.sharding.get_abstract_mesh().manual_axes
    largest_load = lax.pmax(later.loads(choices.experts).max(), all_axes)
    return mixed + _later_rounds(later, largest_load, choices, (experts, tokens, weights))


class _Slots(NamedTuple):
    """Which choices one round carries. An index past the end means none.

    Attributes:
        choice_in_slot: `[devices * capacity]`, an index among the flat choices.
        slot_of_choice: `[tokens, active]`.
    """

    choice_in_slot: jax.Array
    slot_of_choice: jax.Array

    def rows_to_send(self, tokens: jax.Array) -> jax.Array:
        """Returns the token in each slot."""
        active = self.slot_of_choice.shape[1]
        return take_rows(tokens, self.choice_in_slot // active, self.slot_of_choice)

    def mix(self, outputs: jax.Array, weights: jax.Array) -> jax.Array:
        """Returns what the slots' `outputs` add to each token's mixture."""
        by_choice = take_rows(outputs, self.slot_of_choice.reshape(-1), self.choice_in_slot[:, None])
        return weighted_sum(by_choice, weights)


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

    def loads(self, chosen: jax.Array) -> jax.Array:
        """Returns how many tokens this device sends to each."""
        devices = jnp.arange(lax.axis_size(self.axes))
        return (chosen.reshape(-1, 1) // self.held == devices).sum(axis=0, dtype=jnp.int32)

    def run(
        self,
        index: int | jax.Array,
        choices: Choices,
        experts: CallableExperts,
        tokens: jax.Array,
        weights: jax.Array,
    ) -> jax.Array:
        """Returns what round `index` adds to the mixture."""
        slots = self.slots(index, choices.experts)
        rows = self.exchange(slots.rows_to_send(tokens))
        outputs = run_experts(experts, rows, self.exchange_choices(slots, choices), self.held)
        return slots.mix(self.exchange(outputs), weights)

    def slots(self, index: int | jax.Array, chosen: jax.Array) -> _Slots:
        """Gives the slots of round `index` to the next choices for each device, in the order of their experts."""
        loads = self.loads(chosen)
        order = jnp.argsort(chosen.reshape(-1))
        firsts = jnp.cumsum(loads) - loads
        ranks = self.start(index) + jnp.arange(self.capacity)[None]
        choice_in_slot = order.at[firsts[:, None] + ranks].get(mode="clip")
        choice_in_slot = jnp.where(ranks < loads[:, None], choice_in_slot, chosen.size).reshape(-1)

        device = chosen // self.held
        slot = inverse_permutation(order).reshape(chosen.shape) - firsts[device] - self.start(index)
        is_carried = (slot >= 0) & (slot < self.capacity)
        slot_of_choice = jnp.where(is_carried, device * self.capacity + slot, choice_in_slot.size)
        return _Slots(choice_in_slot, slot_of_choice)

    def exchange(self, rows: jax.Array) -> jax.Array:
        """Sends each device its share of the rows, and returns those that arrive."""
        return lax.all_to_all(rows, self.axes, 0, 0, tiled=True)

    def exchange_choices(self, slots: _Slots, choices: Choices) -> Choices:
        """Returns which of this device's experts each arriving row wants. An empty slot wants expert `held`."""
        local_experts = choices.experts.reshape(-1) % self.held
        wanted = local_experts.at[slots.choice_in_slot].get(mode="fill", fill_value=self.held)
        if choices.ids is None:
            return Choices(self.exchange(wanted), None)
        ids = choices.ids.reshape(-1).at[slots.choice_in_slot].get(mode="clip")
        return Choices(self.exchange(wanted), self.exchange(ids))


def _halves_pay(first: _Rounds, tokens: jax.Array) -> bool:
    """Returns whether the first round is quicker in two halves.

    On a mesh with further axes, the experts' weights and gradients travel during the products. XLA runs one collective
    at a time, so tokens could only take their place.
    """
    devices = lax.axis_size(first.axes)
    if devices < jax.sharding.get_abstract_mesh().size or first.capacity % 2:
        return False
    sent_bytes = devices * first.capacity * tokens.shape[1] * tokens.dtype.itemsize
    return sent_bytes >= _OVERLAP_FROM_BYTES


def _run_in_halves(
    whole: _Rounds, choices: Choices, experts: CallableExperts, tokens: jax.Array, weights: jax.Array
) -> jax.Array:
    """Returns `whole.run(0, ...)`, in stages that each pair one half's exchange with the other half's products.

    Left to itself, XLA's scheduler exchanges both halves before any product. The barriers hold it to the stages, in
    the backward pass too. The halves have different experts, but for one, so few weights are read twice.
    """
    half = dataclasses.replace(whole, capacity=whole.capacity // 2)
    slots_a = half.slots(0, choices.experts)
    slots_b = half.slots(1, choices.experts)
    wanted_a = half.exchange_choices(slots_a, choices)
    wanted_b = half.exchange_choices(slots_b, choices)

    rows_a = half.exchange(slots_a.rows_to_send(tokens))
    rows_b = slots_b.rows_to_send(tokens)
    rows_a, rows_b = lax.optimization_barrier((rows_a, rows_b))

    rows_b = half.exchange(rows_b)
    outputs_a = run_experts(experts, rows_a, wanted_a, half.held)
    outputs_a, rows_b = lax.optimization_barrier((outputs_a, rows_b))

    outputs_a = half.exchange(outputs_a)
    outputs_b = run_experts(experts, rows_b, wanted_b, half.held)
    outputs_a, outputs_b = lax.optimization_barrier((outputs_a, outputs_b))

    outputs_b = half.exchange(outputs_b)
    return slots_a.mix(outputs_a, weights) + slots_b.mix(outputs_b, weights)


def _sum_over_rounds(
    rounds: _Rounds, largest_load: jax.Array, step: Callable[[jax.Array], Tree], zeros: Callable[[], Tree]
) -> Tree:
    """Returns the sum of `step(index)` over the rounds that carry anything."""

    def add_round(index: jax.Array, total: Tree) -> Tree:
        def add(total: Tree) -> Tree:
            return jax.tree.map(jnp.add, total, step(index))

        return lax.cond(largest_load > rounds.start(index), add, lambda total: total, total)

    def all_rounds() -> Tree:
        return lax.fori_loop(0, rounds.count, add_round, zeros())

    return lax.cond(largest_load > rounds.sent, all_rounds, zeros)


# With a gradient of its own, so that no policy sets memory aside for rounds that seldom run.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _later_rounds(
    rounds: _Rounds, largest_load: jax.Array, choices: Choices, operands: _Operands
) -> jax.Array:
    _, tokens, _ = operands
    zeros = functools.partial(jnp.zeros_like, tokens, jnp.float32)
    return _sum_over_rounds(rounds, largest_load, lambda index: rounds.run(index, choices, *operands), zeros)


_Residuals: TypeAlias = tuple[jax.Array, Choices, _Operands]


def _later_forward(
    rounds: _Rounds, largest_load: jax.Array, choices: Choices, operands: _Operands
) -> tuple[jax.Array, _Residuals]:
    return _later_rounds(rounds, largest_load, choices, operands), (largest_load, choices, operands)


def _later_backward(rounds: _Rounds, residuals: _Residuals, gradient: jax.Array) -> tuple[None, None, Tree]:
    largest_load, choices, operands = residuals
    leaves, structure = jax.tree.flatten(operands)
    floats = {at: leaf for at, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.inexact)}

    def round_gradient(index: jax.Array) -> dict[int, jax.Array]:
        def run(floats: dict[int, jax.Array]) -> jax.Array:
            merged = [floats.get(at, leaf) for at, leaf in enumerate(leaves)]
            return rounds.run(index, choices, *jax.tree.unflatten(structure, merged))

        _, pull_back = jax.vjp(run, floats)
        return pull_back(gradient)[0]

    zeros = functools.partial(jax.tree.map, jnp.zeros_like, floats)
    sums = _sum_over_rounds(rounds, largest_load, round_gradient, zeros)
    return None, None, jax.tree.unflatten(structure, [sums.get(at) for at in range(len(leaves))])


_later_rounds.defvjp(_later_forward, _later_backward)
