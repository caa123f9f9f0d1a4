"""Experts and routers where they are linear modules: in mlx-lm, and in transformers before 5."""

import re

_EXPERTS = re.compile(r".*?(layers\.\d+)\.(?:\w+\.)?(?:switch_mlp|switch_glu|experts)\.(?:(\d+)\.)?(\w+)")
_ROUTER = re.compile(r".*?(layers\.\d+)\.\w+\.(?:gate|router|router\.layer)")
_OF_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def among_experts(name: str) -> tuple[str, tuple[int, ...]]:
    """The path of the stack of experts or the router that `name` is, or nothing; and for one expert its index."""
    if match := _EXPERTS.fullmatch(name):
        layer, expert, own = match.groups()
        return f"{layer}.mlp.experts.{_OF_MIXTRAL.get(own, own)}", (int(expert),) if expert else ()
    match = _ROUTER.fullmatch(name)
    return f"{match[1]}.mlp.gate" if match else "", ()
