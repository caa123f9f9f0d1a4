"""Undoing what llama.cpp changes in the tensors of Qwen3-Next and Qwen3.5.

Both become Qwen3.5's form. Qwen3-Next computes the same, and its fused projection cannot hold the two
parts that a file may give different types.
"""

from collections.abc import Sequence

from shardax.aliases import Parsed
from shardax.errors import ConfigError, ExportError
from shardax.geometry.box import Shape
from shardax.io.views.joined import concatenate
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import View
from shardax.models.layers.delta_net import DeltaNet
from shardax.models.settings import Settings

_JOINED = {  # as newer converters store the projections that take the same input
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
}
_BY_VALUE_HEAD = {
    "attn_gate.weight": "in_proj_z.weight",
    "ssm_beta.weight": "in_proj_b.weight",
    "ssm_alpha.weight": "in_proj_a.weight",
    "ssm_dt.bias": "dt_bias",
}
_IN_DELTA_NET = _BY_VALUE_HEAD | {
    "attn_qkv.weight": "in_proj_qkv.weight",
    "ssm_conv1d.weight": "conv1d.weight",
    "ssm_a": "A_log",
    "ssm_out.weight": "out_proj.weight",
    "ssm_norm.weight": "norm.weight",
}
_SHARED_GATE = ("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight")


class Hybrid:
    """Restores the tensors of a file's DeltaNet layers, whose sizes it reads from the file's settings."""

    def __init__(self, architecture: str, settings: Settings) -> None:
        self._settings = settings
        self._key_heads = settings.count("ssm.group_count")
        self._key_dim = settings.count("ssm.state_size")
        self._heads = settings.count("ssm.time_step_rank")
        self._values = settings.count("ssm.inner_size")
        self._keys = self._key_heads * self._key_dim
        self._is_tiled = architecture != "qwen3next" and self._heads != self._key_heads

    def config(self, layers: int, head_dim: int) -> dict[str, Parsed]:
        """Returns the settings that transformers needs beyond those of Qwen3 MoE."""
        settings = self._settings
        interval = settings.count("full_attention_interval", 4)
        recurrent = settings.values.get("attention.recurrent_layers")
        if recurrent is None:
            recurrent = [(layer + 1) % interval for layer in range(layers)]
        settings.skip("attention.recurrent_layers", "rope.dimension_sections")  # text has one position
        layer_types = ["linear_attention" if flag else "full_attention" for flag in recurrent[:layers]]
        return {
            "layer_types": layer_types,
            "linear_conv_kernel_dim": settings.count("ssm.conv_kernel"),
            "linear_key_head_dim": self._key_dim,
            "linear_num_key_heads": self._key_heads,
            "linear_num_value_heads": self._heads,
            "linear_value_head_dim": self._values // self._heads,
            "partial_rotary_factor": settings.count("rope.dimension_count") / head_dim,
        }

    def in_layer(self, name: str, view: View) -> dict[str, View]:
        """Returns what a layer's tensor becomes, by its keys within the layer.

        The result is empty for a tensor that other families have too.
        """
        if name == _SHARED_GATE[0]:
            return {_SHARED_GATE[1]: view.reshape(1, -1)}
        return {f"linear_attn.{key}": found for key, found in self._in_delta_net(name, view).items()}

    def _in_delta_net(self, name: str, view: View) -> dict[str, View]:
        if name in _JOINED:
            cut = self._heads if name == "ssm_beta_alpha.weight" else 2 * self._keys + self._values
            first, second = _JOINED[name]
            return self._in_delta_net(first, view[:cut]) | self._in_delta_net(second, view[cut:])
        if name in _BY_VALUE_HEAD:
            return {_BY_VALUE_HEAD[name]: self._grouped(view)}
        if name in ("attn_qkv.weight", "ssm_conv1d.weight"):
            if self._is_tiled:
                queries_and_keys = view[: 2 * self._keys]
                values = self._grouped(view[2 * self._keys :])
                view = concatenate([queries_and_keys, values], 0)
            if name == "ssm_conv1d.weight":
                view = view[:, None]
            return {_IN_DELTA_NET[name]: view}
        if name == "ssm_in.weight":  # as older converters store it
            sizes = (self._keys, self._keys, self._values, self._values)
            *qkv, z = (view.split(sizes, index, groups=self._key_heads) for index in range(4))
            return {"in_proj_qkv.weight": concatenate(qkv, 0), "in_proj_z.weight": z}
        if name == "ssm_ba.weight":
            return {
                "in_proj_b.weight": view.split(2, 0, groups=self._key_heads),
                "in_proj_a.weight": view.split(2, 1, groups=self._key_heads),
            }
        if name == "ssm_a":
            return {_IN_DELTA_NET[name]: self._grouped(view).negate_log()}
        if name == "ssm_out.weight":
            return {_IN_DELTA_NET[name]: self._grouped(view.T).T}
        return {_IN_DELTA_NET[name]: view} if name in _IN_DELTA_NET else {}

    def _grouped(self, view: View) -> View:
        """Groups value heads by key head. llama.cpp lists every key head's first value head, then its second."""
        if not self._is_tiled:
            return view
        if isinstance(view, PackedView) and view.axis == 0:
            if self._values // self._heads % (view.format.group_size or 1):
                raise ConfigError(
                    f"The value heads in {self._settings.where} end inside the groups of {view.format}. "
                    "Take a file in which ssm_out is of another type."
                )
            parts = {name: self._grouped(part) for name, part in view.parts.items()}
            return PackedView(parts, view.format, view.dtype, 0)
        tiles = view.reshape(self._heads // self._key_heads, self._key_heads, -1, *view.shape[1:])
        return tiles.transpose(1, 0, *range(2, tiles.ndim)).reshape(view.shape)


def stored_as(key: str, shape: Shape) -> tuple[str, Shape] | None:
    """Returns the name and the shape in a file of what `Hybrid.in_layer` gives as `key`, or None if it gives none."""
    if key == _SHARED_GATE[1]:
        return _SHARED_GATE[0], shape[1:]
    for name, in_transformers in _IN_DELTA_NET.items():
        if key == f"linear_attn.{in_transformers}":
            if len(shape) == 3:  # a convolution, [channels, 1, width]
                return name, (shape[0], shape[2])
            return name, shape
    return None


def delta_net_settings(mixers: Sequence[object], pairs: int) -> dict[str, object]:
    """Returns the settings that `Hybrid` reads, for layers with these `mixers` and so many rotary `pairs`."""
    spec = next((mixer for mixer in mixers if isinstance(mixer, DeltaNet)), None)
    if spec is None:
        raise ExportError("it has no DeltaNet layer")
    return {
        "ssm.conv_kernel": spec.conv_width,
        "ssm.state_size": spec.key_dim,
        "ssm.group_count": spec.key_heads,
        "ssm.time_step_rank": spec.value_heads,
        "ssm.inner_size": spec.value_heads * spec.value_dim,
        "full_attention_interval": 1 + [mixer == spec for mixer in mixers].index(False),
        # Text has one position on all three axes, which take turns among the pairs.
        "rope.dimension_sections": [len(range(axis, pairs, 3)) for axis in range(3)] + [0],
    }
