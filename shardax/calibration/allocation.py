"""Spending a number of bytes on the weights where they lower the loss most."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Option(NamedTuple):
    """What one format for a weight takes, and what it loses."""

    nbytes: int
    cost: float


def allocated(options: Sequence[Sequence[Option]], budget: float) -> list[int]:
    """Returns the index of an option for each weight. The smallest ones must fit the `budget` together.

    It starts from those, and always takes the step that saves most for each byte, among the steps that still fit.
    """
    chosen = [own.index(min(own)) for own in options]
    left = budget - sum(min(own).nbytes for own in options)
    steps: list[tuple[float, int, int, int]] = []

    def offer_steps(weight: int) -> None:
        now = options[weight][chosen[weight]]
        for index, option in enumerate(options[weight]):
            if option.nbytes > now.nbytes and option.cost < now.cost:
                gain = (now.cost - option.cost) / (option.nbytes - now.nbytes)
                heapq.heappush(steps, (-gain, weight, chosen[weight], index))

    for weight in range(len(options)):
        offer_steps(weight)
    while steps:
        _, weight, start, end = heapq.heappop(steps)
        extra = options[weight][end].nbytes - options[weight][start].nbytes
        if chosen[weight] == start and extra <= left:
            chosen[weight] = end
            left -= extra
            offer_steps(weight)
    return chosen
