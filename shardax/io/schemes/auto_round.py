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
    **dict.fromkeys((_USUAL, "auto_round:gptq", "auto_round:gptq:exllamav2", "auto"), "less one"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel", "auto_round:exllamav2"), "as they are"),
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

    def weight(module: Module) -> PackedView:
        matching = (text for pattern, text in patterns if pattern.search(module.name))
        text = module.name if module.name in extra else next(matching, None)
        own = {**settings, **({} if text is None else setting(extra, text, dict))}
        setting(own, "data_type", ("int", "int_sym", "int_asym"), "int")
        return awq.weight(module, own) if packing in _AWQ else gptq.weight(module, own, _GPTQ[packing])

    return weight
