"""Shares a budget of bytes among weights, so that their total loss is low."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Option(NamedTuple):
    """The size of a weight in one format, and the loss that it then causes."""

    nbytes: int
    cost: float


class _Upgrade(NamedTuple):
    """A change of one weight from its option `old` to the larger option `new`. The best sorts first."""

    cost_change_per_byte: float
    weight: int
    old: int
    new: int


def allocated(options: Sequence[Sequence[Option]], budget: float) -> list[int]:
    """Returns the index of an option for each weight. The smallest options must fit the `budget` together.

    It starts from the smallest, and greedily takes the upgrade that saves most for each byte and still fits.
    """
    chosen = [choices.index(min(choices)) for choices in options]
    bytes_left = budget - sum(min(choices).nbytes for choices in options)
    upgrades: list[_Upgrade] = []

    def push_upgrades(weight: int) -> None:
        current = options[weight][chosen[weight]]
        for index, option in enumerate(options[weight]):
            if option.nbytes > current.nbytes and option.cost < current.cost:
                change = (option.cost - current.cost) / (option.nbytes - current.nbytes)
                heapq.heappush(upgrades, _Upgrade(change, weight, chosen[weight], index))

    for weight in range(len(options)):
        push_upgrades(weight)
    while upgrades:
        _, weight, old, new = heapq.heappop(upgrades)
        extra_bytes = options[weight][new].nbytes - options[weight][old].nbytes
        if chosen[weight] == old and extra_bytes <= bytes_left:
            chosen[weight] = new
            bytes_left -= extra_bytes
            push_upgrades(weight)
    return chosen
