"""What a dense block computes, and which of its gradients are wanted."""

from typing import NamedTuple

from distfp8.functional.last_run import LastRun
from distfp8.functional.norm import Norm
from distfp8.tensor_parallel.linear import LinearStep, Needs
from userbuffers.workspace import Workspace


class Skip:
    """A residual connection around the block, whose gradient the norm's backward adds."""

    NONE = 0
    ADD = 1  # the input is added to the output
    FORK = 2  # the input is returned beside the output, to be added later


class Dense(NamedTuple):
    norm: Norm | None
    first: LinearStep
    activation: int | None  # as in `activation.NAMES`
    second: LinearStep | None
    skip: int = Skip.NONE  # needs a norm
    saves_input: bool = False  # and casts it again, where something else holds it anyway
    last_run: LastRun | None = None


class Plan(NamedTuple):
    block: Dense
    norm: Needs
    first: Needs
    second: Needs
    addend: bool


def token_shares(step: LinearStep, column: bool) -> int:
    """Among how many ranks the tokens of a column layer's input, or else of a row layer's output, are split."""
    group = None if step.parallel is None else step.parallel.gathers_over(column)
    return 1 if group is None else Workspace.from_handle(group).size
