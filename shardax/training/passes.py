"""One pass of the loss, forwards and backwards, over a batch or a microbatch."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from shardax.aliases import Tree
from shardax.errors import TrainingError
from shardax.jaxpr.reader import Program
from shardax.layouts.flat_array import PlainOrFlat, buffer_of
from shardax.parallel.calls import Call
from shardax.parallel.changes import Change
from shardax.parallel.lazy_weights import Operand, whole
from shardax.parallel.replay import replay
from shardax.training.arguments import Arguments
from shardax.training.reductions import value_of
from shardax.training.step_options import Options

LossFunction: TypeAlias = Callable[[Tree], tuple[Tree, Tree]]
"""Maps `(model, args, kwargs)` to the loss and the auxiliary output."""


class Outputs(NamedTuple):
    """The results of a pass or a step. `grads` has the buffer of each trained weight's gradient, if any were taken."""

    loss: Tree
    aux: Tree
    grads: list[jax.Array]
    changes: list[Change]


@dataclass(frozen=True)
class Pass:
    """A loss function with the traced arrays of its arguments.

    Attributes:
        arrays: The traced values of `arguments.tree.arrays`.
        placed: Takes the position and the rows of a batch array, and splits them over the devices.
    """

    function: LossFunction
    arguments: Arguments
    options: Options
    arrays: list[PlainOrFlat]
    placed: Callable[[int, jax.Array], jax.Array]

    def with_arrays(self, arrays: Mapping[int, PlainOrFlat]) -> "Pass":
        """Returns the same pass with other arrays at some positions."""
        return dataclasses.replace(
            self, arrays=[arrays.get(position, array) for position, array in enumerate(self.arrays)]
        )

    def inputs(self) -> list[Operand]:
        """Returns what a program of the function takes: lazy weights, and the batch on its devices."""
        values = self.arguments.lazy(self.arrays, self.options.gather_dtype)
        return [
            self.placed(position, whole(value)) if position in self.arguments.batch else value
            for position, value in enumerate(values)
        ]

    def trace(self) -> Call:
        """Traces the function on logical weights."""
        try:
            return Call.trace(lambda tree, _: self.function(tree), self.arguments.tree, self.inputs())
        except NameError as error:
            if "unbound axis name" not in str(error):
                raise
            raise TrainingError(
                "The loss names a mesh axis in psum, pmean or a BatchNorm's `axis_name`, but it sees the whole batch "
                "and has nothing to reduce. Leave that out, or pass whole_batch=False to run it on each device."
            ) from error

    def run(self, program: Program) -> list[jax.Array]:
        """Returns the program's results, without gradients."""
        return replay(program, self.inputs())

    def run_with_gradients(
        self, program: Program, objective: Callable[[Sequence[jax.Array]], jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Returns the program's results, and the gradient of `objective` of them for each trained weight's buffer."""
        if not self.options.differentiate:
            return self.run(program), []
        trained = {position: self.arrays[position] for position in self.arguments.trained}

        def forward(trained: dict[int, PlainOrFlat]) -> tuple[jax.Array, list[jax.Array]]:
            results = self.with_arrays(trained).run(program)
            return jnp.asarray(objective(results)), results

        value, pull_back, results = jax.vjp(forward, trained, has_aux=True)
        (grads,) = pull_back(jnp.ones_like(value))
        return results, [buffer_of(grads[position]) for position in trained]

    def run_whole(self) -> Outputs:
        """Returns the outputs of one call on the whole batch."""
        call = self.trace()

        def loss_of(results: Sequence[jax.Array]) -> jax.Array:
            (loss, _), _ = call.outputs(results)
            return value_of(loss)

        results, grads = self.run_with_gradients(call.program, loss_of)
        (loss, aux), changes = call.outputs(results)
        return Outputs(loss, aux, grads, changes)
