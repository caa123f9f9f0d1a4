"""What a decoder computes, as plain values. A family's config reader returns an `Architecture`."""

import dataclasses

from shardax.errors import ConfigError
from shardax.models.layers.rotary import Rotary


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    """Causal attention with grouped queries and rotary positions."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
    scale: float | None = None  # of the scores; None is head_dim ** -0.5
    window: int | None = None  # how many tokens a query sees, itself included
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    gated: bool = False  # each head of `q_proj` is a query, then a sigmoid gate for that head's output

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ConfigError(
                f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads: "
                "the first must be a multiple of the second."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """Gated DeltaNet: a short causal convolution, then linear attention with a state of fixed size."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ConfigError(
                f"{self.value_heads} linear-attention value heads cannot share {self.key_heads} key heads: "
                "the first must be a multiple of the second."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dense:
    """A gated feed-forward: `down(activation(gate(x)) * up(x))`."""

    width: int
    bias: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Routed:
    """Gated feed-forwards of which each token takes `active`, and perhaps a gated one that all share."""

    experts: int
    active: int
    width: int
    renormalize: bool = True  # whether the chosen experts' probabilities are scaled to sum to one
    shared_width: int | None = None

    def __post_init__(self) -> None:
        if self.active > self.experts:
            raise ConfigError(f"A token cannot take {self.active} experts out of {self.experts}.")


@dataclasses.dataclass(frozen=True)
class Layer:
    """A mixer and a feed-forward, each behind a norm and added to the residual stream."""

    mixer: Attention | DeltaNet
    feed_forward: Dense | Routed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """A whole decoder."""

    vocab: int
    hidden: int
    layers: tuple[Layer, ...]
    tied: bool = False  # whether the head is the embedding
    activation: str = "silu"
    norm_epsilon: float = 1e-6
    norm_offset: float = 0.0  # a norm's gain is this plus its stored weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    init_deviation: float = 0.02  # of fresh random weights
    labels: tuple[str, ...] = ()  # with any, the head scores these instead of the next token
    pad_token: int | None = None  # what such a head passes over at the end of a row
