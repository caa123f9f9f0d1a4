"""Rough figures for a job that has not been compiled. They only decide what the search compiles next."""

import dataclasses
import math
from typing import NamedTuple

from shardax.models.decoder import Decoder
from shardax.models.layers.routed import Routed
from shardax.parallel.recompute import keeps_logits
from shardax.sizing import prices
from shardax.sizing.collectives import Collective
from shardax.sizing.gpus import Gpu
from shardax.sizing.jobs import Job
from shardax.sizing.kernel_work import MatmulWork, Work
from shardax.sizing.meshes import Parallelism
from shardax.sizing.model_flops import matrices_met, mixing_flops

_ACTIVATION_BYTES = 2
_OTHER_KERNELS = 0.2  # their time, as a share of the matmuls'
_LIVE_LAYERS = 3  # the activations of about so many layers are alive while one is differentiated
_HIDDEN_BY_DEFAULT = 0.5  # the share of the weights' traffic that kernels hide without the overlap options


class Guess(NamedTuple):
    """A job's bytes on each GPU, and the seconds of its step."""

    nbytes: float
    seconds: float


@dataclasses.dataclass(frozen=True)
class MatrixTotals:
    """Sums over some of a model's matrices.

    Attributes:
        stored: Their entries.
        met: The entries that one token is multiplied by.
        outputs: The features that they give for one token.
    """

    stored: float
    met: float
    outputs: float


class Guesser:
    """Guesses for jobs that train `model` on `tokens` for each GPU, with `state_bytes` on all GPUs together."""

    def __init__(self, model: Decoder, gpu: Gpu, tokens: float, state_bytes: float) -> None:
        self._architecture = model.architecture
        self._gpu = gpu
        self._tokens = tokens
        self._state_bytes = state_bytes
        self._stream = len(model.architecture.layers) * model.architecture.hidden
        self._head = model.architecture.vocab * model.architecture.hidden

        mixer_names = {f".{layer.mixer.name}." for layer in model.architecture.layers}
        sums = {name: [0.0, 0.0, 0.0] for name in ("mixers", "experts", "others")}
        for leaf, share in matrices_met(model):
            if not leaf.path.startswith("layers."):
                continue
            kind = "mixers" if any(name in leaf.path for name in mixer_names) else "others"
            total = sums["experts" if ".experts." in leaf.path else kind]
            size = math.prod(leaf.shape)
            total[0] += size
            total[1] += share * size
            total[2] += share * size / leaf.shape[-2]
        self._mixers = MatrixTotals(*sums["mixers"])
        self._experts = MatrixTotals(*sums["experts"])
        self._others = MatrixTotals(*sums["others"])

    def guess(self, job: Job, split: Parallelism) -> Guess:
        """Returns the guess for `job`, whose mesh is `split`."""
        compute = self._compute_seconds(job)
        weights = job.microbatches * self._weight_seconds(job, split)
        hidden = min(weights if job.overlap else _HIDDEN_BY_DEFAULT * weights, compute)
        exposed = weights - (1 - prices.CONTENTION) * hidden + self._activation_seconds(job, split)
        return Guess(self._nbytes(job, split), compute + exposed)

    def _nbytes(self, job: Job, split: Parallelism) -> float:
        layers = len(self._architecture.layers)
        products = self._mixers.outputs + self._experts.outputs + self._others.outputs
        kept = {
            "attention": self._stream,
            "projections": self._stream + self._mixers.outputs,
            "selective": products,
            "none": 3 * products,  # some of it in float32
        }
        features = kept.get(str(job.recompute), 0) + _LIVE_LAYERS * products / layers
        if job.recompute != "offload":
            features += self._stream * split.tp
        if keeps_logits(job.recompute) and job.lora is None:
            features += self._architecture.vocab
        activations = _ACTIVATION_BYTES * features * self._tokens / job.microbatches

        layer = (self._mixers.stored + self._others.stored + self._experts.stored / split.ep) / layers
        gathered = (2 if job.lora else 6) * (layer + self._head) / split.tp
        shards = split.fsdp * split.seq * split.ep * split.tp
        return self._state_bytes / shards + gathered + activations

    def _compute_seconds(self, job: Job) -> float:
        layers = self._mixers.met + self._experts.met + self._others.met
        again = {"projections": layers - self._mixers.met, "selective": 0, "none": 0}
        met = (2 if job.lora else 3) * (layers + self._head) + again.get(str(job.recompute), layers)
        mixing = sum(mixing_flops(layer.mixer, job.tokens) for layer in self._architecture.layers)
        attention_passes = 4.5 if job.recompute in ("full", "offload") else 3.5
        others = _OTHER_KERNELS * (2 if job.recompute == "none" else 1)  # it stores what others fuse
        products = (
            MatmulWork("fp8" if job.fp8 else "bf16", 2 * met * self._tokens),
            MatmulWork("bf16", others * 2 * met * self._tokens),
            MatmulWork("flash backward", attention_passes * mixing * self._tokens),
        )
        seconds = prices.kernel_seconds(Work(0, products), self._gpu)
        if job.recompute == "offload":
            seconds += prices.host_seconds(_ACTIVATION_BYTES * self._stream * self._tokens, self._gpu)
        return seconds

    def _weight_seconds(self, job: Job, split: Parallelism) -> float:
        """Returns the time of one microbatch's two gathers in bfloat16, and of its gradients in float32."""
        dense = (self._mixers.stored + self._others.stored + self._head) / split.tp
        experts = self._experts.stored / split.ep
        each = 4 if job.lora else 8
        seconds = self._seconds("all-gather", each * dense, split.group("fsdp", "seq", "ep"))
        seconds += self._seconds("all-gather", each * experts, split.group("fsdp", "seq"))
        if job.lora is None:
            shard = dense / (split.fsdp * split.seq * split.ep) + experts / (split.fsdp * split.seq)
            seconds += self._seconds("all-reduce", 2 * 4 * shard, split.group("replica"))
        return seconds

    def _activation_seconds(self, job: Job, split: Parallelism) -> float:
        """Returns the time in which activations travel, which nothing hides."""
        passes = 2 if job.recompute in ("selective", "none") else 3
        stream = passes * _ACTIVATION_BYTES * self._stream * self._tokens
        feed_forwards = (layer.feed_forward for layer in self._architecture.layers)
        active = max((part.active for part in feed_forwards if isinstance(part, Routed)), default=0)
        seconds = self._seconds("all-reduce", 4 * split.tp * stream, split.group("tp"))
        seconds += self._seconds("all-to-all", 3 * active * stream, split.group("ep"))
        return seconds + self._seconds("all-to-all", 3 * stream, split.group("seq")[:8])

    def _seconds(self, kind: str, nbytes: float, group: tuple[int, ...]) -> float:
        if len(group) == 1 or not nbytes:
            return 0
        sent = round(nbytes * (len(group) - 1) / len(group))
        return prices.collective_seconds(Collective(kind, sent, group), self._gpu)
