import json
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import shardax as sx
from shardax import errors
from tests.meshes import mesh_of
from tests.state.states import Constant, assert_same
from tests.training.odd_models import values

FLAT = sx.Flat("fsdp")


def model(**changes):
    embed = nnx.Param(values(6, 4))
    layers = {
        "embed": embed,
        "head": embed,
        "up": nnx.Param(values(6, 4, seed=1)),
        "table": Constant(values(3)),
    }
    return nnx.Dict({name: layer for name, layer in (layers | changes).items() if layer is not None})


def save_as_files(path, tree):
    with ocp.Checkpointer(sx.args.Handler(use_ocdbt=False)) as checkpointer:
        checkpointer.save(path, args=sx.args.Save(tree))


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    """A checkpoint without its payload, so that any read fails."""
    path = tmp_path_factory.mktemp("checks") / "hollow"
    save_as_files(path, model())
    for chunk in path.glob("*/0*"):
        chunk.unlink()
    return path


def through_orbax(path, like, **options):
    args = sx.restore_args(like, **options)
    return sx.attach(
        ocp.PyTreeCheckpointer().restore(path, args, restore_args=args, partial_restore=True), args
    )


def tied_to_up():
    changed = model()
    changed.up = changed.embed
    return changed


@pytest.mark.parametrize("restore", [sx.restore, through_orbax])
@pytest.mark.parametrize(
    ("like", "error", "message"),
    [
        (
            lambda: model(up=nnx.Param(values(4, 6))),
            errors.ShapeMismatchError,
            r"up needs \(4, 6\).*\(6, 4\)",
        ),
        (
            lambda: model(up=nnx.Param(jnp.zeros((6, 4), jnp.bfloat16))),
            errors.DtypeMismatchError,
            "cast=True",
        ),
        (lambda: model(up=Constant(values(6, 4))), errors.TrainabilityMismatchError, "up is frozen"),
        (lambda: model(table=nnx.Param(values(3))), errors.TrainabilityMismatchError, "table is trainable"),
        (tied_to_up, errors.TieMismatchError, "embed and up apart"),
        (model, errors.CheckpointError, "embed in .* is damaged"),
    ],
)
def test_each_disagreement_has_its_own_error_before_any_payload_is_read(
    hollow, restore, like, error, message
):
    with pytest.raises(error, match=message):
        restore(hollow, like(), mesh=mesh_of(fsdp=3), layouts=FLAT)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda: {"head": nnx.Param(values(6, 4))}, errors.TieMismatchError, "embed and head are apart"),
        (lambda: {"down": nnx.Param(values(2))}, errors.MissingSourceError, "down is not in"),
        (lambda: {"up": None}, errors.UnusedSourceError, "up in .*partial=True"),
    ],
)
def test_a_module_of_another_structure_is_refused(hollow, changes, error, message):
    with pytest.raises(error, match=message):
        sx.restore(hollow, model(**changes()))


def test_all_disagreements_are_reported_at_once(hollow):
    with pytest.raises(errors.MismatchError) as caught:
        sx.restore(hollow, model(up=nnx.Param(values(2)), table=nnx.Param(values(3))))
    assert set(map(type, caught.value.problems)) == {
        errors.ShapeMismatchError,
        errors.TrainabilityMismatchError,
    }


@pytest.mark.parametrize("restore", [sx.restore, through_orbax])
def test_a_cast_and_a_change_of_trainability_happen_when_asked_for(tmp_path, restore):
    sx.save(tmp_path, model())
    like = model(up=Constant(jnp.zeros((6, 4), jnp.bfloat16)))
    restored = restore(
        tmp_path, like, mesh=mesh_of(fsdp=5), layouts=FLAT, cast=True, change_trainability=True
    )
    assert_same(restored, model(up=Constant(values(6, 4, seed=1).astype(jnp.bfloat16))))


def test_a_module_takes_a_part_when_asked(tmp_path):
    sx.save(tmp_path, model())
    assert_same(sx.restore(tmp_path, model(up=None), partial=True), model(up=None))


def test_a_trainable_filter_is_recorded_and_checked(tmp_path):
    tree, only_a = {"a": values(2), "b": values(3)}, nnx.PathContains("a")
    sx.save(tmp_path, tree, trainable=only_a)
    assert_same(sx.restore(tmp_path, tree, trainable=only_a), tree)
    with pytest.raises(errors.TrainabilityMismatchError, match="b is trainable"):
        sx.restore(tmp_path, tree)


def test_another_format_key_kind_or_narrower_number_is_refused(tmp_path):
    packed = lambda format: sx.quantize(np.asarray(values(64, 2)), format)  # noqa: E731
    sx.save(tmp_path, {"w": packed(sx.Affine(4, 32)), "key": jax.random.key(0, impl="rbg"), "tokens": 2**40})
    with pytest.raises(errors.FormatError, match=r"group_size=64.*group_size=32"):
        sx.restore(tmp_path, {"w": packed(sx.Affine(4, 64))})
    with pytest.raises(errors.DtypeMismatchError, match="key<urbg>"):
        sx.restore(tmp_path, {"key": jax.random.key(0, impl="unsafe_rbg")}, cast=True)
    with pytest.raises(errors.DtypeMismatchError, match="does not fit in int32"):
        sx.restore(tmp_path, {"tokens": jnp.int32(0)})


def test_newer_metadata_is_refused_by_name(hollow, tmp_path):
    path = shutil.copytree(hollow, tmp_path / "newer")
    metadata = json.loads((path / "_METADATA").read_text())
    metadata["custom_metadata"]["shardax"] = {"version": 3}
    (path / "_METADATA").write_text(json.dumps(metadata))
    for read in (sx.open, lambda path: sx.restore(path, model()), lambda path: through_orbax(path, model())):
        with pytest.raises(errors.VersionError, match=r"version 3.*Upgrade shardax"):
            read(path)


@pytest.mark.parametrize("victim", ["_METADATA", "manifest.ocdbt", "ocdbt.process_0/d/*"])
def test_a_cut_file_is_reported_as_damage(tmp_path, victim):
    tree = {"w": values(64, 64)}
    sx.save(tmp_path, tree)
    for file in tmp_path.glob(victim):
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(errors.CheckpointError, match="damaged|_METADATA is not valid"):
        sx.restore(tmp_path, tree)


def test_what_is_no_finished_checkpoint_is_refused(hollow, tmp_path):
    shutil.copytree(hollow, tmp_path / "3")
    unfinished = shutil.copytree(hollow, tmp_path / "4.orbax-checkpoint-tmp")
    for path, message in {
        tmp_path / "5": "no Orbax checkpoint",
        tmp_path: r"\['3'\]",
        unfinished: "unfinished",
    }.items():
        with pytest.raises(errors.CheckpointError, match=message):
            sx.restore(path, model())


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a.b": 1.0, "a": {"b": 2.0}}, "Two leaves"),
        ({"w": jax.ShapeDtypeStruct((2,), jnp.float32)}, "abstract"),
        ({"w": 1.0, "call": print}, "call is a builtin"),
        ({"empty": {}}, "no array"),
        ({"": 1.0, "w": 1.0}, "empty key"),
        ({"seed": 2**100}, "seed is .* more than 64 bits"),
        ({"names": np.array(["a"])}, "names has the dtype"),
        ({"name": np.str_("a"), "w": 1.0}, "name has the dtype"),
        ({"w": np.ones(2, ">f4")}, "w has the dtype"),
    ],
)
def test_a_tree_that_cannot_be_stored_leaves_nothing_behind(tmp_path, tree, message):
    with pytest.raises(errors.CheckpointError, match=message):
        sx.save(tmp_path / "saved", tree)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("like", [model, None, {"embed": values(6, 4), "up": object()}])
def test_a_target_that_cannot_be_filled_does_not_come_back_unrestored(hollow, like):
    with pytest.raises(errors.CheckpointError, match="array"):
        sx.restore(hollow, like)


def test_swapped_arguments_are_refused(tmp_path):
    with pytest.raises(errors.CheckpointError, match="first argument"):
        sx.save({"w": 1.0}, tmp_path)


@pytest.mark.parametrize("restore", [sx.restore, through_orbax])
def test_host_values_are_checked_and_never_narrowed(tmp_path, restore):
    saved = {"best": 0.5, "counts": np.array([2**40 + 1]), "tokens": 2**40}
    sx.save(tmp_path, saved)
    like = {"best": 0, "counts": jax.ShapeDtypeStruct((1,), np.int64), "tokens": np.int64(0)}
    assert restore(tmp_path, like) == saved
    with pytest.raises(errors.DtypeMismatchError, match="does not fit in int32"):
        restore(tmp_path, like | {"tokens": np.int32(0)})
    with pytest.raises(errors.ShapeMismatchError):
        restore(tmp_path, like | {"counts": np.zeros(2, np.int64)})


def test_a_train_state_takes_a_part_of_its_parameters_only_when_asked(tmp_path):
    def state(*layers):
        return TrainState.create(apply_fn=None, params=dict.fromkeys(layers, values(3)), tx=optax.sgd(0.1))

    sx.save(tmp_path, state("first", "second"))
    with pytest.raises(errors.UnusedSourceError, match=r"params\.second"):
        sx.restore(tmp_path, state("first"))
    assert_same(sx.restore(tmp_path, state("first"), partial=True).params, state("first").params)


def test_an_equinox_module_may_be_filtered_but_not_lack_layers(tmp_path):
    def mlp(depth):
        return eqx.nn.MLP(4, 4, 4, depth, key=jax.random.key(depth))

    sx.save(tmp_path, {"model": mlp(2), "step": 1})
    with pytest.raises(errors.UnusedSourceError, match=r"model\.layers\.2\.weight"):
        sx.restore(tmp_path, {"model": mlp(1)})
    matrices = eqx.filter(mlp(2), lambda leaf: getattr(leaf, "ndim", 0) == 2)
    assert eqx.tree_equal(sx.restore(tmp_path, {"model": matrices}, partial=True)["model"], matrices)
    with pytest.raises(errors.UnusedSourceError, match=r"model\.layers\.0\.bias"):
        sx.restore(tmp_path, {"model": eqx.nn.MLP(4, 4, 4, 2, use_bias=False, key=jax.random.key(0))})
