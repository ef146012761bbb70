"""How long the ranks of a group wait for each other."""

from typing import Any

import torch.distributed as dist
from torch.distributed.constants import default_pg_nccl_timeout, default_pg_timeout

from userbuffers import settings
from userbuffers._torch import backend_options, timeout_of

_WITHOUT_A_GROUP = 600.0


def _is_default(options: Any) -> bool:
    return timeout_of(options) == (default_pg_nccl_timeout if options.backend == "nccl" else default_pg_timeout)


class Timeout:
    """UB_TIMEOUT if it is set, and otherwise the process group's. Calling it gives the seconds in force."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._options = [] if group is None else backend_options(group)
        # torch does not hand the timeout of init_process_group on to the groups that are made after it.
        if self._options and group is not dist.group.WORLD and all(map(_is_default, self._options)):
            self._options += backend_options(dist.group.WORLD)

    def __call__(self) -> float:
        seconds = settings.TIMEOUT()
        if seconds is None:
            seconds = 0.0
            for options in self._options:
                seconds = max(seconds, timeout_of(options).total_seconds())
        return seconds or _WITHOUT_A_GROUP

    def close(self) -> None:
        """gloo's options keep its socket and thread."""
        self._options = []

    def __str__(self) -> str:
        if settings.TIMEOUT() is not None:
            return f"UB_TIMEOUT={self():g} seconds"
        whose = "the process group's timeout" if self._options else "the default"
        return f"{self():g} seconds ({whose}, as UB_TIMEOUT is unset)"


NO_GROUP = Timeout()
