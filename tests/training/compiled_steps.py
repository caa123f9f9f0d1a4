"""What a compiled training step sends and how much memory it takes, on CPU devices or absent GPUs."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx

WIDTH, ROWS, WORLD = 509, 8, 4
LAYER_BYTES = 4 * WIDTH * WIDTH

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  registers_per_core_limit: 65536  registers_per_block_limit: 65536  core_count: 132  fpus_per_core: 128
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA"  dnn_version_info { major: 9 minor: 10 }  device_description_str: "NVIDIA H100"
"""


def measure(platform):
    """Figures of several programs for `platform`, "cpu" or "cuda", as JSON."""
    devices = jax.devices()[:WORLD]
    if platform == "cuda":
        devices = topologies.get_topology_desc(
            platform="cuda", target_config=H100, topology=f"1x1x{WORLD}"
        ).devices
    auto, explicit = (
        Mesh(np.array(devices), ("fsdp",), axis_types=(kind,)) for kind in (AxisType.Auto, AxisType.Explicit)
    )
    with jax.default_device(devices[0]):
        return {
            "auto": figures(unrolled_step, auto),
            "explicit": figures(unrolled_step, explicit),
            "mixed": figures(unrolled_step, auto, gather_dtype=jnp.bfloat16),
            "scan": [figures(scanned_gradients, auto, depth=depth) for depth in (4, 16)],
            "list": [figures(listed_gradients, auto, depth=depth) for depth in (4, 12)],
            "evaluation": [figures(listed_evaluation, auto, depth=depth) for depth in (4, 12)],
            "adafactor": [figures(update, auto, depth=depth, tx=optax.adafactor(1e-3)) for depth in (2, 6)],
            "muon": [figures(update, auto, depth=depth, tx=optax.contrib.muon(1e-3)) for depth in (2, 6)],
        }


def figures(build, mesh, **options):
    with jax.set_mesh(mesh):
        function, arguments = build(mesh, **options)
        lowered = jax.jit(function).lower(*arguments)
        compiled = lowered.compile()
    found = {"temporary": compiled.memory_analysis().temp_size_in_bytes}
    for stage, text in {"": compiled.as_text(), "lowered ": lowered.as_text("hlo")}.items():
        for kind in ("all-gather", "reduce-scatter", "all-reduce"):
            # The start of an asynchronous collective lists its operands too, so its end is read.
            results = re.findall(rf"= (\(.*?\)|\S+) {kind}(?:-done)?\(", text)
            arrays = re.findall(r"(\w+)\[([\d,]*)\]", " ".join(results))
            found[stage + kind] = [
                [dtype, math.prod(map(int, filter(None, sizes.split(","))))] for dtype, sizes in arrays
            ]
    return found


def layer(kernel, x):
    return x + jnp.tanh(x @ kernel.astype(x.dtype))


def rows(mesh):
    return jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.float32, sharding=NamedSharding(mesh, P("fsdp")))


def kernels(mesh, depth):
    return sx.shard([jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float32)] * depth, sx.Flat("fsdp"), mesh=mesh)


def unrolled_step(mesh, **options):
    def loss(params, x):
        for kernel in params:
            x = layer(kernel, x)
        return (x**2).mean()

    def step(params, x):
        value, grads = sx.value_and_grad(loss, **options)(params, x)
        updates, _ = tx.update(grads, tx.init(params), params)
        return value, optax.apply_updates(params, updates)

    tx = sx.optimizer(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3)))
    return step, (kernels(mesh, 3), rows(mesh))


def scanned_gradients(mesh, depth):
    stack = sx.shard(
        jax.ShapeDtypeStruct((depth, WIDTH, WIDTH), jnp.float32), sx.Flat("fsdp", keep=1), mesh=mesh
    )
    return sx.value_and_grad(lambda stack, x: (sx.scan(layer, stack, x) ** 2).mean()), (stack, rows(mesh))


def listed_loss(layers, x):
    def block(weights, x):
        return layer(weights["kernel"], x * weights["gain"] + weights["table"].sum())

    return (sx.apply_layers(block, layers, x) ** 2).mean()


def listed_evaluation(mesh, depth):
    shapes = {
        "kernel": ((WIDTH, WIDTH), jnp.float32),
        "gain": ((WIDTH,), jnp.float32),
        "table": ((16,), jnp.int32),
    }
    weights = {name: jax.ShapeDtypeStruct(*shape) for name, shape in shapes.items()}
    return listed_loss, (sx.shard([weights] * depth, sx.Flat("fsdp"), mesh=mesh), rows(mesh))


def listed_gradients(mesh, depth):
    return sx.value_and_grad(listed_loss, gather_dtype=jnp.bfloat16), listed_evaluation(mesh, depth)[1]


def update(mesh, depth, tx):
    params = kernels(mesh, depth)
    tx = sx.optimizer(tx)
    return lambda grads, params: tx.update(grads, tx.init(params), params), (params, params)
