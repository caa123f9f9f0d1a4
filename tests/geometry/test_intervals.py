import functools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardax as sx
from shardax.errors import GeometryError


@st.composite
def intervals(draw):
    shape = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)))
    start = draw(st.integers(0, math.prod(shape)))
    return shape, start, draw(st.integers(start, math.prod(shape)))


def test_an_interval_across_three_rows_is_three_boxes():
    found = sx.boxes((3, 4), 2, 9)
    assert [box.offsets for box in found] == [(0, 2), (1, 0), (2, 0)]
    assert [box.sizes for box in found] == [(1, 2), (1, 4), (1, 1)]
    assert [(box.start, box.stop) for box in found] == [(0, 2), (2, 6), (6, 7)]


@given(intervals())
def test_boxes_cover_the_interval_in_order_as_views_of_the_buffer(interval):
    shape, start, stop = interval
    logical = np.arange(math.prod(shape)).reshape(shape)
    buffer = logical.ravel()[start:stop].copy()
    covered = []
    for box in sx.boxes(shape, start, stop):
        np.testing.assert_array_equal(box.view(buffer), logical[box.slices], strict=True)
        assert np.shares_memory(box.view(buffer), buffer)
        covered += logical[box.slices].ravel().tolist()
    assert covered == list(range(start, stop))


@given(intervals())
def test_no_ordered_cover_has_fewer_boxes(interval):
    shape, start, stop = interval
    index = np.indices(shape).reshape(len(shape), -1)

    def is_box(first, end):
        return math.prod(np.ptp(index[:, first:end], axis=1) + 1) == end - first

    @functools.cache
    def fewest(first):
        ends = range(first + 1, stop + 1)
        return min((1 + fewest(end) for end in ends if is_box(first, end)), default=0)

    assert len(sx.boxes(shape, start, stop)) == fewest(start)


@pytest.mark.parametrize(
    ("shape", "position"), [((3, 4), 0), ((3, 4), 5), ((3, 4), 12), ((0, 4), 0), ((4, 0), 0)]
)
def test_an_empty_interval_has_no_boxes(shape, position):
    assert sx.boxes(shape, position, position) == ()


@pytest.mark.parametrize(
    ("shape", "start", "stop", "message"),
    [
        ((), 0, 1, "scalar"),
        ((3, 4), -1, 2, "out of range"),
        ((3, 4), 0, 13, "out of range"),
        ((3, 4), 5, 4, "out of range"),
        ((3, 4), 0.5, 4, "integers"),
        ((3, -4), 0, 0, "negative"),
        ((3.0, 4), 0, 0, "integers"),
        ((2**32, 2**32), 0, 1, "overflows"),
    ],
)
def test_bad_input_is_a_geometry_error(shape, start, stop, message):
    with pytest.raises(GeometryError, match=message):
        sx.boxes(shape, start, stop)


def test_numpy_integers_do_not_wrap_past_two_to_the_31():
    (box,) = sx.boxes(np.array([2**17, 2**16], np.int32), 2**32, 2**33)
    assert (box.offsets, box.sizes, box.stop) == ((2**16, 0), (2**16, 2**16), 2**32)
