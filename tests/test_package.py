import inspect
import subprocess
import sys

import shardax as sx

IMPORT_EVERYTHING = """
import os
import flax.nnx, jax, optax, orbax.checkpoint
before = dict(jax.config.values), dict(os.environ)
import shardax as sx
for name in sx.__all__:
    getattr(sx, name)
assert (dict(jax.config.values), dict(os.environ)) == before
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a back end has started
assert len(jax.devices("cpu")) == 3
"""


def test_importing_starts_no_back_end_and_changes_no_setting():
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], check=True, timeout=300)


def test_every_public_name_has_a_docstring():
    public = {name: getattr(sx, name) for name in sx.__all__}
    for name, module in list(public.items()):
        if inspect.ismodule(module):
            public |= {f"{name}.{inner}": getattr(module, inner) for inner in getattr(module, "__all__", ())}
    # A dataclass without a docstring is given its signature for one.
    assert [
        name for name, x in public.items() if not x.__doc__ or x.__doc__.startswith(f"{name.split('.')[-1]}(")
    ] == []
