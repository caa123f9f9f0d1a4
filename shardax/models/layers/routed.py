"""Feed-forwards of which a router picks a few for each token."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.errors import ConfigError
from shardax.kernels.xla.fused import unrolled_sum
from shardax.layouts.composite import Buffer
from shardax.models.layers.cache import CacheSpace
from shardax.models.layers.context import Context, Load, Result
from shardax.models.layers.expert_routes import Spread, mixture
from shardax.models.layers.feed_forward import Dense, DenseFeedForward, gated
from shardax.models.layers.parts import Parts
from shardax.nn.together import experts_together

_MOST_STEP_TOKENS = 32
_TINY = 1e-20  # sigmoids can all be zero


@dataclasses.dataclass(frozen=True, kw_only=True)
class Routed:
    """A mixture of gated feed-forwards, of which a router picks a few for each token.

    Attributes:
        experts: The number of routed experts.
        active: How many of them each token takes.
        width: The inner width of each.
        renormalize: Whether the chosen experts' weights are scaled to sum to one.
        shared_width: The inner width of an expert that every token takes, or None without one.
        shared_gate: Whether a learnt sigmoid gate scales the shared expert.
        scoring: How the router scores experts. Sigmoids are ranked after a stored correction is added.
        groups: The number of equal groups of experts. Each is rated by its two best.
        active_groups: How many of the best groups a token chooses its experts from.
        scale: Multiplies the chosen experts' weights.
        bias: Whether the router and every expert have biases.
        gating: Combines an expert's gate and up projections, and must be hashable. None is `activation(gate) * up`.
    """

    name: ClassVar[str] = "mlp"

    experts: int
    active: int
    width: int
    renormalize: bool = True
    shared_width: int | None = None
    shared_gate: bool = True
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    active_groups: int = 1
    scale: float = 1.0
    bias: bool = False
    gating: Callable[[jax.Array, jax.Array], jax.Array] | None = None

    def __post_init__(self) -> None:
        if self.active > self.experts:
            raise ConfigError(f"A token cannot take {self.active} experts out of {self.experts}.")
        size, rest = divmod(self.experts, self.groups)
        if rest or self.active_groups > self.groups or (self.groups > 1 and size < 2):
            raise ConfigError(
                f"{self.experts} experts do not make {self.groups} equal groups of two or more, of which a "
                f"token takes {self.active_groups}."
            )
        if self.active > self.active_groups * size:
            raise ConfigError(
                f"A token cannot take {self.active} experts out of {self.active_groups} groups of {size}."
            )

    def build(self, parts: Parts) -> "RoutedFeedForward":
        """Returns its module."""
        return RoutedFeedForward(self, parts)

    def state(self, space: CacheSpace) -> None:
        """Returns None, since it keeps nothing between steps."""


def balance_loss(loads: Sequence[Load]) -> jax.Array:
    """Returns the Switch Transformer loss over all routers' tokens together, as transformers computes it.

    It is the number of active experts when the load is even, and 0 without routers.
    """
    if not loads:
        return jnp.zeros((), jnp.float32)
    count = jnp.maximum(sum(load.tokens.sum() for load in loads), 1)
    chosen = jnp.stack([load.chosen for load in loads]).sum(axis=(0, 1, 2)) / count
    probability = jnp.stack([load.probability for load in loads]).sum(axis=(0, 1, 2)) / count
    return len(chosen) * jnp.sum(chosen * probability)


def expert_load(loads: Sequence[Load]) -> jax.Array:
    """Returns how many tokens each expert took, `[routers, experts]`."""
    if not loads:
        raise ConfigError("This model has no experts, so they have no load.")
    return jnp.stack([load.chosen.astype(jnp.int32).sum(axis=(0, 1)) for load in loads])


class ExpertFeedForwards(nnx.Module):
    """Every expert's feed-forward, on rows sorted by expert."""

    def __init__(self, spec: Routed, parts: Parts) -> None:
        self.activation = parts.architecture.activation
        self.gating = spec.gating
        hidden = parts.architecture.hidden
        self.gate_proj = parts.experts(spec.experts, hidden, spec.width, ("embed", "mlp"), spec.bias)
        self.up_proj = parts.experts(spec.experts, hidden, spec.width, ("embed", "mlp"), spec.bias)
        self.down_proj = parts.experts(spec.experts, spec.width, hidden, ("mlp", "embed"), spec.bias)

    def __call__(self, x: jax.Array, group_sizes: jax.Array, bounds: jax.Array | None = None) -> jax.Array:
        gate, up = experts_together((self.gate_proj, self.up_proj), x, group_sizes, bounds)
        inner = gated(self.activation, gate, up) if self.gating is None else self.gating(gate, up)
        return experts_together((self.down_proj,), inner, group_sizes, bounds)[0]


class RoutedFeedForward(nnx.Module):
    """The feed-forward that a `Routed` describes. No token is dropped, however uneven the load."""

    precise_layers = ("gate", "shared_expert_gate")

    def __init__(self, spec: Routed, parts: Parts) -> None:
        self.spec = spec
        self.gate = parts.project_in(spec.experts, None, spec.bias)
        self.experts = ExpertFeedForwards(spec, parts)
        if spec.scoring == "sigmoid":
            self.e_score_correction_bias = Buffer(jnp.zeros(spec.experts, jnp.float32), axes=(None,))
        if spec.shared_width is not None:
            self.shared_expert = DenseFeedForward(Dense(width=spec.shared_width), parts)
        if spec.shared_width is not None and spec.shared_gate:
            self.shared_expert_gate = parts.project_in(1, None)

    def __call__(self, x: jax.Array, context: Context, state: None) -> Result:
        """Maps `x` `[batch, time, hidden]`."""
        mixed, load = self.mix_experts(x, x, context)
        if self.spec.shared_width is not None:
            shared = self.shared_expert.transform(x).astype(jnp.float32)
            if self.spec.shared_gate:
                shared *= jax.nn.sigmoid(self.shared_expert_gate(x).astype(jnp.float32))
            mixed += shared
        return Result(mixed.astype(x.dtype), None, load)

    def mix_experts(self, x: jax.Array, router_input: jax.Array, context: Context) -> tuple[jax.Array, Load]:
        """Returns the chosen experts' weighted sum for `x` in float32, and their load, which leaves out padding."""
        spec = self.spec
        tokens = x.reshape(-1, x.shape[-1])
        real = context.real
        probabilities, weights, choices = self.choose(router_input.reshape(tokens.shape))
        is_step = x.shape[1] == 1 and len(x) <= _MOST_STEP_TOKENS
        if is_step and context.spread == Spread() and context.token_ids is None:
            mixed = self._step_mixture(tokens, choices, weights)
        else:
            mixed = mixture(self.experts, tokens, choices, weights, spec.experts, context.spread)

        chosen = jax.nn.one_hot(choices, spec.experts, dtype=jnp.int32).sum(axis=1)
        counted = jnp.ones(x.shape[:2]) if real is None else real.astype(jnp.float32)

        def row_sums(values: jax.Array) -> jax.Array:
            return jnp.sum(counted[..., None] * values.reshape(*counted.shape, -1), axis=1, keepdims=True)

        load = Load(row_sums(chosen), row_sums(probabilities), counted.sum(axis=1, keepdims=True))
        return mixed.reshape(x.shape), load

    def choose(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each expert's probability `[tokens, experts]`, and the chosen ones' weights and indices."""
        spec = self.spec
        if spec.scoring == "softmax":
            scores = ranks = probabilities = jax.nn.softmax(self.gate(tokens).astype(jnp.float32))
        else:
            scores = jax.nn.sigmoid(self.gate(tokens.astype(jnp.float32)))
            ranks = scores + self.e_score_correction_bias[...].astype(jnp.float32)[None]
            probabilities = scores / (scores.sum(axis=-1, keepdims=True) + _TINY)
        if spec.active_groups < spec.groups:
            ranks = self._within_best_groups(ranks)
        weights, choices = jax.lax.top_k(ranks, spec.active)
        if ranks is not scores:
            weights = jnp.take_along_axis(scores, choices, axis=-1) + _TINY
        if spec.renormalize:  # written out, the sum needs no launch of its own
            weights /= sum(jnp.split(weights, spec.active, axis=-1))
        return probabilities, weights * spec.scale, choices

    def _within_best_groups(self, ranks: jax.Array) -> jax.Array:
        """Returns `ranks` `[tokens, experts]`, with minus infinity outside each token's best groups."""
        spec = self.spec
        grouped = jax.lax.stop_gradient(ranks).reshape(len(ranks), spec.groups, -1)
        two_best, _ = jax.lax.top_k(grouped, 2)
        _, best_groups = jax.lax.top_k(two_best.sum(axis=-1), spec.active_groups)
        allowed = jax.nn.one_hot(best_groups, spec.groups, dtype=bool).any(axis=1)
        return jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(ranks.shape)

    def _step_mixture(self, tokens: jax.Array, choices: jax.Array, weights: jax.Array) -> jax.Array:
        """Computes `mixture` for a decode step in fewer launches, by comparing all pairs to sort and unrolling sums."""
        flat = choices.reshape(-1)
        rows = jnp.arange(choices.size, dtype=jnp.int32)
        keys = flat * len(rows) + rows  # by expert, then by row
        experts = jnp.arange(self.spec.experts + 1, dtype=jnp.int32)
        places = (keys[None] < keys[:, None]).sum(axis=1, dtype=jnp.int32)  # of each choice, once sorted
        bounds = (flat[None] < experts[:, None]).sum(
            axis=1, dtype=jnp.int32
        )  # where each expert's rows start
        # The token that each sorted row comes from.
        owners = jnp.where(places[None] == rows[:, None], rows[None] // self.spec.active, 0).sum(axis=1)
        outputs = self.experts(tokens[owners], jnp.diff(bounds), bounds)
        terms = weights[..., None] * outputs[places.reshape(choices.shape)].astype(jnp.float32)
        return unrolled_sum(terms[:, index] for index in range(self.spec.active))
