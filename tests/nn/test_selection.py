"""Tables of formats whose globs overlap."""

import numpy as np
import pytest

import shardax as sx
from shardax.errors import QuantizationError
from tests.calibration.small import LLAMA


@pytest.mark.parametrize("wider", ["*", "all-layers", "*.mlp.*"])
@pytest.mark.parametrize("format", [None, sx.Int8()], ids=str)
def test_a_glob_behind_a_wider_one_is_refused(wider, format, tmp_path):
    table = {wider: sx.Int4(32), "*.up_proj": format}
    message = r"'\*.up_proj' has no effect.*Put it before"
    with pytest.raises(QuantizationError, match=message):
        sx.quantize(sx.models.abstract(LLAMA), table)
    tensors = {f"layer.mlp.{name}_proj.weight": np.ones((8, 32), np.float32) for name in ("up", "down")}
    with pytest.raises(QuantizationError, match=message):
        sx.export(tensors, tmp_path, quantize=table)


@pytest.mark.parametrize(
    "table",
    [
        {"all-layers": sx.Int4(32), "embed_tokens": sx.Int8()},  # which Int4 alone leaves dense
        {"*_proj": sx.Int4(32), "embed_tokens": sx.Int8(), "*": None},
        {"*": sx.Int8(), "embed_tokens": sx.Int8()},
    ],
)
def test_globs_may_overlap_where_none_is_overruled(table):
    model = sx.quantize(sx.models.abstract(LLAMA), table)
    assert model.embed_tokens.embedding.get_value().format == sx.Int8()
