"""Attention of one token a sequence to its cache, on `mma.sync`. It reads the slots in use and no others.

    warp        up to 16 heads that share keys, up to 128 features of the values, and every `splits`-th
                tile of 16 slots, so that a single long sequence still fills the card
    registers   the queries, one tile's keys and values, and a running softmax
    shared      nothing: keys and values go from global memory straight into the operands

Each warp writes its own weighted mean and log-sum-exp, and a second launch merges those of the splits.
"""

import dataclasses
import math

import numpy as np

from shardax.kernels.mosaic.halves import LOWER_HALVES, UPPER_HALVES, half_for
from shardax.kernels.problems import Shaped
from shardax.kernels.ptx.builder import At, Kernel, Register, ThreadCode
from shardax.kernels.rounding import ceil_div

_TILE = 16  # of heads, and of slots
_WARPS = 4
_MOST_FEATURES = 128
_MOST_KEY_FEATURES = 256
_MOST_SPLITS = 64
_WARPS_PER_CORE = 8


def token_attention_obstacle(query: Shaped, entries: Shaped, value_dim: int) -> str | None:
    """Returns why the kernels cannot take `query` `[batch, heads, dim]` and these entries, or None if they can."""
    if query.dtype != entries.dtype or query.dtype.itemsize != 2:
        return f"the kernel takes bfloat16 or float16 for both, not {query.dtype} queries and a {entries.dtype} cache"
    dim = query.shape[-1]
    multiple = _MOST_FEATURES if value_dim > _MOST_FEATURES else 16
    if dim % 16 or dim > _MOST_KEY_FEATURES or value_dim % multiple or entries.shape[-1] % 16:
        return f"the kernel takes no keys of {dim} features with values of {value_dim}"
    return None


@dataclasses.dataclass(frozen=True)
class TokenAttention:
    """The two kernels for these shapes. The operands are described at `attend_to_cache`."""

    query: Shaped
    entries: Shaped
    value_dim: int
    scale: float
    cores: int

    @property
    def splits(self) -> int:
        """The warps that share a sequence's slots."""
        wanted = min(
            _MOST_SPLITS, _WARPS_PER_CORE * self.cores // self._shares, self.entries.shape[0] // _TILE
        )
        return max(1, wanted // _WARPS) * _WARPS

    def split_kernel(self) -> Kernel:
        """Returns the kernel that makes each split's mean `[batch, heads, splits, value dim]` and its log2-sum.

        Its arguments are the query, the entries, the rings, the lengths, the means and the log2-sums.
        """
        p = ThreadCode()
        _, heads, _ = self.query.shape
        group = self._group
        thread = p.copy("%tid.x")
        tiles = ceil_div(group, _TILE)
        parts = ceil_div(self.value_dim, _MOST_FEATURES)
        warp = p.copy("$0") * _WARPS + thread // 32
        split = warp % self.splits
        share = warp // self.splits
        part = share % parts
        tile = share // parts % tiles
        shared_head = share // (parts * tiles)
        row = shared_head // (heads // group)
        kv_head = shared_head % (heads // group)
        head_offsets = (0, 8) if group > 8 else (0,)
        within = [tile * _TILE + thread % 32 // 4 + offset for offset in head_offsets]
        own_heads = [shared_head * group + head.at_most(group - 1) for head in within]
        start, used = _slots_in_use(p, row, 2)
        width = self.entries.shape[2]
        ring = p.argument(1).advanced(start, 2 * (heads // group) * width).advanced(kv_head, 2 * width)
        softmax = _RunningSoftmax(self, thread % 32, own_heads, ring, part * _MOST_FEATURES)

        # Lanes run on together even without a tile of their own, and then store nothing.
        turns = (used + (_TILE * self.splits - 1)) // (_TILE * self.splits)
        with p.when(used > 0), p.loop(0, turns) as turn:  # an empty ring has no slot that could be read
            softmax.add((turn * self.splits + split) * _TILE, used)
        for index, (head, place) in enumerate(zip(own_heads, within, strict=True)):
            stored = (place < group) & (split * _TILE < used)
            means = p.argument(4).advanced(head * self.splits + split, 4 * self.value_dim)
            log_sum = softmax.store(index, means.advanced(part, 4 * _MOST_FEATURES), stored)
            writes_log_sum = stored & (part + thread % 4).equals(0)
            target = At(p.argument(5).advanced(head * self.splits + split, 4))
            p.emit("st.global.b32", target, log_sum, when=writes_log_sum)
        blocks = self._shares * self.splits // _WARPS
        return Kernel("token_attention", p.text(), blocks, 32 * _WARPS, 0)

    def merge_kernel(self) -> Kernel:
        """Returns the kernel that merges the splits into the output and its log-sum-exp `[batch, heads]`.

        Its arguments are the means, the log2-sums, the rings, the lengths, the output and the log-sum-exp.
        """
        p = ThreadCode()
        batch, heads, _ = self.query.shape
        parts = ceil_div(self.value_dim, _MOST_FEATURES)
        head = p.copy("$0") // parts
        feature = p.copy("$0") % parts * _MOST_FEATURES + p.copy("%tid.x")
        _, used = _slots_in_use(p, head // heads, 2)
        means = p.argument(0).advanced(head, 4 * self.splits * self.value_dim)
        means = means.advanced(feature.at_most(self.value_dim - 1), 4)
        log_sums = p.argument(1).advanced(head, 4 * self.splits)
        pairs = [(p.copy(0.0), p.copy(-math.inf)) for _ in range(self.splits)]
        maximum = p.copy(-math.inf)
        total = p.copy(0.0)
        output = p.copy(0.0)
        for split, (mean, log_sum) in enumerate(pairs):
            p.emit("ld.global.nc.b32", mean, At(means, 4 * split * self.value_dim), when=used > split * _TILE)
            p.emit("ld.global.nc.b32", log_sum, At(log_sums, 4 * split), when=used > split * _TILE)
            maximum = p.value("max.f32", maximum, log_sum)
        for mean, log_sum in pairs:
            weight = _exp2_of_difference(log_sum, maximum)
            total = p.value("add.rn.f32", total, weight)
            output = p.value("fma.rn.f32", weight, mean, output)
        output = p.value("mul.rn.f32", output, p.value("rcp.approx.ftz.f32", total))
        target = At(p.argument(4).advanced(head * self.value_dim + feature, 2))
        rounded = half_for(self.query.dtype).pack(output, output)
        p.emit("st.global.b16", target, rounded, when=feature < self.value_dim)
        log_sum = p.value("mul.rn.f32", _log_sum(maximum, total), math.log(2))
        p.emit("st.global.b32", At(p.argument(5).advanced(head, 4)), log_sum, when=feature.equals(0))
        return Kernel("merge_attention", p.text(), batch * heads * parts, _MOST_FEATURES, 0)

    @property
    def _group(self) -> int:
        """The heads that share one head of keys and values."""
        return self.query.shape[1] // self.entries.shape[1]

    @property
    def _shares(self) -> int:
        """The warps that each split takes."""
        tiles = ceil_div(self._group, _TILE)
        parts = ceil_div(self.value_dim, _MOST_FEATURES)
        return self.query.shape[0] * self.entries.shape[1] * tiles * parts


class _RunningSoftmax:
    """One warp's online softmax. Lane `4g + t` has the heads `g` and `g + 8`, and features stay in load order."""

    def __init__(
        self,
        shapes: TokenAttention,
        lane: Register,
        heads: list[Register],
        ring: Register,
        first_feature: Register,
    ) -> None:
        p = lane.program
        dim = shapes.query.shape[2]
        _, kv_heads, width = shapes.entries.shape
        self.p = p
        self.half = half_for(shapes.query.dtype)
        self.pitch = 2 * kv_heads * width
        self.g = lane // 4
        self.t = lane % 4
        self.scale = shapes.scale / math.log(2)
        self.dim = dim
        self.features = min(shapes.value_dim, _MOST_FEATURES)
        # How many words one load takes.
        self.key_words = math.gcd(4, dim // 8)
        self.value_words = math.gcd(4, self.features // 16)
        self.keys = ring.advanced(self.t, 4 * self.key_words)
        values = ring.advanced(first_feature + (width - shapes.value_dim), 2)
        self.values = values.advanced(self.g, 4 * self.value_words)
        queries = p.argument(0).advanced(self.t, 4 * self.key_words)
        self.queries = [self._load_key(queries.advanced(head, 2 * dim)) for head in heads]
        zero = p.copy(0)
        if len(heads) == 1:  # the operand has a place for two
            self.queries.append([zero] * (dim // 8))
        self.sums = [[p.copy(0.0) for _ in range(4)] for _ in range(self.features // 8)]
        self.maxima = [p.copy(float(np.finfo(np.float32).min)) for _ in heads]
        self.totals = [p.copy(0.0) for _ in heads]

    def add(self, first: Register, used: Register) -> None:
        """Adds the 16 slots from `first`. In place of those that are not `used` it reads the last, with no weight."""
        p = self.p
        last = used - 1
        slots = [first + 2 * self.t + offset for offset in (0, 1, 8, 9)]
        keys = []
        for offset in (0, 8):
            slot = (first + self.g + offset).at_most(last)
            keys.append(self._load_key(self.keys.advanced(slot, self.pitch)))
        values = [self._load_value(self.values.advanced(slot.at_most(last), self.pitch)) for slot in slots]

        scores = [[p.copy(0.0) for _ in range(4)] for _ in keys]
        for word in range(0, self.dim // 8, 2):
            left = [head[word + second] for second in (0, 1) for head in self.queries]
            for tile, right in zip(scores, keys, strict=True):
                self.half.mma(tile, left, right[word : word + 2])

        weights = [p.copy(0)] * 4
        for head in range(len(self.maxima)):
            weights[head::2] = self._update(head, _of_head(scores, head), slots, used)

        for feature, tile in enumerate(self.sums):
            a, b, c, d = (slot[feature // 2] for slot in values)
            halves = UPPER_HALVES if feature % 2 else LOWER_HALVES
            self.half.mma(tile, weights, [p.permute(a, b, halves), p.permute(c, d, halves)])

    def _update(
        self, head: int, scores: list[Register], slots: list[Register], used: Register
    ) -> list[Register]:
        """Brings a head's maximum, total and sums up to date with four `scores`, and returns their weights in pairs."""
        p = self.p
        maximum = self.maxima[head]
        total = self.totals[head]
        scores = [p.value("mul.rn.f32", score, self.scale) for score in scores]
        scores = [p.select(slot < used, score, -math.inf) for slot, score in zip(slots, scores, strict=True)]
        new_maximum = _over_quad("max.f32", [maximum, *scores])
        weights = [_exp2_of_difference(score, new_maximum) for score in scores]
        decay = _exp2_of_difference(maximum, new_maximum)
        maximum.assign(new_maximum)
        for carried in (total, *_of_head(self.sums, head)):
            p.emit("mul.rn.f32", carried, carried, decay)
        for weight in weights:
            p.emit("add.rn.f32", total, total, weight)
        return [self.half.pack(*weights[:2]), self.half.pack(*weights[2:])]

    def store(self, head: int, address: Register, when: Register) -> Register:
        """Writes the mean of the lane's first or second head, and returns its log2-sum."""
        p = self.p
        run = 2 * self.value_words
        total = _over_quad("add.rn.f32", [self.totals[head]])
        address = address.advanced(self.t, 8 * run)
        inverse = p.value("rcp.approx.ftz.f32", total)
        for first in range(0, len(self.sums), run):
            found = [tile[2 * head + odd] for odd in (0, 1) for tile in self.sums[first : first + run]]
            for place in range(0, len(found), 4):
                means = [p.value("mul.rn.f32", one, inverse) for one in found[place : place + 4]]
                p.emit("st.global.v4.b32", At(address, 4 * (8 * first + place)), means, when=when)
        return _log_sum(self.maxima[head], total)

    def _load_key(self, address: Register) -> list[Register]:
        """Loads the lane's share of a key or a query, which four lanes hold together."""
        words = []
        for start in range(0, 2 * self.dim, 16 * self.key_words):
            words += self.p.load("global.nc", At(address, start), self.key_words)
        return words

    def _load_value(self, address: Register) -> list[Register]:
        """Loads the lane's share of a value, which eight lanes hold together."""
        words = []
        for start in range(0, 2 * self.features, 32 * self.value_words):
            words += self.p.load("global.nc", At(address, start), self.value_words)
        return words


def _of_head(tiles: list[list[Register]], head: int) -> list[Register]:
    """Returns the registers of `mma` results that belong to the lane's first or second head."""
    registers = []
    for tile in tiles:
        registers += tile[2 * head : 2 * head + 2]
    return registers


def _slots_in_use(p: ThreadCode, row: Register, rings_argument: int) -> tuple[Register, Register]:
    """Returns a sequence's first slot and how many it has filled. The lengths are the argument after the rings."""
    start, size = p.load("global.nc", At(p.argument(rings_argument).advanced(row, 8)), 2)
    (length,) = p.load("global.nc", At(p.argument(rings_argument + 1).advanced(row, 4)), 1)
    return start, size.at_most(length)


def _over_quad(opcode: str, values: list[Register]) -> Register:
    """Returns `values` reduced within a lane, and then over the four lanes of a head."""
    p = values[0].program
    result, *others = values
    for other in others:
        result = p.value(opcode, result, other)
    for distance in (1, 2):
        result = p.value(opcode, result, p.value("shfl.sync.bfly.b32", result, distance, 31, -1))
    return result


def _exp2_of_difference(score: Register, maximum: Register) -> Register:
    p = score.program
    return p.value("ex2.approx.ftz.f32", p.value("sub.rn.f32", score, maximum))


def _log_sum(maximum: Register, total: Register) -> Register:
    return maximum.program.value("add.rn.f32", maximum, maximum.program.value("lg2.approx.ftz.f32", total))
