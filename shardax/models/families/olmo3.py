"""OLMo 3: norms after each part and none before, and scaled rotary positions in full layers alone."""

from shardax.models.architecture import Architecture, Layer, Norms
from shardax.models.families.family import Family
from shardax.models.families.shared_settings import (
    SLIDING,
    read_architecture,
    read_attention,
    read_biases,
    read_layer_types,
    window_of,
)
from shardax.models.layers.feed_forward import Dense
from shardax.models.layers.rotary import rope_of_layer_type
from shardax.models.settings import Settings, read_in_two_ways

_THETA = 5e5
_NORMS = Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")


def _read(settings: Settings) -> Architecture:
    settings.assume(vocab_size=50304, hidden_size=4096, intermediate_size=11008, num_hidden_layers=32)
    settings.assume(num_attention_heads=32, sliding_window=4096, max_position_embeddings=2048)
    kinds = read_layer_types(settings, lambda index: (index + 1) % 4 != 0)
    table = Settings(settings.section("rope_parameters"), f"rope_parameters of {settings.where}")
    if settings.number("rope_theta", _THETA) != _THETA and "rope_theta" not in table.section(SLIDING):
        raise read_in_two_ways(
            settings,
            "a top-level rope_theta",
            written="sliding layers have it too",
            transformers=f"gives them {_THETA:.0f}",
            advice=f"Give their own rope_theta under rope_parameters.{SLIDING}",
        )
    mixers = {
        kind: read_attention(
            settings,
            theta=_THETA,
            rope=rope_of_layer_type(settings, kind),
            window=window_of(settings, kind),
            qk_norm=True,
            norm_all_heads=True,
            **read_biases(settings),
        )
        for kind in dict.fromkeys(kinds)
    }
    dense = Dense(width=settings.count("intermediate_size"))
    layers = [Layer(mixers[kind], dense, norms=_NORMS) for kind in kinds]
    return read_architecture(settings, layers, epsilon=1e-5)


OLMO3 = Family(_read)
