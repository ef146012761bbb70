"""The registry of environment variables, with those of the build and of userbuffers.

setup.py runs this file before torch is installed, so it imports the standard library only.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Kind(NamedTuple):
    """How to read a value, and what to call the values that are allowed."""

    expects: str
    parse: Callable[[str], Any]


def _lookup(expects: str, values: dict[str, Any]) -> Kind:
    return Kind(expects, lambda text: values[text.lower()])


def _checked(expects: str, convert: Callable[[str], Any], allowed: Callable[[Any], bool]) -> Kind:
    def parse(text: str) -> Any:
        if not allowed(value := convert(text)):
            raise ValueError(text)
        return value

    return Kind(expects, parse)


def one_of(*names: str) -> Kind:
    return _lookup(", ".join(names), {name.lower(): name for name in names})


def _architectures(text: str) -> list[str]:
    return text.replace(".", "").replace(";", " ").replace(",", " ").split()


_TRUTH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
BOOLEAN = _lookup("0 or 1", _TRUTH)
BOOLEAN_OR_AUTO = _lookup("0, 1 or auto", {**_TRUTH, "auto": None})
COUNT = _checked("an integer above 0", int, lambda value: value > 0)
NATURAL = _checked("an integer from 0 up", int, lambda value: value >= 0)
SECONDS = _checked("seconds above 0", float, lambda value: 0 < value < float("inf"))
TEXT = Kind("text", str)
ARCHITECTURES = _checked(
    "a list such as 89;90", _architectures, lambda names: bool(names) and all(n.rstrip("af").isdigit() for n in names)
)

REGISTRY: dict[str, "Setting[Any]"] = {}
# os.environ takes a microsecond to miss, and some settings are read at every launch.
_ENCODED = getattr(os.environ, "_data", None) if os.supports_bytes_environ else None


# Each is told of every read, with a function that finds the variable's text, and that text.
observers: list[Callable[[Callable[[], Any], Any], None]] = []


class Setting(Generic[T]):
    """One variable. Calling it reads the environment, so a change takes effect at the next use."""

    def __init__(self, area: str, name: str, kind: Kind, default: T, help: str, *, collective: bool = False) -> None:
        assert name not in REGISTRY, f"{name} is declared twice"
        self.area, self.name, self.kind, self.default, self.help = area, name, kind, default, help
        self.collective = collective  # changes a collective, so the ranks of a group must agree on it
        source: Any = (os.environ.get, name) if _ENCODED is None else (_ENCODED.get, os.fsencode(name))
        self._look_up = functools.partial(*source)
        REGISTRY[name] = self

    def __call__(self) -> T:
        found = self._look_up()
        for observe in observers:
            observe(self._look_up, found)
        text = found and os.fsdecode(found).strip()
        if not text:
            return self.default
        try:
            return self.kind.parse(text)
        except (KeyError, ValueError):
            raise ValueError(f"{self.name}={text!r} is not valid. Expected {self.kind.expects}.") from None


BUILD_CUDA = Setting[bool | None](
    "build", "DISTFP8_BUILD_CUDA", BOOLEAN_OR_AUTO, None, "0 skips the native build; 1 fails without nvcc."
)
CUDA_ARCHS = Setting("build", "NVTE_CUDA_ARCHS", ARCHITECTURES, ["89", "90"], "GPU architectures to compile for.")
BUILD_DEBUG = Setting("build", "NVTE_BUILD_DEBUG", BOOLEAN, False, "Compile with symbols and without optimisation.")
BUILD_MAX_JOBS = Setting[int | None](
    "build", "NVTE_BUILD_MAX_JOBS", COUNT, None, "Files compiled at once; unset, `MAX_JOBS` decides."
)
MAX_JOBS = Setting[int | None]("build", "MAX_JOBS", COUNT, None, "Files compiled at once; unset, one per core.")
BUILD_THREADS_PER_JOB = Setting("build", "NVTE_BUILD_THREADS_PER_JOB", COUNT, 1, "nvcc's `--threads`.")
USE_CCACHE = Setting("build", "NVTE_USE_CCACHE", BOOLEAN, False, "Compile through a compiler cache.")
CCACHE_BIN = Setting("build", "NVTE_CCACHE_BIN", TEXT, "ccache", "The compiler cache to use.")
ACTIVATION_FAST_MATH = Setting(
    "build", "NVTE_BUILD_ACTIVATION_WITH_FAST_MATH", BOOLEAN, False, "Compile `csrc/activation` with fast math."
)
WITH_MPI = Setting("build", "NVTE_UB_WITH_MPI", BOOLEAN, False, "Let ranks start from MPI. It brings in mpi4py.")
MPI_HOME = Setting[str | None](
    "build", "MPI_HOME", TEXT, None, "The MPI installation to use; unset, that of the `mpirun` on `PATH`."
)
WITH_NVSHMEM = Setting(
    "build", "NVTE_ENABLE_NVSHMEM", BOOLEAN, False, "Add the `nvshmem` transport. It brings in nvshmem4py."
)
NVSHMEM_HOME = Setting[str | None](
    "build", "NVSHMEM_HOME", TEXT, None, "The NVSHMEM installation to use; unset, NVIDIA's Python package."
)

TRANSPORT = Setting(
    "communication",
    "USERBUFFERS_TRANSPORT",
    one_of("auto", "process_group", "cuda_ipc", "nvshmem", "host"),
    "auto",
    "Force a transport. `cuda_ipc` and `nvshmem` concern GPU tensors only, and `host` CPU tensors only.",
    collective=True,
)
NVSHMEM_BYTES = Setting(
    "communication",
    "USERBUFFERS_NVSHMEM_BYTES",
    COUNT,
    1 << 30,
    "The size of each rank's NVSHMEM arena, which all its groups share. It is read when NVSHMEM starts.",
    collective=True,
)
ALLREDUCE = Setting(
    "communication",
    "USERBUFFERS_ALLREDUCE",
    one_of("auto", "one_shot", "two_shot", "hierarchical"),
    "auto",
    "Force an all-reduce algorithm. `hierarchical` concerns only groups with several ranks on each of several hosts.",
    collective=True,
)
PUSH_BY_KERNEL = Setting[bool | None](
    "communication",
    "NVTE_AG_P2P_MULTI_ATOMIC",
    BOOLEAN_OR_AUTO,
    None,
    "1 pushes the chunks that travel beside a GEMM by one kernel, and 0 by the copy engine. Unset, the copy engine "
    "does unless a kernel is timed faster.",
    collective=True,
)
HOST_ID = Setting(
    "communication",
    "USERBUFFERS_HOST_ID",
    TEXT,
    "",
    "Ranks that differ in it count as being on different hosts, and share no memory.",
)
TIMEOUT = Setting[float | None](
    "communication",
    "UB_TIMEOUT",
    SECONDS,
    None,
    "How long a rank waits for a peer before it raises. Unset, the process group's timeout, or 600 without a group.",
)
