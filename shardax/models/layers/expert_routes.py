"""Mixes the outputs of each token's experts, wherever on the mesh the tokens and the experts lie."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from shardax.models.layers.expert_exchange import mixture_between_devices
from shardax.models.layers.expert_order import CallableExperts, Choices, run_experts, weighted_sum
from shardax.parallel.roles import Roles
from shardax.parallel.token_ids import token_ids_in, without_token_ids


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
        if set(roles.experts).isdisjoint(manual):
            return Spread(roles.experts, roles.experts)
        return Spread()


def mixture(
    experts: CallableExperts,
    tokens: jax.Array,
    choices: jax.Array,
    weights: jax.Array,
    count: int,
    spread: Spread,
) -> jax.Array:
    """Sums the outputs of each token's chosen experts, times their weights, into float32 `[tokens, hidden]`.

    Args:
        tokens: `[tokens, hidden]`.
        choices: int32 `[tokens, active]`, among `count` experts.
        weights: float32 `[tokens, active]`.
    """
    ids = token_ids_in(experts)
    if ids is not None:  # one for each choice, so that each expert drops other features of a token
        active = choices.shape[1]
        ids = ids.reshape(-1, 1) * active + jnp.arange(active, dtype=ids.dtype)
    return _mixture(experts, tokens, Choices(choices, ids), weights, count, spread)


def _mixture(
    experts: CallableExperts,
    tokens: jax.Array,
    choices: Choices,
    weights: jax.Array,
    count: int,
    spread: Spread,
) -> jax.Array:
    if spread.tokens:
        return _mixture_on_shares(experts, tokens, choices, weights, count, spread)
    if spread.experts:
        return mixture_between_devices(experts, tokens, choices, weights, count, spread.experts)
    outputs = run_experts(experts, tokens, jax.tree.map(jnp.ravel, choices), count)
    return weighted_sum(outputs, weights)


def _mixture_on_shares(
    experts: CallableExperts,
    tokens: jax.Array,
    choices: Choices,
    weights: jax.Array,
    count: int,
    spread: Spread,
) -> jax.Array:
    """Enters a `shard_map` in which each device along `spread.tokens` has an equal share of the tokens."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = jax.typeof(jax.tree.leaves(experts)[0]).sharding.mesh
    experts = without_token_ids(experts)
    by_expert = jax.P(tuple(axis for axis in spread.experts if axis in spread.tokens))
    leaves, structure = jax.tree.flatten(experts)
    expert_specs = jax.tree.unflatten(structure, [by_expert if leaf.ndim else jax.P() for leaf in leaves])
    by_token = jax.P(spread.tokens)
    mapped = jax.shard_map(
        functools.partial(_mixture, count=count, spread=Spread(spread.experts)),
        mesh=mesh,
        in_specs=(expert_specs, by_token, by_token, by_token),
        out_specs=by_token,
        axis_names=frozenset(spread.tokens),
        check_vma=False,
    )
    shares = math.prod(mesh.shape[axis] for axis in spread.tokens)
    padding = ((0, -len(tokens) % shares), (0, 0))
    padded = jax.tree.map(lambda array: jnp.pad(array, padding, "wrap"), (tokens, choices, weights))
    return mapped(experts, *padded)[: len(tokens)]
