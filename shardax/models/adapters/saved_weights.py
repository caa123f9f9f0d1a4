"""Choosing the weights that are saved whole with an adapter, as PEFT's `modules_to_save` are."""

import dataclasses
from collections.abc import Collection

from shardax.aliases import Tree
from shardax.errors import ExportError
from shardax.layouts.trees import Leaf
from shardax.models.adapters import tied_heads
from shardax.models.adapters.peft_config import is_saved
from shardax.models.adapters.torch_names import TorchNames, weights_of
from shardax.nn.saved_modules import own_weights
from shardax.planning.inverse import Parameter
from shardax.quant.dense_values import dense_kernel_of
from shardax.quant.packed import PackedArray


def whole_weights(model: Tree, names: TorchNames, root: str | None) -> tuple[list[Parameter], list[str]]:
    """Returns the weights that are saved whole, and the names of the modules among them that PEFT is to train."""
    changed = _changed_weights(model, root)
    if not changed:
        return [], []
    trains_by_module: dict[str, bool] = {}
    for path, trains in changed.items():
        _check_has_module(path, names, root)
        for key in names.sources[path].keys:
            module = _module_of(key)
            # A module trains if any of its weights does. Its statistics and constants never do.
            trains_by_module[module] = trains or trains_by_module.get(module, False)

    saved = []
    for module, trains in trains_by_module.items():
        is_nested = any(module.startswith(f"{other}.") for other in trains_by_module)
        if trains and not is_nested:
            saved.append(names.loaded(module))

    modules = set(trains_by_module)
    if saved:
        # PEFT also asks for each module whose name ends in a saved one, as `pre_classifier` does in `classifier`.
        all_modules = set(map(_module_of, names.shapes))
        modules |= {module for module in all_modules if is_saved(names.loaded(module), tuple(saved))}
    return _parameters_within(modules, model, names), saved


def _changed_weights(model: Tree, root: str | None) -> dict[str, bool]:
    """Returns the path of each weight that differs from the base model's, and whether it trains."""
    changed = own_weights(model)
    if root is None:
        return changed
    if model.architecture.labels:
        changed["score.kernel"] = True
    if tied_heads.was_resized(model):
        resized = {"embed_tokens.embedding": False}
        if hasattr(model, tied_heads.HEAD):
            resized["lm_head.kernel"] = False
        changed = resized | changed
    return changed


def _check_has_module(path: str, names: TorchNames, root: str | None) -> None:
    is_expert = root is not None and ".experts." in path
    if path not in names.sources or not names.has_whole_weights or is_expert:
        raise ExportError(
            f"{path} is saved whole, but its module in PyTorch is unknown. Pass `plan=`, where a new head's "
            "rule is one such as sx.first_of(sx.key('classifier.weight').T, sx.keep())."
        )


def _parameters_within(modules: Collection[str], model: Tree, names: TorchNames) -> list[Parameter]:
    prefixes = tuple(f"{module}." for module in modules)
    weights = weights_of(model)
    parameters = []
    for path, source in names.sources.items():
        if path in weights and any(key.startswith(prefixes) for key in source.keys):
            parameters.append(Parameter(_dense(weights[path]), [(source.rule, source.indices)], source.keys))
    return parameters


def _module_of(key: str) -> str:
    return key.rpartition(".")[0]


def _dense(leaf: Leaf) -> Leaf:
    if isinstance(leaf.value, PackedArray):
        return dataclasses.replace(leaf, value=dense_kernel_of(leaf.value))
    return leaf
