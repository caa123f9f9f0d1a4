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
from shardax.sizing.model_flops import active_matrices, mixing_flops

_ACTIVATION_BYTES = 2
_FLOAT32_BYTES = 4
_OTHER_KERNELS = 0.2  # their time, as a share of the matmuls'
_LIVE_LAYERS = 3  # the activations of about so many layers are alive while one is differentiated
# The share of the weights' traffic that overlaps with kernels without the overlap options.
_OVERLAPPED_BY_DEFAULT = 0.5


class Guess(NamedTuple):
    """A job's bytes on each GPU, and the seconds of its step."""

    nbytes: float
    seconds: float


@dataclasses.dataclass
class MatrixTotals:
    """Sums over some of a model's matrices.

    Attributes:
        stored: The number of their elements.
        active: The number of elements that one token is multiplied by.
        outputs: The number of features that they produce for one token.
    """

    stored: float = 0.0
    active: float = 0.0
    outputs: float = 0.0

    def add(self, shape: tuple[int, ...], active_share: float) -> None:
        """Counts a weight `[..., in, out]`."""
        size = math.prod(shape)
        self.stored += size
        self.active += active_share * size
        self.outputs += active_share * size / shape[-2]


class Guesser:
    """Guesses for jobs that train `model` on `tokens` for each GPU, with `state_bytes` on all GPUs together."""

    def __init__(self, model: Decoder, gpu: Gpu, tokens: float, state_bytes: float) -> None:
        architecture = model.architecture
        self._architecture = architecture
        self._gpu = gpu
        self._tokens = tokens
        self._state_bytes = state_bytes
        self._layer_inputs = len(architecture.layers) * architecture.hidden  # their features for one token
        self._head_size = architecture.vocab * architecture.hidden

        self._mixers = MatrixTotals()
        self._experts = MatrixTotals()
        self._others = MatrixTotals()
        mixer_names = {f".{layer.mixer.name}." for layer in architecture.layers}
        for leaf, share in active_matrices(model):
            if not leaf.path.startswith("layers."):
                continue
            if ".experts." in leaf.path:
                self._experts.add(leaf.shape, share)
            elif any(name in leaf.path for name in mixer_names):
                self._mixers.add(leaf.shape, share)
            else:
                self._others.add(leaf.shape, share)

    def guess(self, job: Job, parallelism: Parallelism) -> Guess:
        """Returns the guess for `job`, whose mesh is `parallelism`."""
        compute = self._compute_seconds(job)
        weight_traffic = job.microbatches * self._weight_seconds(job, parallelism)
        overlapped_share = 1 if job.overlap else _OVERLAPPED_BY_DEFAULT
        overlapped = min(overlapped_share * weight_traffic, compute)
        exposed = weight_traffic - (1 - prices.CONTENTION) * overlapped
        exposed += self._activation_seconds(job, parallelism)
        return Guess(self._nbytes(job, parallelism), compute + exposed)

    def _nbytes(self, job: Job, parallelism: Parallelism) -> float:
        """Returns the bytes of a GPU's shard of the state, of the weights that it gathers and of its activations."""
        experts = self._experts.stored / parallelism.ep
        layer_size = (self._mixers.stored + self._others.stored + experts) / len(self._architecture.layers)
        bytes_per_weight = 2 if job.lora else 6  # in bfloat16, with a float32 gradient unless it is frozen
        gathered = bytes_per_weight * (layer_size + self._head_size) / parallelism.tp
        shards = parallelism.fsdp * parallelism.seq * parallelism.ep * parallelism.tp
        return self._state_bytes / shards + gathered + self._activation_bytes(job, parallelism)

    def _activation_bytes(self, job: Job, parallelism: Parallelism) -> float:
        outputs = self._mixers.outputs + self._experts.outputs + self._others.outputs
        saved = {
            "attention": self._layer_inputs,
            "projections": self._layer_inputs + self._mixers.outputs,
            "selective": outputs,
            "none": 3 * outputs,  # some of it in float32
        }
        features = saved.get(str(job.recompute), 0)
        features += _LIVE_LAYERS * outputs / len(self._architecture.layers)
        if job.recompute != "offload":
            features += self._layer_inputs * parallelism.tp
        if keeps_logits(job.recompute) and job.lora is None:
            features += self._architecture.vocab
        return _ACTIVATION_BYTES * features * self._tokens / job.microbatches

    def _compute_seconds(self, job: Job) -> float:
        """Returns the time of the kernels, and of offloading the layers' inputs."""
        matmul_flops = 2 * self._multiplied_weights(job) * self._tokens
        other_share = _OTHER_KERNELS
        if job.recompute == "none":  # it stores what the other policies fuse
            other_share *= 2
        mixing = sum(mixing_flops(layer.mixer, job.tokens) for layer in self._architecture.layers)
        attention_passes = 4.5 if job.recompute in ("full", "offload") else 3.5
        products = (
            MatmulWork("fp8" if job.fp8 else "bf16", matmul_flops),
            MatmulWork("bf16", other_share * matmul_flops),
            MatmulWork("flash backward", attention_passes * mixing * self._tokens),
        )
        seconds = prices.kernel_seconds(Work(0, products), self._gpu)
        if job.recompute == "offload":
            seconds += prices.host_seconds(_ACTIVATION_BYTES * self._layer_inputs * self._tokens, self._gpu)
        return seconds

    def _multiplied_weights(self, job: Job) -> float:
        """Returns how many weights a token is multiplied by in all passes together, with recomputation."""
        in_layers = self._mixers.active + self._experts.active + self._others.active
        if job.recompute in ("selective", "none"):
            recomputed = 0.0
        elif job.recompute == "projections":
            recomputed = in_layers - self._mixers.active
        else:
            recomputed = in_layers
        passes = 2 if job.lora else 3  # frozen weights get no gradient
        return passes * (in_layers + self._head_size) + recomputed

    def _weight_seconds(self, job: Job, parallelism: Parallelism) -> float:
        """Returns the time to gather the weights for one microbatch, and to reduce their gradients."""
        dense = (self._mixers.stored + self._others.stored + self._head_size) / parallelism.tp
        experts = self._experts.stored / parallelism.ep
        dense_group = parallelism.group("fsdp", "seq", "ep")
        expert_group = parallelism.group("fsdp", "seq")
        bytes_per_weight = 4 if job.lora else 8  # twice in bfloat16, and unless it is frozen once in float32
        seconds = self._seconds("all-gather", bytes_per_weight * dense, dense_group)
        seconds += self._seconds("all-gather", bytes_per_weight * experts, expert_group)
        if job.lora is None:
            shard = dense / len(dense_group) + experts / len(expert_group)
            seconds += self._seconds("all-reduce", 2 * _FLOAT32_BYTES * shard, parallelism.group("replica"))
        return seconds

    def _activation_seconds(self, job: Job, parallelism: Parallelism) -> float:
        """Returns the time of the collectives on activations, which no kernel overlaps."""
        passes = 2 if job.recompute in ("selective", "none") else 3
        nbytes = passes * _ACTIVATION_BYTES * self._layer_inputs * self._tokens
        feed_forwards = (layer.feed_forward for layer in self._architecture.layers)
        active_experts = max((part.active for part in feed_forwards if isinstance(part, Routed)), default=0)
        seconds = self._seconds("all-reduce", 4 * parallelism.tp * nbytes, parallelism.group("tp"))
        seconds += self._seconds("all-to-all", 3 * active_experts * nbytes, parallelism.group("ep"))
        seconds += self._seconds("all-to-all", 3 * nbytes, parallelism.group("seq")[:8])
        return seconds

    def _seconds(self, kind: str, nbytes: float, group: tuple[int, ...]) -> float:
        """Returns the time of a collective on an array of `nbytes`, of which each GPU keeps its own share."""
        if len(group) == 1 or not nbytes:
            return 0
        sent = round(nbytes * (len(group) - 1) / len(group))
        return prices.collective_seconds(Collective(kind, sent, group), self._gpu)
