"""The targets by which a compressed-tensors config names its modules, for transformers and for vLLM."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from shardax.planning.porting.transformers_names import loaded_names
from shardax.quant.formats import Format

_EXPERT = re.compile(r"(.*\.experts\.\d+)\.(w[123])")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def names_of_module(module: str, modules: Collection[str], config: Mapping[str, Any] | None) -> list[str]:
    """Lists every name under which a reader looks up the format of one of a model's `modules`."""
    spellings = [module]
    if expert := _EXPERT.fullmatch(module):  # many releases of vLLM ask for these in any model
        spellings.append(f"{expert[1]}.{_PROJECTIONS[expert[2]]}")
    if module.endswith(".q_proj"):  # vLLM asks for all three, even where a layer shares its keys or values
        others = (module.removesuffix("q_proj") + name for name in ("k_proj", "v_proj"))
        spellings += [other for other in others if other not in modules]
    return list(dict.fromkeys(name for spelling in spellings for name in loaded_names(spelling, config)))


def targets_of(
    formats: Mapping[str, Format], modules: Collection[str], config: Mapping[str, Any] | None
) -> dict[str, Format]:
    """Returns a pattern for each format, as a reader warns of each target that it misses, and some plain names."""
    if config is None or "model_type" not in config:
        return dict(formats)
    names = {module: names_of_module(module, modules, config) for module in formats}
    patterns = {}
    for format in dict.fromkeys(formats.values()):
        own = {name for module in formats if formats[module] == format for name in names[module]}
        patterns[_any_loading(own)] = format
    has_parts = any(isinstance(part, Mapping) and "model_type" in part for part in config.values())
    # A name goes before any pattern. vLLM translates only names, and has its own for a model of several parts.
    named: dict[str, Format] = {}
    for module, format in formats.items():
        if has_parts and len(loaded_names(module, config)) == 1:
            named |= dict.fromkeys(names[module], format)
        elif sum(bool(re.match(pattern, module)) for pattern in patterns) > 1:
            named[module] = format
    return named | {f"re:{pattern}": format for pattern, format in patterns.items()}


def _any_loading(names: set[str]) -> str:
    """A pattern for `names`, also where transformers adds the base model's prefix for a head, or drops it for none."""
    bases = {name.partition(".")[0] for name in names if re.search(r"\..+\.\d+\.", name)}
    bare = {rest for base, _, rest in (name.partition(".") for name in names) if base in bases and rest}
    pattern = _either([rf"(\w+\.)?{_one_of(names)}", *([_one_of(bare)] if bare else [])])
    # transformers reads routed experts in the format of the first pattern that has this word.
    return pattern.replace("_experts", "_expert[s]")


def _one_of(names: set[str]) -> str:
    """Returns a pattern for exactly `names`, which gives what several layers have in common once."""
    rests: dict[str, set[str]] = {}
    for name in sorted(names):
        step, _, rest = name.partition(".")
        rests.setdefault(step, set()).add(rest)
    steps: dict[str, list[str]] = {}
    for step, own in rests.items():
        deeper = [rf"\.{_one_of(own - {''})}"] if own - {""} else []
        steps.setdefault(_either(["$"] * ("" in own) + deeper), []).append(re.escape(step))
    return _either([_either(alike) + after for after, alike in steps.items()])


def _either(patterns: list[str]) -> str:
    return patterns[0] if len(patterns) == 1 else f"({'|'.join(patterns)})"
