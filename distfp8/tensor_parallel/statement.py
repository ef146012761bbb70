"""What the ranks compare before a pass communicates: all that decides which messages they will send."""

import functools
from collections.abc import Sequence

import torch

from distfp8 import settings
from distfp8.quantization.agreement import SAME_CALLS, linears, state
from distfp8.quantization.stack import stated_recipe
from distfp8.tensor_parallel.choosing import ALL_REDUCE, GATHER, SCATTER
from distfp8.tensor_parallel.config import LinearConfig
from distfp8.tensor_parallel.configuration import configuration
from userbuffers.settings import ALLREDUCE
from userbuffers.workspace import Workspace


def _clauses(config: LinearConfig, backward: bool, wgrad: int) -> list[str]:
    assert config.parallel is not None
    (column, sequence, _, _, flags, name), needs = config.parallel, config.needs
    precision = config.backward_precision if backward else config.precision
    kind = GATHER if column != backward else SCATTER if sequence else ALL_REDUCE
    overlap = flags.gather if kind == GATHER else flags.scatter_dgrad if backward else flags.scatter
    clauses = [f"{kind} by {list(config.shape)} to {config.dtype}", f"overlap={overlap}"]
    if backward:
        clauses += ["with no gradient for the input"] * (not needs.input)
        clauses += ["with no gradient for the weight"] * (column and not wgrad)
        clauses += ["leaving the weight's gradient for later"] * (column and wgrad > 1)
        clauses += [f"bulk={flags.reduce_beside_wgrad}, gathering={flags.gather_beside_dgrad}"] * column
        clauses += [] if precision is None else [f"in {precision.quantizers[-1].dtype}{' blocks' * precision.blocks}"]
    request = configuration.requests.get((f"{name}_{'dgrad' if backward else 'fprop'}", precision is not None))
    return clauses + ["fast"] * config.fast[backward] + ([] if request is None else [str(request)])


@functools.lru_cache(maxsize=1024)
def _statement(
    configs: tuple[LinearConfig, ...],
    wgrads: Sequence[int] | None,
    shape: torch.Size,
    recipe: str,
    own_scale: bool,
    timed: bool,
    sums: str,
    _configuration: int,
) -> str:
    """What is likeliest to differ comes first, since a long statement is cut."""
    backward, laid_out = wgrads is not None, f" as [*, {', '.join(map(str, shape[1:-1]))}]" * (len(shape) > 2)
    facts = [f"a {'backward' if backward else 'forward'} of {shape[:-1].numel()} tokens{laid_out} {recipe}"]
    for config, wgrad in zip(configs, wgrads or (False, False)):
        if config.communicates_backward if backward else config.communicates_forward:
            facts += _clauses(config, backward, wgrad)
    if sums != ALLREDUCE.default and any(ALL_REDUCE in fact for fact in facts):
        facts.append(f"{ALLREDUCE.name}={sums}")
    facts += ["no stored scale"] * own_scale + ["timed"] * timed
    return ", ".join(facts + [f"reserved={configuration.nbytes}"] * bool(configuration.nbytes))


def agree(
    configs: tuple[LinearConfig, ...], layer: int | None, x: torch.Tensor, wgrads: Sequence[int] | None, own_scale: bool
) -> None:
    """Collective. `x` is a forward's input, or with `wgrads` a backward's gradient, and those
    are each a `Wgrad`. `own_scale` says that under delayed scaling what is gathered takes its scale from its amax."""
    parallel = configs[0].parallel
    assert parallel is not None
    timed = x.is_cuda and settings.AUTOTUNE() and not settings.deterministic()
    doing = _statement(configs, wgrads, x.shape, stated_recipe(), own_scale, timed, ALLREDUCE(), configuration.version)
    workspace = Workspace.from_handle(parallel.group)
    if layer is None:
        state(workspace, doing, SAME_CALLS)
    else:
        linears(workspace).agree(layer, doing)
