"""The feed-forwards: one for all tokens, or experts that a router picks."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.kernels.kept import costly
from shardax.kernels.xla.fused import unrolled_sum
from shardax.models.architecture import Dense, Routed
from shardax.models.layers.expert_routes import Spread, mixture
from shardax.models.layers.parts import ACTIVATIONS, Parts
from shardax.nn.together import experts_together, linears_together
from shardax.training.token_blocks import in_token_blocks

_MOST_STEP_TOKENS = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Load:
    """How one router spread its tokens, as means over the tokens; both `[experts]`."""

    chosen: jax.Array
    probability: jax.Array


def balance_loss(loads: Sequence[Load]) -> jax.Array:
    """The Switch Transformer loss over all routers' tokens together, as transformers computes it.

    It is the number of active experts when the load is even, and 0 without routers.
    """
    if not loads:
        return jnp.zeros((), jnp.float32)
    chosen = jnp.mean(jnp.stack([load.chosen for load in loads]), axis=0)
    probability = jnp.mean(jnp.stack([load.probability for load in loads]), axis=0)
    return len(chosen) * jnp.sum(chosen * probability)


def _gated(activation: str, gate: jax.Array, up: jax.Array) -> jax.Array:
    return (ACTIVATIONS[activation](gate.astype(jnp.float32)) * up.astype(jnp.float32)).astype(up.dtype)


class DenseFeedForward(nnx.Module):
    """The feed-forward that a `Dense` describes."""

    def __init__(self, spec: Dense, parts: Parts) -> None:
        self.activation = parts.architecture.activation
        self.gate_proj = parts.project_in(spec.width, "mlp", spec.bias)
        self.up_proj = parts.project_in(spec.width, "mlp", spec.bias)
        self.down_proj = parts.project_out(spec.width, "mlp", spec.bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return in_token_blocks(DenseFeedForward._of_block, self, self.up_proj.out_features, x)

    def _of_block(self, x: jax.Array) -> jax.Array:
        gate, up = map(costly, linears_together((self.gate_proj, self.up_proj), x))
        return self.down_proj(_gated(self.activation, gate, up))


class ExpertFeedForwards(nnx.Module):
    """Every expert's feed-forward, on rows sorted by expert."""

    def __init__(self, spec: Routed, parts: Parts) -> None:
        self.activation = parts.architecture.activation
        hidden = parts.architecture.hidden
        self.gate_proj = parts.experts(spec.experts, hidden, spec.width, ("embed", "mlp"))
        self.up_proj = parts.experts(spec.experts, hidden, spec.width, ("embed", "mlp"))
        self.down_proj = parts.experts(spec.experts, spec.width, hidden, ("mlp", "embed"))

    def __call__(self, x: jax.Array, group_sizes: jax.Array, bounds: jax.Array | None = None) -> jax.Array:
        gate, up = experts_together((self.gate_proj, self.up_proj), x, group_sizes, bounds)
        return experts_together((self.down_proj,), _gated(self.activation, gate, up), group_sizes, bounds)[0]


class RoutedFeedForward(nnx.Module):
    """The feed-forward that a `Routed` describes. No token is dropped, however uneven the load."""

    spread = Spread()  # set for the length of a call, from the layouts

    def __init__(self, spec: Routed, parts: Parts) -> None:
        self.spec = spec
        self.gate = parts.project_in(spec.experts, None)
        self.experts = ExpertFeedForwards(spec, parts)
        if spec.shared_width is not None:
            self.shared_expert = DenseFeedForward(Dense(width=spec.shared_width), parts)
            self.shared_expert_gate = parts.project_in(1, None)

    def __call__(self, x: jax.Array, real: jax.Array | None) -> tuple[jax.Array, Load]:
        """Maps `x` `[batch, time, hidden]`. Only the tokens that are `real` count towards the load."""
        spec, tokens = self.spec, x.reshape(-1, x.shape[-1])
        probabilities = jax.nn.softmax(self.gate(tokens).astype(jnp.float32))
        weights, choices = jax.lax.top_k(probabilities, spec.active)
        if spec.renormalize:  # written out, the sum needs no launch of its own
            weights /= sum(jnp.split(weights, spec.active, axis=-1))
        chosen = jax.nn.one_hot(choices, spec.experts, dtype=jnp.int32).sum(axis=1)

        if x.shape[1] == 1 and len(x) <= _MOST_STEP_TOKENS and self.spread == Spread():
            mixed = self._step_mixture(tokens, choices, weights)
        else:
            mixed = mixture(self.experts, tokens, choices, weights, spec.experts, self.spread)
        if spec.shared_width is not None:
            share = jax.nn.sigmoid(self.shared_expert_gate(tokens).astype(jnp.float32))
            mixed += share * self.shared_expert(tokens).astype(jnp.float32)

        counted = jnp.ones((len(tokens), 1)) if real is None else real.reshape(-1, 1).astype(jnp.float32)
        counted /= jnp.maximum(counted.sum(), 1)
        load = Load(jnp.sum(counted * chosen, axis=0), jnp.sum(counted * probabilities, axis=0))
        return mixed.astype(x.dtype).reshape(x.shape), load

    def _step_mixture(self, tokens: jax.Array, choices: jax.Array, weights: jax.Array) -> jax.Array:
        """`mixture` for a decode step, in fewer launches: it sorts by comparing all pairs, and unrolls its sum."""
        flat, rows = choices.reshape(-1), jnp.arange(choices.size, dtype=jnp.int32)
        keys, experts = flat * len(rows) + rows, jnp.arange(self.spec.experts + 1, dtype=jnp.int32)
        places = (keys[None] < keys[:, None]).sum(axis=1, dtype=jnp.int32)
        bounds = (flat[None] < experts[:, None]).sum(axis=1, dtype=jnp.int32)
        owners = jnp.where(places[None] == rows[:, None], rows[None] // self.spec.active, 0).sum(axis=1)
        outputs = self.experts(tokens[owners], jnp.diff(bounds), bounds)
        terms = weights[..., None] * outputs[places.reshape(choices.shape)].astype(jnp.float32)
        return unrolled_sum(terms[:, index] for index in range(self.spec.active))
