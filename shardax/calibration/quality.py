"""`quality`: how far a quantized model's predictions are from the dense model's, and which weights cause that."""

import dataclasses
import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from shardax.aliases import Tree
from shardax.calibration.costs import costs_of
from shardax.calibration.forward import Run, for_inference
from shardax.calibration.rows import Rows, batches_of, host_rows
from shardax.calibration.subject import Subject, call, ready
from shardax.errors import ConfigError, MissingSourceError, QuantizationError, ShapeMismatchError
from shardax.io.transfer.progress import Progress, reporter
from shardax.layouts.ambient_mesh import without_mesh
from shardax.layouts.features import kernel_shape
from shardax.layouts.tree_moves import shard
from shardax.layouts.trees import Leaf, copy_of, flatten
from shardax.models.auto_meshes import mesh_of, on_auto_mesh
from shardax.nn.matrices import Matrix
from shardax.quant.packed import PackedArray
from shardax.shown import Shown

_TEXT_SHAPE = (16, 512)  # the rows that are taken from a text file
_COST_BATCHES = 2  # the weights' costs are estimated on so many batches


@dataclasses.dataclass(frozen=True)
class WeightCost:
    """One packed weight: its format, its size, and an estimate of the KL divergence that it would cause alone."""

    format: str
    nbytes: int
    kl: float


@dataclasses.dataclass(frozen=True, repr=False)
class Quality(Shown):
    """What `sx.quality` found. Print it, or let Jupyter draw it.

    Attributes:
        tokens: How many predictions were scored.
        perplexity: The perplexity of the quantized model.
        dense_perplexity: The perplexity of the dense model.
        kl: The mean KL divergence of the quantized model's predictions from the dense model's, in nats.
        top_token_agreement: The share of predictions in which both find the same token likeliest.
        nbytes: The bytes of all weights of the quantized model.
        weights: Each packed weight by its path, the costliest first.
    """

    tokens: int
    perplexity: float
    dense_perplexity: float
    kl: float
    top_token_agreement: float
    nbytes: int
    weights: Mapping[str, WeightCost]

    def __repr__(self) -> str:
        return str(self._figure().text)


def quality(
    dense: Tree, packed: Tree, rows: Rows, *, run: Run | None = None, progress: Progress = None
) -> Quality:
    """Scores a quantized language model against its dense one.

        report = sx.quality(dense, packed, "held-out.txt")
        report.kl, report.perplexity, report.weights

    Args:
        dense: The model before it was quantized, in any layout.
        packed: The quantized model, on the same devices.
        rows: Tokens `[rows, time]`, or the path of a text file, of which 8,192 tokens are taken. Use other text than
            that of the calibration.
        run: Maps a model and a batch of rows to logits `[rows, time, vocab]`. By default the model is called.
        progress: True for a bar, or a function of `(done, message)`.
    """
    tokens = host_rows(rows, dense, _TEXT_SHAPE)
    if not isinstance(tokens, np.ndarray) or tokens.dtype.kind not in "iu" or tokens.shape[1:] < (2,):
        raise ConfigError("A quality report takes integer tokens [rows, time], with at least two in a row.")
    mesh = mesh_of(dense)
    if mesh_of(packed) != mesh:
        packed = shard(packed, jax.P() if mesh else None, mesh=mesh)
    dense_leaves, _ = flatten(dense)
    packed_leaves, _ = flatten(packed)
    pairs = _paired(dense_leaves, packed_leaves)
    readings = {index: Matrix(leaf.value.features, leaf.value.transposed) for index, leaf in pairs.items()}
    subject = Subject(dense, tokens, run, readings)
    shape = jax.tree.leaves(subject.forward.result_shapes)[0].shape
    if len(shape) != 3:
        raise ConfigError(f"Expected logits [rows, time, vocab], but the model gives {shape}. Pass `run=`.")

    models = (_for_scoring(dense), _for_scoring(packed))
    batches = batches_of(tokens, subject.devices)
    with without_mesh(), reporter(progress, len(batches) + 1, "Scoring") as report:
        sums = np.zeros(4)
        for done, batch in enumerate(batches, 1):
            sums += subject.devices.read(_scores(*models, batch, run or call))
            report(done, "predictions")
        costs = costs_of(subject, subject.batches[:_COST_BATCHES], lambda index: ready(pairs[index].value))
        report(len(batches) + 1, "weights")

    count = tokens[:, 1:].size
    loss, dense_loss, kl, agreement = (sums / count).tolist()
    weights = {}
    for index in sorted(costs, key=lambda index: -costs[index]):
        leaf = pairs[index]
        weights[leaf.path] = WeightCost(str(leaf.value.format), _nbytes(leaf), costs[index])
    return Quality(
        tokens=count,
        perplexity=float(np.exp(loss)),
        dense_perplexity=float(np.exp(dense_loss)),
        kl=kl,
        top_token_agreement=agreement,
        nbytes=sum(_nbytes(leaf) for leaf in packed_leaves if leaf.role == "parameter"),
        weights=weights,
    )


def _for_scoring(model: Tree) -> Tree:
    """Returns a copy of `model` without dropout, on a mesh with Auto axes."""
    copy = for_inference(copy_of(model))
    return on_auto_mesh(copy)[0]


def _paired(dense: list[Leaf], packed: list[Leaf]) -> dict[int, Leaf]:
    """Returns each weight that is packed in the second model alone, by its index among the first one's leaves."""
    indices = {leaf.path: index for index, leaf in enumerate(dense)}
    pairs = {}
    for leaf in packed:
        if not isinstance(leaf.value, PackedArray):
            continue
        original = dense[indices[leaf.path]] if leaf.path in indices else None
        if original is None or kernel_shape(original.value) != kernel_shape(leaf.value):
            raise MissingSourceError(
                f"The dense model has no {leaf.path} of the shape {kernel_shape(leaf.value)} to compare with."
            )
        if not isinstance(original.value, PackedArray):
            pairs[indices[leaf.path]] = leaf
    if not pairs:
        raise QuantizationError(
            "No weight is packed in the second model and dense in the first. Pass that first."
        )
    return pairs


def _nbytes(leaf: Leaf) -> int:
    parts = leaf.value.parts().values() if isinstance(leaf.value, PackedArray) else [leaf]
    return sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)


@functools.partial(jax.jit, static_argnums=3)
def _scores(dense: Tree, packed: Tree, tokens: jax.Array, run: Run) -> jax.Array:
    """Returns four sums over a batch: the packed model's loss, the dense one's, the KL divergence and agreements."""

    def log_probs(model: Tree) -> jax.Array:
        logits = jax.tree.leaves(run(model, tokens))[0]
        return jax.nn.log_softmax(logits[:, :-1].astype(jnp.float32))

    def loss(log_probs: jax.Array) -> jax.Array:
        return -jnp.take_along_axis(log_probs, tokens[:, 1:, None], axis=-1).sum()

    reference = log_probs(dense)
    quantized = log_probs(packed)
    if quantized.shape != reference.shape:
        raise ShapeMismatchError(
            f"The dense model has a vocabulary of {reference.shape[-1]}, and the packed one of {quantized.shape[-1]}. "
            "Compare a model with the one that it was quantized from."
        )
    kl = jnp.where(reference > -jnp.inf, jnp.exp(reference) * (reference - quantized), 0).sum()
    losses = [loss(quantized), loss(reference)]
    agreements = (reference.argmax(-1) == quantized.argmax(-1)).sum()
    return jnp.stack([*losses, kl, agreements])
