"""A training job of a built-in decoder: its state as shapes, and its step."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from shardax.aliases import Parsed
from shardax.api import sources
from shardax.api.sharded_trees import shard
from shardax.dtypes import float_dtype
from shardax.errors import CheckpointError, ConfigError
from shardax.io.files.locations import locate
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.kinds import Flat, InMemory, Layouts
from shardax.layouts.targets import AnyMesh, current_layout
from shardax.layouts.trees import flatten
from shardax.limits import MAX_TOKENS
from shardax.models.builders import abstract
from shardax.models.decoder import Decoder
from shardax.nn.fp8 import with_fp8
from shardax.nn.lora import add_lora
from shardax.nn.selection import Formats
from shardax.parallel.recompute import Recompute, policy_of
from shardax.sizing.gpus import mesh_shape, parse_gpus
from shardax.training.gradients import value_and_grad
from shardax.training.optimizers import optimizer

_RATE = 1e-4
OPTIMIZERS: dict[str, Callable[[], optax.GradientTransformation]] = {
    "adamw": lambda: optax.adamw(_RATE),
    "lion": lambda: optax.lion(_RATE),
    "sgd": lambda: optax.sgd(_RATE),
    "adafactor": lambda: optax.adafactor(_RATE),
    "muon": lambda: optax.contrib.muon(_RATE),
}
_WITH_EPSILON = ("adamw", "adafactor", "muon")
_OFFLOADS = ("optimizer", "weights")
_SEQUENCE = "seq"  # the mesh axis that splits rows along their length

ModelSource = Checkpoint | Mapping[str, Parsed]
"""A config, or a checkpoint whose tensors show how the model is quantized."""


class TrainState(TypedDict):
    """A model and its optimizer."""

    model: Decoder
    optimizer: nnx.Optimizer


@dataclass(frozen=True, kw_only=True)
class Job:
    """The arguments of `fit` that describe the training step. They are checked when the job is made."""

    gpus: str
    tokens: int
    rows: int = 1
    packed: bool = False
    split_rows: int = 1
    fp8: bool = False
    optimizer: str = "adamw"
    lora: int | None = None
    lora_targets: str | Sequence[str] = "*_proj"
    quantize: Formats | None = None
    dtype: DTypeLike | None = None
    mesh: Mapping[str, int] | None = None
    layouts: Layouts | None = None
    recompute: Recompute = "full"
    microbatches: int = 1
    offload: str | None = None
    overlap: bool = False

    def __post_init__(self) -> None:
        mesh_shape(self.gpus, self.mesh)
        policy_of(self.recompute)
        for name in ("tokens", "rows", "microbatches", "split_rows"):
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= MAX_TOKENS:
                raise ConfigError(f"{name} must be an integer from 1 to {MAX_TOKENS:,}, but is {value!r}.")
        count, gpu = parse_gpus(self.gpus)
        if count % self.split_rows:
            raise ConfigError(f"split_rows must divide the {count} GPUs, but is {self.split_rows}.")
        if self.split_rows not in (1, self.row_parts):
            raise ConfigError(
                f"split_rows is {self.split_rows}, so the mesh needs an axis {_SEQUENCE!r} of that size, but it is "
                f"{self.mesh_axes}. Add the axis, or leave out one of the two."
            )
        if self.fp8 and not gpu.has_fp8:
            raise ConfigError(f"The {gpu.name} has no FP8 products. Leave out fp8, or choose a newer GPU.")
        if self.rows * self.tokens > MAX_TOKENS * self.row_parts:
            raise ConfigError(
                f"{self.rows:,} rows of {self.tokens:,} tokens pass the limit of {MAX_TOKENS:,} for one GPU."
            )
        if self.rows % self.microbatches:
            raise ConfigError(
                f"{self.microbatches} microbatches do not divide the {self.rows} rows of a GPU."
            )
        if self.optimizer not in OPTIMIZERS:
            raise ConfigError(f"optimizer must be one of {list(OPTIMIZERS)}, but is {self.optimizer!r}.")
        if self.lora is None and float_dtype(self.dtype) == jnp.float16 and self.optimizer in _WITH_EPSILON:
            raise ConfigError(
                f"{self.optimizer} cannot train float16 weights, in which its epsilon is zero. Store them in float32 "
                "or bfloat16."
            )
        if self.offload not in (None, *_OFFLOADS):
            raise ConfigError(f"offload must be None or one of {list(_OFFLOADS)}, but is {self.offload!r}.")
        if self.lora is None and (self.quantize is not None or self.offload == "weights"):
            raise ConfigError("Quantized or offloaded weights are frozen. Give a LoRA rank, such as 16.")

    @property
    def wrt(self) -> type[nnx.Variable]:
        """The type of the variables that are trained."""
        return nnx.Param if self.lora is None else nnx.LoRAParam

    @property
    def stored_dtype(self) -> DTypeLike:
        """The dtype of the weights, which by default is float32 unless they are frozen."""
        if self.dtype is not None:
            return self.dtype
        return jnp.float32 if self.lora is None else jnp.bfloat16

    @property
    def mesh_axes(self) -> dict[str, int]:
        """The size of each axis of the mesh."""
        if self.mesh is None and self.split_rows > 1:
            count, _ = parse_gpus(self.gpus)
            return {"fsdp": count // self.split_rows, _SEQUENCE: self.split_rows}
        axes = mesh_shape(self.gpus, self.mesh)
        if _SEQUENCE in axes and axes.keys() <= {_SEQUENCE, "tp"}:
            return {"fsdp": 1} | axes  # microbatches need `batch_spec` to name an axis for the rows
        return axes

    @property
    def row_parts(self) -> int:
        """The number of GPUs over which each row is split."""
        return self.mesh_axes.get(_SEQUENCE, 1)

    @property
    def layout_table(self) -> Layouts:
        """The layouts, which by default are flat shards over all axes."""
        return Flat(tuple(self.mesh_axes)) if self.layouts is None else self.layouts

    def abstract_state(self, source: ModelSource, mesh: AnyMesh) -> TrainState:
        """Returns the model and its optimizer, as shapes in their layouts."""
        base = abstract(source, dtype=self.stored_dtype, quantize=self.quantize)
        if self.lora is None and _is_packed(source):
            raise ConfigError(
                "This model's weights are quantized, and so frozen. Give a LoRA rank, such as 16."
            )
        return self.placed(nnx.eval_shape(self.with_optimizer, base), mesh)

    def with_optimizer(self, model: Decoder) -> TrainState:
        """Applies the job's FP8, adapters and recomputation to `model`, and returns it with a new optimizer."""
        if self.fp8:
            model = with_fp8(model)
        if self.lora is not None:
            model = add_lora(model, self.lora_targets, rank=self.lora, rngs=nnx.Rngs(0))
        model.recompute = self.recompute
        model.deterministic = True
        tx = optimizer(OPTIMIZERS[self.optimizer]())
        return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=self.wrt)}

    def placed(self, state: TrainState, mesh: AnyMesh) -> TrainState:
        """Returns `state` in the job's layouts, with what is offloaded in host memory."""
        state = shard(state, self.layout_table, mesh=mesh)
        if self.offload == "optimizer":
            state["optimizer"] = shard(state["optimizer"], InMemory("host"), mesh=mesh)
        if self.offload == "weights":
            memories = {"*.lora.*": InMemory("device"), "*": InMemory("host")}
            state["model"] = shard(state["model"], memories, mesh=mesh)
        return state

    def abstract_batch(self, model: Decoder, mesh: AnyMesh) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes of a batch, with `rows` for each GPU or each group of GPUs that share their rows."""
        axes = _batch_axes(model, mesh)
        rows = self.rows * math.prod(mesh.shape[axis] for axis in axes)
        spec = PartitionSpec(axes or None)
        if self.row_parts > 1 and self.tokens % self.row_parts == 0:
            spec = PartitionSpec(axes or None, _SEQUENCE)
        ids = jax.ShapeDtypeStruct((rows, self.tokens), jnp.int32, sharding=NamedSharding(mesh, spec))
        batch = {"tokens": ids, "targets": ids}
        if self.packed:
            batch["segment_ids"] = ids
        return batch

    def batch_spec(self, tokens: jax.ShapeDtypeStruct | jax.Array) -> PartitionSpec | None:
        """Returns the `batch_spec` of `value_and_grad` for a batch like `tokens`, or None if rows are not split."""
        if self.row_parts == 1:
            return None
        assert isinstance(tokens.sharding, NamedSharding)
        return PartitionSpec(tokens.sharding.spec[0], _SEQUENCE)

    def step(self, tokens: jax.ShapeDtypeStruct | jax.Array) -> jax.stages.Wrapped:
        """Returns the jitted step, which maps `(model, optimizer, batch)` to `(model, optimizer, loss)`."""
        gradients = value_and_grad(
            lambda model, batch: -model.log_probs(**batch).mean(),
            wrt=self.wrt,
            batch_spec=self.batch_spec(tokens),
            gather_dtype=jnp.bfloat16,
            microbatches=self.microbatches,
        )

        def step(
            model: Decoder, optimizer: nnx.Optimizer, batch: Mapping[str, jax.Array]
        ) -> tuple[Decoder, nnx.Optimizer, jax.Array]:
            loss, grads = gradients(model, batch)
            optimizer.update(model, grads)
            return model, optimizer, loss

        return jax.jit(step, donate_argnums=(0, 1))


def _batch_axes(model: Decoder, mesh: AnyMesh) -> tuple[str, ...]:
    """Returns the mesh axes along which GPUs have different rows: all but "seq" and the tensor-parallel ones."""
    leaves, _ = flatten(model)
    flat_axes: set[str] = set()
    sharded_axes: set[str] = set()
    for layout, sharding in {current_layout(leaf.value) for leaf in leaves}:
        if layout:
            flat_axes.update(layout.axes)
        if isinstance(sharding, NamedSharding):
            sharded_axes.update(jax.tree.leaves(tuple(sharding.spec)))
    tensor_axes = sharded_axes - flat_axes
    return tuple(axis for axis in mesh.axis_names if axis not in tensor_axes and axis != _SEQUENCE)


def model_source(source: sources.Source, revision: str | None, quantizes: bool) -> ModelSource:
    """Returns the config that `source` is or has, or the checkpoint if its tensors' formats matter.

    With `quantizes`, the caller gives the weights a format of its own, so the stored formats do not matter.
    """
    config = _config_of(source, revision, quantizes)
    if config is None:
        checkpoint = sources.open(source, revision)
        keeps_formats = _is_packed(checkpoint) and not quantizes
        if keeps_formats or checkpoint.config is None:
            return checkpoint
        return checkpoint.config
    if _says_quantized(config) and not quantizes:
        raise ConfigError(
            "The config is that of a quantized model, whose sizes only its tensors show. "
            "Give its folder or Hub name, or a format to quantize to."
        )
    return config


def _config_of(source: sources.Source, revision: str | None, quantizes: bool) -> Mapping[str, Parsed] | None:
    """Returns the config of a dict, a JSON file or a folder, or None if the checkpoint has to be opened."""
    if isinstance(source, Mapping) and not isinstance(source, Checkpoint):
        return source
    if not isinstance(source, (str, os.PathLike)) or revision is not None:
        return None
    location = locate(source)
    if not location and os.fspath(source).lower().endswith(".json"):
        raise CheckpointError(
            f"There is no file {os.fspath(source)}. Give a config.json, a folder or a Hub name."
        )
    if not location:
        return None
    folder, file_name = location
    name = file_name or "config.json"
    if not name.lower().endswith(".json") or name.endswith(".index.json") or not folder.has(name):
        return None
    config = folder.json(name)
    if file_name is None and config and _says_quantized(config) and not quantizes:
        return None  # the folder's tensors show the formats
    return config


def _says_quantized(config: Mapping[str, Parsed]) -> bool:
    return bool(config.get("quantization_config") or config.get("quantization"))


def _is_packed(source: ModelSource) -> bool:
    return isinstance(source, Checkpoint) and any(view.format is not None for view in source.values())
