"""What shardax reads of a tracer's history, which JAX keeps private."""

from typing import Any

import jax


def jit_arguments_behind(array: jax.Array) -> list[jax.core.ShapedArray]:
    """Returns the types of the arguments of the innermost `jit` that a traced array was computed from."""
    arguments = []
    pending = [array]
    seen = set()
    while pending:
        tracer: Any = pending.pop()
        if not isinstance(tracer, jax.core.Tracer) or id(tracer) in seen:
            continue
        seen.add(id(tracer))
        parent = getattr(tracer, "parent", None)
        if parent is not None:
            pending += parent.in_tracers
        elif _is_argument(tracer):
            arguments.append(jax.typeof(tracer))
    return arguments


def _is_argument(tracer: Any) -> bool:
    if not hasattr(tracer._trace, "frame"):
        return True
    return any(tracer.val is variable for variable in tracer._trace.frame.invars)
