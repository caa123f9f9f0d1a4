import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardax.geometry.box import Box, chunks, union

boxes = st.builds(Box, st.tuples(*[st.integers(0, 4)] * 3), st.tuples(*[st.integers(0, 4)] * 3))


def painted(found):
    counts = np.zeros((8, 8, 8), int)
    for box in found:
        counts[box.slices] += 1
    return counts


@given(boxes, boxes)
def test_an_intersection_holds_the_elements_of_both(a, b):
    both = a.intersect(b)
    np.testing.assert_array_equal(painted([both] if both else []), painted([a, b]) == 2)


@given(st.lists(boxes, max_size=5))
def test_a_union_covers_each_element_once(found):
    np.testing.assert_array_equal(painted(union(found)), painted(found) > 0)


@given(boxes, st.integers(1, 20), st.permutations(range(3)))
def test_chunks_tile_a_box_within_their_limit(box, limit, axes):
    parts = list(chunks(box, limit, axes))
    assert max(part.size for part in parts) <= limit
    np.testing.assert_array_equal(painted(parts), painted([box]))
