import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import shardax as sx
from tests.files import numbered, saved
from tests.meshes import mesh_of
from tests.models.tiny import FOLDER, loaded


def test_a_change_is_measured_and_located_across_formats_and_layouts(tmp_path):
    before = {"same": numbered(3), "w": numbered(5, 7)}
    after = before | {"w": before["w"].copy(), "new": numbered(2)}
    after["w"][1:3, 4] += np.float32([3, -4])
    sx.save(tmp_path / "after", sx.shard(after, sx.Flat("x"), mesh=mesh_of(x=3)))
    found = sx.diff(saved(tmp_path / "before", before), tmp_path / "after")
    assert sorted(found) == ["new", "w"] and found["new"].first is None
    assert (found["w"].largest, found["w"].changed) == (4, 2 / 35)
    assert found["w"].relative == pytest.approx(5 / np.linalg.norm(before["w"]))
    assert found["w"].channels == (((2, 4), (1, 3)), ((4, 4),))
    assert pd.DataFrame(found.values()).set_index("key").largest["w"] == 4
    assert list(sx.diff(before, after, tolerance=4)) == ["new"] and not sx.diff(before, before)
    with pytest.raises(KeyError, match="agree in it"):
        found["same"]


def test_a_live_state_agrees_with_its_checkpoint(tmp_path):
    state = {"w": numbered(3), "moments": optax.EmptyState(), "name": "run", "step": 3, "rate": 0.1}
    state["rngs"] = nnx.Rngs(0)
    sx.save(tmp_path / "state", state)
    assert not sx.diff(tmp_path / "state", state | {"frozen": None})


def test_a_published_model_is_compared_with_the_model_in_a_training_state():
    model = nnx.clone(loaded("llama"))
    model.layers[1].mlp.up_proj.kernel[...] *= 1.5
    state = {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(1.0), wrt=nnx.Param)}
    for pair, relative in (((FOLDER / "llama", state), 0.5), ((state, FOLDER / "llama"), 1 / 3)):
        found = sx.diff(*pair, tolerance=0)
        assert list(found) == ["layers.1.mlp.up_proj.kernel"] and "Left out" in repr(found)
        assert found["layers.1.mlp.up_proj.kernel"].relative == pytest.approx(relative, rel=1e-5)
    # Of two models in one state, neither is picked.
    assert all(
        d.largest is None for d in sx.diff(FOLDER / "llama", {"a": model, "b": loaded("llama")}).values()
    )
