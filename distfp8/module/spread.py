"""Modules whose parameters are split along dimension 0 over a group, as experts are under expert parallelism.

Any module can say so, once it holds only its rank's rows, and before `fully_shard`:

    for name, whole in list(module.named_parameters(recurse=False)):
        setattr(module, name, nn.Parameter(whole.detach().chunk(group.size())[group.rank()].clone()))
    spread(module, group)

Its backward must leave in each gradient the sum over the tokens of all the group's ranks. In return:

- `sync_gradients` sums it over the ranks that hold the same rows, and `clip_grad_norm_` counts each row once.
- `fully_shard(module, mesh=mesh["expert_dp"])` gives it the mean over all the ranks whose tokens it has seen.
- Sharded checkpoints hold the whole tensors, and load under any other layout.
- The module's state dict gains `ep_shard`, [rank, ranks], and does not load on a rank with other rows.
"""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from distfp8._torch import class_name
from distfp8.module.arguments import workspace_of
from distfp8.module.base import Sharding
from distfp8.module.sharded_layer import shard_tag, take_shard_tag
from userbuffers.workspace import Workspace

KEY = "ep_shard"
_ATTRIBUTE = "_distfp8_spread"

spread_modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # for hooks that are given only parameters


@dataclasses.dataclass(frozen=True)
class Spread:
    workspace: Workspace
    names: tuple[str, ...]

    @property
    def shard(self) -> list[int]:
        return [self.workspace.rank, self.workspace.size]

    def sharding(self, tensor: Tensor) -> Sharding:
        return Sharding(0, (len(tensor) * self.workspace.size,), self.workspace.rank, self.workspace.size)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Spread":
        """A copy of the module is spread too."""
        spread_modules.update([memo[id(module)] for module in spread_modules if id(module) in memo])
        return self


def spread(module: nn.Module, group: dist.ProcessGroup | None, names: Iterable[str] | None = None) -> None:
    """Declare that rank r of `group` holds the r-th of equal shares of the rows of these parameters and buffers.

    They are the module's own, by default all its parameters. Without a group, or with one of one rank, nothing changes.
    """
    names = tuple(dict(module.named_parameters(recurse=False)) if names is None else names)
    for name in names:
        if (tensor := (module._parameters | module._buffers).get(name)) is None or not tensor.dim():
            raise ValueError(
                f"names has {name!r}, but a {class_name(module)} has no parameter or buffer with its rows."
            )
    if spread_of(module) is not None:
        raise ValueError(f"This {class_name(module)} is spread already. Declare all its tensors in one call.")
    if (workspace := workspace_of(group)) is not None:
        # torch.distributed.checkpoint.state_dict looks up each key of a state dict as an attribute.
        vars(module).update({_ATTRIBUTE: Spread(workspace, names), KEY: None})
        module.register_state_dict_post_hook(_add_tag)
        module.register_load_state_dict_pre_hook(_take_tag)
        spread_modules.add(module)


def spread_of(module: nn.Module) -> Spread | None:
    return vars(module).get(_ATTRIBUTE)


def spread_over(module: nn.Module, name: str) -> Workspace | None:
    """The group whose ranks hold different rows of that parameter or buffer, if there is one."""
    found = spread_of(module)
    return found.workspace if found is not None and name in found.names else None


def _add_tag(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
    state_dict[prefix + KEY] = shard_tag(vars(module)[_ATTRIBUTE].shard)


def _take_tag(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    take_shard_tag(state_dict, prefix + KEY, vars(module)[_ATTRIBUTE].shard, "expert-parallel")
