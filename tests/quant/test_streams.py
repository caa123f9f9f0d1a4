import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardax.errors import FormatError
from shardax.quant.streams import pack, unpack


@given(st.sampled_from([2, 3, 4, 5, 6, 8]), st.integers(0, 70), st.sampled_from("CF"), st.integers(0, 9))
def test_words_are_the_little_endian_bits_of_the_codes(bits, count, memory_order, seed):
    codes = np.random.default_rng(seed).integers(0, 1 << bits, (2, count, 3), np.uint8).copy(memory_order)
    words = pack(codes, bits, axis=1)
    assert words.dtype == np.uint32
    assert words.shape == (2, -(-count * bits // 32), 3)
    stream = sum(int(code) << (index * bits) for index, code in enumerate(codes[1, :, 2]))
    assert int.from_bytes(words[1, :, 2].astype("<u4").tobytes(), "little") == stream
    np.testing.assert_array_equal(unpack(words, bits, axis=1)[:, :count], codes)
    np.testing.assert_array_equal(unpack(words.view(np.int32), bits, axis=-2)[:, :count], codes)


@pytest.mark.parametrize("codes", [[16], [-1], [0.5]])
def test_code_that_would_spill_into_its_neighbour_is_refused(codes):
    with pytest.raises(FormatError, match="from 0 to 15"):
        pack(np.array(codes), 4, 0)


def test_words_of_another_width_are_refused():
    with pytest.raises(FormatError, match="uint8"):
        unpack(np.zeros(4, np.uint8), 4, 0)
