"""Intel's auto-round: integers in GPTQ's or AWQ's layout, with `extra_config` for the layers that differ."""

from collections.abc import Callable, Mapping

from shardax.errors import FormatError
from shardax.io.schemes import awq, gptq
from shardax.io.schemes.module import Module, Settings, pattern_of, setting, warn_weights_only
from shardax.io.views.packed_view import PackedView
from shardax.io.views.view import View

CODES = {"qweight": None}

_USUAL = "auto_round:auto_gptq"
_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_GPTQ: dict[str, gptq.Zeros] = {
    _USUAL: "less one",
    "auto_round:gptq": "less one",
    "auto_round:gptq:exllamav2": "less one",
    "auto": "less one",
    "auto_round": "as they are",
    "auto_round:gptqmodel": "as they are",
    "auto_round:exllamav2": "as they are",
}
_PATTERN_MARKS = frozenset("*+?^$[](){}|\\")


def reader(settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
    name = "packing_format" if "packing_format" in settings else "backend"  # its older name
    packing = setting(settings, name, (*_GPTQ, *_AWQ), _USUAL)
    if settings.get("rotation_config"):
        raise FormatError("its `rotation_config` rotates the weights, which shardax does not implement")
    if setting(settings, "act_bits", int, 16) < 16:
        warn_weights_only()
    extra = setting(settings, "extra_config", dict, {})
    patterns = [(pattern_of(text), text) for text in extra if not _PATTERN_MARKS.isdisjoint(text)]

    def overrides_of(name: str) -> Settings:
        if name in extra:
            return setting(extra, name, dict)
        for pattern, text in patterns:
            if pattern.search(name):
                return setting(extra, text, dict)
        return {}

    def weight(module: Module) -> PackedView:
        own = {**settings, **overrides_of(module.name)}
        setting(own, "data_type", ("int", "int_sym", "int_asym"), "int")
        if packing in _AWQ:
            return awq.weight(module, own)
        return gptq.weight(module, own, _GPTQ[packing])

    return weight
