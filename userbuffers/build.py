"""What this installation was built with, and how to build it with more.

setup.py runs this file before torch is installed, so it imports the standard library only.
"""

import ctypes
import functools
import importlib
import importlib.metadata
import importlib.util
import json
import os
import shlex
import sys
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlparse

RECORD = Path(__file__).resolve().with_name("build.json")
MPI4PY = "mpi4py>=4.1"  # the first to read MPI4PY_LIBMPI
NVSHMEM_LIBRARY = "libnvshmem_host.so.3"


class Build(NamedTuple):
    nvcc: str | None  # its version, or None if the kernels were left out
    architectures: list[str]  # as NVTE_CUDA_ARCHS names them
    mpi_library: str | None
    variables: dict[str, str]  # those that make the same build again
    source: str | None  # the folder it was built in, which may have gone
    tools: dict[str, str]
    nvshmem_library: str | None = None

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """Whether this GPU can load the kernels, if only by compiling the PTX of the lowest target."""
        return any(divmod(int(name.rstrip("af")), 10) <= capability for name in self.architectures)


@functools.cache
def recorded() -> Build:
    """Empty for a checkout that was never built."""
    if not RECORD.exists():
        return Build(nvcc=None, architectures=[], mpi_library=None, variables={}, source=None, tools={})
    return Build(**json.loads(RECORD.read_text()))


def installed_tools() -> dict[str, str]:
    """The versions of the build's requirements, or nothing if one is missing."""
    try:
        return {name: importlib.metadata.version(name) for name in ("setuptools", "pybind11")}
    except importlib.metadata.PackageNotFoundError:
        return {}


def _in_packages(pattern: str) -> list[Path]:
    """An isolated build hides the environment's packages from sys.path."""
    folders = [*sys.path, sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    return [path.absolute() for folder in folders for path in Path(folder).glob(pattern)]


def nvshmem_library_in(home: str | None) -> Path | None:
    """With no `home`, that of NVIDIA's Python package."""
    homes = [Path(home).absolute()] if home else _in_packages("nvidia/nvshmem")
    candidates = (each / folder / NVSHMEM_LIBRARY for each in homes for folder in ("lib", "lib64"))
    return next(filter(Path.exists, candidates), None)


def nvshmem4py() -> str:
    """The requirement, for the CUDA of the packages that torch has brought."""
    on_12 = _in_packages("nvidia_nccl_cu12-*") or _in_packages("nvidia_nvshmem_cu12-*")
    return f"nvshmem4py-cu{12 if on_12 else 13}>=0.4.1"


def _install_nvshmem4py() -> str:
    return shlex.join([*_installer(), nvshmem4py()])


def _is_source(folder: Path) -> bool:
    return (folder / "setup.py").exists() and (folder / "userbuffers").is_dir()


def _origin() -> list[str] | None:
    """pip's arguments for the source of the running code, if that is still to be had."""
    root = RECORD.parents[1]
    if _is_source(root):
        return ["--editable", str(root)]
    installed = next(iter(importlib.metadata.distributions(name="distfp8", path=[str(root)])), None)
    if text := installed and installed.read_text("direct_url.json"):
        origin = json.loads(text)
        url, parts = origin["url"], urlparse(origin["url"])
        inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        if vcs := origin.get("vcs_info"):
            return [f"{vcs['vcs']}+{url}@{vcs['commit_id']}{inside}"]
        has_gone = parts.scheme == "file" and not Path(unquote(parts.path)).exists()
        if not has_gone and not parts.path.endswith(".whl"):
            return [url + inside]
    folder = recorded().source
    return [folder] if folder and _is_source(Path(folder)) else None


def _installer() -> list[str]:
    # The environments that uv makes have no pip.
    if importlib.util.find_spec("pip") is None:
        return ["uv", "pip", "install", "--python", sys.executable]
    return [sys.executable, "-m", "pip", "install"]


def rebuild_command(**variables: str) -> str:
    """The shell command that installs the same source again, with the recorded options and these."""
    build, origin = recorded(), _origin()
    variables = build.variables | variables
    # pip would otherwise keep what is installed, or take the wheel it built last time. --no-deps spares torch.
    command = [*_installer(), "--force-reinstall", "--no-deps", "--no-cache-dir"]
    if build.tools and build.tools == installed_tools():
        command.append("--no-build-isolation")  # needs no network
    if variables.get("NVTE_UB_WITH_MPI") == "1" and importlib.util.find_spec("mpi4py") is None:
        command.append(MPI4PY)
    # By itself, since it brings the library that the build checks, and must not replace one that torch pins.
    wanting = variables.get("NVTE_ENABLE_NVSHMEM") == "1" and importlib.util.find_spec("nvshmem") is None
    first = [_install_nvshmem4py(), "&&"] if wanting else []
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    source = shlex.join(origin) if origin else ".  # in a checkout of distfp8"
    return " ".join([*first, *assignments, shlex.join(command), source])


def rebuild_command_for(capability: tuple[int, int]) -> str:
    """The command that adds the kernels for this GPU."""
    architectures = dict.fromkeys([*recorded().architectures, f"{capability[0]}{capability[1]}"])
    return rebuild_command(DISTFP8_BUILD_CUDA="1", NVTE_CUDA_ARCHS=";".join(architectures))


def lacks(capability: tuple[int, int], has_library: bool) -> str | None:
    """Why there are no kernels for a GPU that could run them, with the remedy."""
    # A library that was copied here may have come without its record.
    if has_library and (recorded().nvcc is None or recorded().runs_on(capability)):
        return None
    how = f"for newer GPUs than sm_{capability[0]}{capability[1]}" if has_library else "without nvcc"
    return f"this build was made {how}; to add the kernels, run `{rebuild_command_for(capability)}`"


def mpi(purpose: str) -> Any:
    """`mpi4py.MPI`, on the recorded library. Its first import initialises MPI."""
    library = recorded().mpi_library
    if library is None:
        raise RuntimeError(
            f"{purpose} needs MPI, but distfp8 was built without it. Rebuild with the mpirun on PATH, "
            f"or add MPI_HOME to name another MPI:\n    {rebuild_command(NVTE_UB_WITH_MPI='1')}"
        )
    if importlib.util.find_spec("mpi4py") is None:
        raise RuntimeError(
            f"{purpose} needs mpi4py, which is missing. Install it:\n    {shlex.join([*_installer(), MPI4PY])}"
        )
    if "mpi4py.MPI" not in sys.modules and not os.environ.get("MPI4PY_LIBMPI"):
        if not Path(library).exists():
            raise RuntimeError(
                f"{purpose} needs {library}, which distfp8 was built with, but it has gone. Set MPI4PY_LIBMPI to "
                f"another MPI library, or rebuild with the mpirun on PATH:\n    {rebuild_command(MPI_HOME='')}"
            )
        os.environ["MPI4PY_LIBMPI"] = library
    return importlib.import_module("mpi4py.MPI")


def nvshmem_library() -> Path:
    """The recorded one. NVIDIA's Python package is looked for anew, since a wheel may be installed anywhere."""
    made = recorded()
    if made.nvshmem_library is None:
        raise RuntimeError(
            "distfp8 was built without NVSHMEM. Rebuild with NVIDIA's Python package, or add NVSHMEM_HOME to name "
            f"another installation:\n    {rebuild_command(NVTE_ENABLE_NVSHMEM='1')}"
        )
    if importlib.util.find_spec("nvshmem") is None:
        raise RuntimeError(f"nvshmem4py is missing. Install it:\n    {_install_nvshmem4py()}")
    if (library := nvshmem_library_in(made.variables.get("NVSHMEM_HOME"))) is None:
        raise RuntimeError(
            f"{made.nvshmem_library}, which distfp8 was built with, has gone. Rebuild with NVIDIA's Python package, "
            f"or name another installation:\n    {rebuild_command(NVSHMEM_HOME='')}"
        )
    return library


def nvshmem() -> Any:
    """`nvshmem.bindings`, which finds its library among the process's global symbols. Nothing is started."""
    try:
        ctypes.CDLL(str(nvshmem_library()), ctypes.RTLD_GLOBAL)
        return importlib.import_module("nvshmem.bindings")
    except (OSError, ImportError) as error:
        raise RuntimeError(f"NVSHMEM does not load: {error}") from error


def nvshmem_missing() -> str | None:
    """Why NVSHMEM cannot be loaded, with the remedy."""
    try:
        nvshmem()
    except RuntimeError as error:
        return str(error)
    return None
