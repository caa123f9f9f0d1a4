"""`torch_rules`: the keys under which PyTorch keeps the parameters of each stock layer."""

import dataclasses
import math
from collections.abc import Mapping

from shardax.aliases import Tree
from shardax.errors import RuleError
from shardax.planning.porting.index_patterns import as_patterns
from shardax.planning.porting.layer_types import ParameterPath, is_stock, parameters_of
from shardax.planning.porting.renames import Renamed, Renames
from shardax.planning.porting.torch_forms import TorchForm, torch_form
from shardax.planning.rule_table import wildcards_of
from shardax.planning.rules import Rule, TorchKey, concat, first_of, keys_in, stack, with_keys

_QKV = ("query", "key", "value")


def torch_rules(like: Tree, rename: Mapping[str, str] | None = None) -> dict[str, Rule]:
    """Returns the rule table that loads a PyTorch checkpoint into a model of stock NNX or Linen layers.

        rules = sx.torch_rules(make_model, rename={"blocks.{i}.fc1": "encoder.layer.{i}.intermediate.dense"})
        model = sx.plan(make_model, "google/vit-base-patch16-224", rules).load()

    Each rule follows from the type of its layer. Any other parameter is taken as it is stored, under its
    own path. Where names do not match, the error of `sx.plan` proposes entries for `rename`.

    Args:
        like: An NNX model or the function that builds it. For Linen, `lambda: net.init(key, inputs)`.
        rename: `{path here: name in PyTorch}`, for a module with all that is under it, or for a parameter.
            `{i}` and `*` are as in a rule table, and the most specific pattern applies. `"attn.q+k+v"`, on
            either side, stands for layers that the other side fuses in this order. An `{i}` on the right
            alone counts the layers of a scan.
    """
    renames = Renames({} if rename is None else rename)
    parameters = parameters_of(like)
    by_name = {parameter.name: parameter for parameter in parameters}
    rules = {parameter.path: _rule(parameter, renames, by_name) for parameter in parameters}
    renames.check_all_match(by_name)
    return _folded(rules)


def _rule(parameter: ParameterPath, renames: Renames, by_name: Mapping[str, ParameterPath]) -> Rule:
    is_known = torch_form(parameter, 0) is not None
    renamed = renames.of(parameter.name, exactly=is_known)
    by_module = is_known and not renamed.whole  # its key is its module's name and the usual suffix
    if by_module:
        renamed = _renamed_module(parameter, renames)
    stacked = wildcards_of(renamed.names[0])
    if len(stacked) > len(parameter.shape) or (is_known and torch_form(parameter, len(stacked)) is None):
        raise RuleError(
            f"`rename` gives {parameter.name} the name {renamed.names[0]!r}, but it is {parameter.shape}, with no "
            f"axis of layers for {{{stacked[-1]}}}. Put that index on both sides."
        )

    keys = _KeyMaker(parameter, by_name, by_module, len(stacked))
    if len(renamed.names) > 1:
        sources = [keys.joined(renamed.names)]
    else:
        sources = [keys.source(renamed.names[0], keys.suffix, renamed.fused)]
    if by_module and _is_attention(parameter.parent) and not (renamed.whole or renamed.fused):
        sources += keys.in_multihead_attention(renamed.names[0])
    rules = [dataclasses.replace(rule, steps=rule.steps + keys.form.steps) for rule in sources]
    rule = rules[0] if len(rules) == 1 else first_of(*rules)
    for name in reversed(stacked):
        rule = stack(rule, over=name)
    return rule


class _KeyMaker:
    """Makes the rules that read one parameter's tensor as PyTorch stores it, under any name."""

    def __init__(
        self, parameter: ParameterPath, by_name: Mapping[str, ParameterPath], by_module: bool, stacked: int
    ) -> None:
        self._parameter = parameter
        self._by_name = by_name
        self._by_module = by_module
        self._stacked = stacked
        self._collection = parameter.path.removesuffix(parameter.name)
        self.form = self._form_of(parameter)
        self.suffix = self.form.suffix if by_module else ""

    def joined(self, names: tuple[str, ...]) -> Rule:
        """Returns the rule that joins the tensors of several modules."""
        return concat(
            [TorchKey(_joined(name, self.suffix), self._collection, self.suffix, None) for name in names]
        )

    def source(self, name: str, suffix: str, fused: tuple[str, ...] = ()) -> Rule:
        """Returns the rule that reads `name.suffix`, or the parameter's piece of it if it holds all of `fused`."""
        counter = _joined(name, "num_batches_tracked") if suffix == "running_mean" else None
        key = TorchKey(_joined(name, suffix), self._collection, suffix, self.form.shape, counter)
        if not fused:
            return key
        paths = self._fused_parameters(fused)
        sizes = [self._form_of(self._by_name[path]).shape[0] for path in paths]
        shares = tuple(size // math.gcd(*sizes) for size in sizes)
        whole = dataclasses.replace(key, shape=(sum(sizes), *self.form.shape[1:]))
        return whole.split(shares, paths.index(self._parameter.name))

    def in_multihead_attention(self, name: str) -> list[Rule]:
        """Returns the further places where `torch.nn.MultiheadAttention` keeps the projection that is called `name`."""
        their_attention = name.rpartition(".")[0]
        module = self._parameter.name.rpartition(".")[0]
        our_attention, _, role = module.rpartition(".")
        if role == "out":
            return [self.source(_joined(their_attention, "out_proj"), self.suffix)]
        if role not in _QKV:
            return []
        qkv = tuple(_joined(our_attention, projection) for projection in _QKV)
        sources = [self.source(their_attention, f"in_proj_{self.suffix}", qkv)]
        if self.suffix == "weight":
            sources.append(self.source(their_attention, f"{role[0]}_proj_weight"))
        return sources

    def _form_of(self, parameter: ParameterPath) -> TorchForm:
        return torch_form(parameter, self._stacked) or TorchForm("", parameter.shape[self._stacked :])

    def _fused_parameters(self, fused: tuple[str, ...]) -> list[str]:
        name = self._parameter.name
        paths = list(fused)
        if self._by_module:
            paths = [_joined(module, name.rpartition(".")[2]) for module in fused]
        for path in paths:
            if path not in self._by_name:
                raise RuleError(f"`rename` fuses {name} with {path}, which the model does not have.")
        return paths


def _renamed_module(parameter: ParameterPath, renames: Renames) -> Renamed:
    """Returns what the parameter's module is renamed to. Query, key and value that get one name are fused."""
    module = parameter.name.rpartition(".")[0]
    renamed = renames.of(module)
    (attention, _, role) = module.rpartition(".")
    if renamed.fused or role not in _QKV or not _is_attention(parameter.parent):
        return renamed
    siblings = (_joined(attention, name) for name in _QKV)
    fused = tuple(path for path in siblings if renames.of(path).names == renamed.names)
    return dataclasses.replace(renamed, fused=fused) if len(fused) > 1 else renamed


def _is_attention(layer: object) -> bool:
    return is_stock(layer, "MultiHeadAttention", "MultiHeadDotProductAttention")


def _joined(module: str, name: str) -> str:
    return ".".join(filter(None, (module, name)))


def _folded(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Returns one rule for all layers, where theirs differ only in the layer's index."""

    def names(rule: Rule) -> list[str]:
        return [name for key in keys_in(rule) for name in (key.pattern, key.counter) if name is not None]

    def with_names(rule: Rule, names: list[str]) -> Rule:
        remaining = iter(names)

        def renamed(key: TorchKey) -> Rule:
            pattern = next(remaining)
            counter = None if key.counter is None else next(remaining)
            return dataclasses.replace(key, pattern=pattern, counter=counter)

        return with_keys(rule, renamed)

    def without_names(rule: Rule) -> Rule:
        return with_names(rule, ["name"] * len(names(rule)))

    rows = [(path, names(rule), without_names(rule)) for path, rule in rules.items()]
    return {pattern: with_names(rule, keys) for pattern, keys, rule in as_patterns(rows)}
