"""The config settings that most families spell the same way."""

from collections.abc import Callable, Iterable
from typing import Any

from shardax.errors import ConfigError
from shardax.models.architecture import Architecture, Layer
from shardax.models.layers.attention import Attention
from shardax.models.layers.parts import ACTIVATIONS
from shardax.models.layers.rotary import read_rotary
from shardax.models.settings import Settings, read_in_two_ways

FULL = "full_attention"
SLIDING = "sliding_attention"


def read_architecture(
    settings: Settings,
    layers: Iterable[Layer],
    *,
    epsilon: float = 1e-6,
    activation: str | None = None,
    **fields: Any,
) -> Architecture:
    """Returns the decoder around `layers`. `epsilon` is the family's default; `fields` go to `Architecture`."""
    return Architecture(
        vocab=settings.count("vocab_size"),
        hidden=settings.count("hidden_size"),
        layers=tuple(layers),
        tied=settings.flag("tie_word_embeddings", False),
        activation=activation or settings.choice("hidden_act", tuple(ACTIVATIONS), "silu"),
        norm_epsilon=settings.number("rms_norm_eps", epsilon),
        init_deviation=settings.number("initializer_range", 0.02),
        **fields,
    )


def read_attention(
    settings: Settings,
    *,
    head_dim: int | None = None,
    theta: float = 10000.0,
    fraction: float | None = None,
    rope: Settings | None = None,
    **fields: Any,
) -> Attention:
    """Returns the attention. `head_dim`, `theta` and the rotary `fraction` are the family's defaults.

    Without a `fraction` the family always rotates whole heads. `rope` is where the rotary settings
    stand, if not in `settings`. `fields` go to `Attention`.
    """
    heads = settings.count("num_attention_heads")
    size = settings.count("head_dim", head_dim or settings.count("hidden_size") // heads)
    if not size:
        raise ConfigError(f"{settings.where} has more attention heads, {heads}, than its hidden_size.")
    return Attention(
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_dim=size,
        rotary=read_rotary(rope or settings, size, theta=theta, fraction=fraction),
        **fields,
    )


def read_biases(settings: Settings) -> dict[str, Any]:
    """Returns the fields of `Attention` for `attention_bias`, which covers all four projections."""
    bias = settings.flag("attention_bias", False)
    return {"qkv_bias": bias, "output_bias": bias}


def read_windows(settings: Settings, window: int | None, first: int = 0) -> list[int | None]:
    """Returns each layer's sliding window: as `layer_types` says, else `window` from layer `first` on."""
    count = settings.count("num_hidden_layers")
    kinds = settings.choices("layer_types", (FULL, SLIDING), count, None)
    if kinds is None:
        return [window if index >= first else None for index in range(count)]
    if window is None and SLIDING in kinds:
        raise ConfigError(
            f"layer_types in {settings.where} has sliding_attention, but no sliding window is in force. "
            "Set sliding_window, in a family that has one."
        )
    return [window if kind == SLIDING else None for kind in kinds]


def read_uniform_windows(settings: Settings, window: int | None) -> list[int | None]:
    """Returns each layer's window, for a family in which transformers gives all layers the same one."""
    windows = read_windows(settings, window)
    if window is not None and None in windows:
        raise read_in_two_ways(
            settings,
            f"{FULL} in layer_types, and a sliding window",
            written="those layers see all tokens",
            transformers="gives every layer the window",
            advice="Remove layer_types to compute as transformers does",
        )
    return windows


def read_layer_types(settings: Settings, slides: Callable[[int], bool]) -> list[str]:
    """Returns `layer_types`, or without them "sliding_attention" for each index that `slides`."""
    count = settings.count("num_hidden_layers")
    usual = [SLIDING if slides(index) else FULL for index in range(count)]
    return list(settings.choices("layer_types", (FULL, SLIDING), count, usual))


def window_of(settings: Settings, kind: str) -> int | None:
    """Returns the window of a layer of this type."""
    settings.skip("sliding_window")
    return settings.count("sliding_window") if kind == SLIDING else None


def read_window(settings: Settings, absent: int | None = None) -> int | None:
    """Returns `sliding_window`. An absent one gives the family's default, `absent`, and `null` gives None."""
    return settings.count("sliding_window", None if "sliding_window" in settings.values else absent)


def read_expert_count(settings: Settings) -> int:
    """Returns the number of routed experts, under either of its names."""
    local = settings.count("num_local_experts", None)
    plain = settings.count("num_experts", None)
    if local and plain and local != plain:
        raise ConfigError(
            f"{settings.where} has num_experts {plain} but num_local_experts {local}. Keep one."
        )
    return local or settings.count("num_experts")
