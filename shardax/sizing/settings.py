"""A job as the Python that a user pastes to get the step that was compiled."""

import re
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from shardax.sizing.jobs import Job


def settings_of(job: Job, tokens: jax.ShapeDtypeStruct) -> str:
    """Returns code that makes `step` from a `model`, an Optax `tx` and a `loss_fn`. `tokens` is the batch's shape."""
    return "\n".join([*_placement(job), *_step(job, tokens)])


def _placement(job: Job) -> Iterator[str]:
    """Yields the lines that make the mesh, and put the model and its optimizer on it."""
    axes = job.mesh_axes
    yield f"mesh = jax.sharding.Mesh(np.reshape(jax.devices(), {tuple(axes.values())}), {tuple(axes)})"
    layouts = _as_code(job.layout_table)
    weights = f"dtype=jnp.{jnp.dtype(job.stored_dtype).name}"
    if job.quantize is not None:
        weights += f", quantize={_as_code(job.quantize)}"
    yield f"model = sx.shard(model, {layouts}, mesh=mesh, {weights})"
    if job.fp8:
        yield "model = sx.nn.with_fp8(model)"
    if job.lora is not None:
        targets = job.lora_targets if isinstance(job.lora_targets, str) else list(job.lora_targets)
        yield f"model = sx.nn.add_lora(model, {targets!r}, rank={job.lora}, rngs=nnx.Rngs(0))"
        yield f"model = sx.shard(model, {layouts}, mesh=mesh)"
    if job.offload == "weights":
        yield "model = sx.shard(model, {'*.lora.*': sx.InMemory('device'), '*': sx.InMemory('host')}, mesh=mesh)"
    recompute = "policy" if callable(job.recompute) else repr(job.recompute)
    yield f"model.recompute = {recompute}"
    yield f"optimizer = nnx.Optimizer(model, sx.optimizer(tx), wrt=nnx.{job.wrt.__name__})"
    if job.offload == "optimizer":
        yield "optimizer = sx.shard(optimizer, sx.InMemory('host'), mesh=mesh)"


def _step(job: Job, tokens: jax.ShapeDtypeStruct) -> Iterator[str]:
    """Yields the lines that define the jitted step."""
    options = ["gather_dtype=jnp.bfloat16"]
    if job.lora is not None:
        options.append("wrt=nnx.LoRAParam")
    if job.microbatches > 1:
        options.append(f"microbatches={job.microbatches}")
    if spec := job.batch_spec(tokens):
        options.append(f"batch_spec={_as_code(spec)}")
    compiler = ", compiler_options=sx.sizing.overlap_options()" if job.overlap else ""
    yield f"gradients = sx.value_and_grad(loss_fn, {', '.join(options)})"
    yield f"@jax.jit(donate_argnums=(0, 1){compiler})"
    yield f"def step(model, optimizer, batch):  # {tokens.shape[0]:,} row(s) of {tokens.shape[1]:,} tokens in all"
    yield "    loss, grads = gradients(model, batch)"
    yield "    optimizer.update(model, grads)"
    yield "    return model, optimizer, loss"


def _as_code(value: object) -> str:
    """Returns the `repr` of layouts, formats or a spec, with each class named as a user's program reaches it."""
    code = re.sub(r"\b([A-Z]\w*)\(", r"sx.\1(", repr(value))
    return re.sub(r"\bsx\.(?:PartitionSpec|P)\(", "jax.P(", code)
