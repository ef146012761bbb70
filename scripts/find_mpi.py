"""Finds and checks an MPI installation, for setup.py. As a script, it prints the folder of the one on PATH."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

LOAD = """
import ctypes, sys
try:
    library = ctypes.CDLL(sys.argv[1])
except OSError as error:
    sys.exit(f"does not load: {error}")
"""
# MPI allows this call before MPI_Init.
PROBE = """
if not all(hasattr(library, name) for name in ("MPI_Init", "MPI_Get_version")):
    sys.exit("is not an MPI library: it lacks MPI_Init or MPI_Get_version")
version, subversion = ctypes.c_int(), ctypes.c_int()
library.MPI_Get_version(ctypes.byref(version), ctypes.byref(subversion))
if version.value < 3:
    sys.exit(f"implements MPI {version.value}.{subversion.value}, and 3.0 or newer is needed")
"""


def check_library(library: Path, probe: str) -> None:
    """In a process of its own, since a broken library can crash it. `probe` exits with what is wrong."""
    run = subprocess.run([sys.executable, "-I", "-S", "-c", LOAD + probe, library], capture_output=True, text=True)
    if run.returncode:
        cause = run.stderr.strip() if run.returncode == 1 else f"crashes when loaded (status {run.returncode})"
        raise ValueError(f"{library} {cause}.")


def _libraries(home: Path, launcher: Path) -> list[Path]:
    """Debian keeps every MPI under /usr, so there the launcher's real name tells which library is its own."""
    names = ["libmpich", "libmpi"] if launcher.name.endswith((".mpich", ".hydra")) else ["libmpi", "libmpich"]
    folders = ["lib", "lib64", f"lib/{sysconfig.get_config_var('MULTIARCH')}", "lib/release"]
    # The shortest versioned name is the soname, which outlives upgrades and needs no development package.
    return [
        path
        for name in names
        for folder in folders
        for pattern in (f"{name}.so.*", f"{name}.so")
        for path in sorted((home / folder).glob(pattern), key=lambda path: len(path.name))
    ]


def find_mpi(named_home: str | None) -> tuple[Path, Path]:
    """The installation and its library. With no name, the installation is that of the mpirun on PATH."""
    if named_home:
        home, called = Path(named_home).absolute(), f"MPI_HOME={named_home}"
        if not home.is_dir():
            raise ValueError(f"{called} is not a folder.")
        launcher = (home / "bin/mpirun").resolve()
    elif mpirun := shutil.which("mpirun"):
        launcher = Path(mpirun).resolve()
        home = launcher.parents[1]
        called = f"{home}, the installation of {mpirun},"
    else:
        raise ValueError("MPI_HOME is unset and no mpirun is on PATH. Install an MPI, or set MPI_HOME to one.")
    if not (libraries := _libraries(home, launcher)):
        raise ValueError(f"{called} has no libmpi.so in lib or lib64. Set MPI_HOME to the folder above that library's.")
    check_library(libraries[0], PROBE)
    return home, libraries[0]


if __name__ == "__main__":
    try:
        print(find_mpi(None)[0])
    except ValueError as error:
        sys.exit(str(error))
