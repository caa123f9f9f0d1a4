"""What the backward pass keeps of a layer, and what it computes again."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
from jax.ad_checkpoint import checkpoint_name

from shardax.aliases import Tree
from shardax.errors import ConfigError
from shardax.jaxpr.primitives import MOVING, saveable_except
from shardax.kernels.kept import ATTENTION, COSTLY, PROJECTION
from shardax.layouts.host_memory import HOST

Policy: TypeAlias = Callable[..., Any]
Recompute: TypeAlias = Literal["offload", "full", "attention", "projections", "selective", "none"] | Policy

_INPUT = "shardax_layer_input"

# From the least memory to the least time.
POLICIES: dict[str, Policy] = {
    "offload": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=[_INPUT],
        offload_src="device",
        offload_dst=HOST,
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
    "attention": jax.checkpoint_policies.save_only_these_names(ATTENTION),
    "projections": jax.checkpoint_policies.save_only_these_names(ATTENTION, PROJECTION),
    "selective": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names(ATTENTION, PROJECTION, COSTLY),
    ),
    "none": saveable_except(MOVING),  # the weights are still gathered again
}


def keeps_logits(recompute: Recompute) -> bool:
    """Returns whether `recompute` spends memory on the results of products, and so on the head's too."""
    return recompute in ("projections", "selective", "none")


def policy_of(recompute: Recompute) -> Policy:
    """Returns the `jax.checkpoint` policy that a name stands for."""
    if inspect.isfunction(recompute) and not inspect.getfullargspec(recompute).varkw:
        raise ConfigError(
            f"recompute is the function {recompute.__name__}, which is no jax.checkpoint policy, as it takes no "
            f"**params. If it makes policies, call it. The named choices are {list(POLICIES)}."
        )
    if callable(recompute):
        return recompute
    if not isinstance(recompute, str) or recompute not in POLICIES:
        raise ConfigError(
            f"recompute must be one of {list(POLICIES)} or a jax.checkpoint policy, but is {recompute!r}."
        )
    return POLICIES[recompute]


def as_layer_input(x: Tree) -> Tree:
    """Returns the tree `x`, marked as what "offload" sends to the host."""
    return jax.tree.map(lambda array: checkpoint_name(array, _INPUT) if array.ndim else array, x)
