"""What the ranks compare before a pass communicates: all that decides which messages they will send."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from distfp8 import settings
from distfp8.quantization.agreement import SAME_CALLS, LayerRegistry, linears, state
from distfp8.quantization.specs import described
from distfp8.tensor_parallel import choosing
from distfp8.tensor_parallel.choosing import ALL_REDUCE, GATHER, SCATTER
from distfp8.tensor_parallel.config import LinearConfig
from distfp8.tensor_parallel.configuration import configuration
from userbuffers import plan
from userbuffers.settings import ALLREDUCE
from userbuffers.workspace import Workspace


def _clauses(config: LinearConfig, backward: bool, wgrad: int) -> list[str]:
    assert config.parallel is not None
    (column, sequence, _, _, flags, name), needs = config.parallel, config.needs
    in_fp8 = (config.backward_precision if backward else config.precision) is not None
    kind = GATHER if column != backward else SCATTER if sequence else ALL_REDUCE
    overlap = flags.gather if kind == GATHER else flags.scatter_dgrad if backward else flags.scatter
    clauses = [f"{kind} by {list(config.shape)} to {config.dtype}", f"overlap={overlap}"]
    if kind == ALL_REDUCE and ALLREDUCE() != ALLREDUCE.default:
        clauses.append(f"{ALLREDUCE.name}={ALLREDUCE()}")
    if backward:
        clauses += ["with no gradient for the input"] * (not needs.input)
        clauses += ["with no gradient for the weight"] * (column and not wgrad)
        clauses += ["leaving the weight's gradient for later"] * (column and wgrad > 1)
        clauses += [f"bulk={flags.reduce_beside_wgrad}, gathering={flags.gather_beside_dgrad}"] * column
    request = configuration.requests.get((f"{name}_{'dgrad' if backward else 'fprop'}", in_fp8))
    return clauses + ([] if request is None else [str(request)])


def _compare(registry: LayerRegistry, handle: Any, doing: str, rows: int, backward: bool, decisions: Any) -> None:
    registry.agree(layer := handle.tolist(), doing, SAME_CALLS, rows)
    choosing.taken[layer, backward] = decisions


def agree(
    configs: Sequence[LinearConfig], handle: Tensor | None, x: Tensor, wgrads: Sequence[int] | None, own_scale: bool
) -> None:
    """Collective. `x` is a forward's input or, given each linear's `Wgrad`, a backward's gradient. `own_scale` says
    that under delayed scaling what is gathered takes its scale from its amax."""
    first, backward, shape = configs[0], wgrads is not None, x.shape
    assert first.parallel is not None
    recipe = described(None) if first.precision is None else first.precision.description
    laid_out = f" as [*, {', '.join(map(str, shape[1:-1]))}]" * (len(shape) > 2)
    # Shares may differ, and the caller then pads them.
    tokens, rows = (
        ("its share of", shape[0]) if first.gathers_input is not None and not backward else (prod(shape[:-1]), 0)
    )
    # What is likeliest to differ comes first, since a long statement is cut.
    facts = [f"a {'backward' if backward else 'forward'} of {tokens} tokens{laid_out} {recipe}"]
    for config, wgrad in zip(configs, wgrads or (0, 0)):
        config.decisions[backward] = [None]  # which this pass's `choose` fills in
        if config.communicates_backward if backward else config.communicates_forward:
            facts += _clauses(config, backward, wgrad)
    timed = x.is_cuda and settings.AUTOTUNE() and not settings.deterministic()
    facts += ["no stored scale"] * own_scale + ["timed"] * timed
    workspace = Workspace.from_handle(first.parallel.group)
    doing = ", ".join(facts + [f"reserved={configuration.nbytes}"] * (configuration.tp_size == workspace.size))
    if handle is None:
        plan.call(state, workspace, doing, SAME_CALLS, 0, rows)
    else:
        plan.call(
            _compare, linears(workspace), handle, doing, rows, backward, [each.decisions[backward] for each in configs]
        )
