"""Views that are joined along an axis, dense or packed."""

import bisect
import itertools
import math
from collections.abc import Sequence

from shardax.errors import RuleError
from shardax.geometry.box import Box
from shardax.geometry.index_maps import IndexMap
from shardax.io.views.packed_view import PackedView
from shardax.io.views.steps import Step
from shardax.io.views.view import Resolved, View


class Joined(View):
    """Dense views side by side along one axis. View `i` lies between `edges[i]` and `edges[i + 1]` there."""

    __slots__ = ("axis", "edges", "views")

    def __init__(self, views: Sequence[View], axis: int) -> None:
        self.views = tuple(views)
        self.axis = axis
        self.dtype = views[0].dtype
        self.edges = list(itertools.accumulate((view.shape[axis] for view in views), initial=0))
        self.shape = (*views[0].shape[:axis], self.edges[-1], *views[0].shape[axis + 1 :])

    def resolve(self, index_map: IndexMap, after: tuple[Step, ...] = ()) -> Resolved:
        # Along the first axis each view is one flat interval, so a map that stays inside one only shifts.
        if self.axis == 0:
            row = math.prod(self.shape[1:])
            index = bisect.bisect_right(self.edges, index_map.source // row) - 1
            if index_map.end <= self.edges[index + 1] * row:
                shifted = index_map._replace(source=index_map.source - self.edges[index] * row)
                yield from self.views[index].resolve(shifted, after)
                return
        bounds = list(index_map.bounds(self.shape))
        first = bisect.bisect_right(self.edges, min(box.offsets[self.axis] for box in bounds)) - 1
        last = bisect.bisect_left(self.edges, max(box.ends[self.axis] for box in bounds))
        for view, edge in zip(self.views[first:last], self.edges[first:last], strict=True):
            offsets = tuple(edge if axis == self.axis else 0 for axis in range(self.ndim))
            for part in index_map.clipped(self.shape, Box(offsets, view.shape)):
                yield from view.resolve(part, after)

    def _bases(self) -> Sequence[View]:
        return self.views


def concatenate(views: Sequence[View], axis: int) -> View:
    """Returns the views joined along an axis that they have."""
    first = views[0]
    axis = first._axis(axis)
    for view in views:
        same_other_axes = (
            view.shape[:axis] == first.shape[:axis] and view.shape[axis + 1 :] == first.shape[axis + 1 :]
        )
        if (
            not same_other_axes
            or view.ndim != first.ndim
            or (view.dtype, view.format) != (first.dtype, first.format)
        ):
            raise RuleError(
                f"{first} and {view} cannot be joined: they need one dtype, one format and equal sizes "
                f"off axis {axis}."
            )
    if isinstance(first, PackedView):
        return _concatenate_packed(first, views, axis)
    return Joined(views, axis)


def stack(views: Sequence[View], axis: int) -> View:
    """Returns the views joined along a new axis."""
    ndim = views[0].ndim + 1
    if not -ndim <= axis < ndim:
        raise RuleError(f"A stack of {views[0].shape} has no axis {axis}.")
    axis %= ndim
    expanded = [view._reshaped((*view.shape[:axis], 1, *view.shape[axis:])) for view in views]
    return concatenate(expanded, axis)


def _concatenate_packed(first: PackedView, views: Sequence[View], axis: int) -> PackedView:
    packed = [view for view in views if isinstance(view, PackedView)]
    if any(view.axis != first.axis or view.parts.keys() != first.parts.keys() for view in packed):
        raise RuleError(f"The weights joined with {first} are not all packed in the same way.")
    if axis == first.axis:
        raise RuleError(f"{first} cannot be joined to others along its packed axis.")
    parts = {name: concatenate([view.parts[name] for view in packed], axis) for name in first.parts}
    constants = [constant for view in packed for constant in view.constants]
    return PackedView(parts, first.format, first.dtype, first.axis, constants)
