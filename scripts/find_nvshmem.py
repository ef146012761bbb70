"""Finds and checks an NVSHMEM installation, for setup.py."""

import runpy
from pathlib import Path

check_library = runpy.run_path(str(Path(__file__).with_name("find_mpi.py")))["check_library"]
records = runpy.run_path(str(Path(__file__).parents[1] / "userbuffers/build.py"))

# NVSHMEM allows this call before it has started, and with no GPU.
PROBE = """
for name in ("nvshmemx_vendor_get_version_info", "nvshmemx_hostlib_init_attr", "nvshmemx_putmem_signal_on_stream"):
    if not hasattr(library, name):
        sys.exit(f"is not a recent NVSHMEM library: it lacks {name}")
parts = [ctypes.c_int() for _ in range(3)]
library.nvshmemx_vendor_get_version_info(*map(ctypes.byref, parts))
if (parts[0].value, parts[1].value) < (3, 3):
    sys.exit(f"is NVSHMEM {parts[0].value}.{parts[1].value}, and 3.3 or newer is needed")
"""


def find_nvshmem(named_home: str | None) -> Path:
    """The host library. With no name, the installation is NVIDIA's Python package."""
    if named_home and not Path(named_home).is_dir():
        raise ValueError(f"NVSHMEM_HOME={named_home} is not a folder.")
    library = records["nvshmem_library_in"](named_home)
    if library is None and named_home:
        raise ValueError(
            f"NVSHMEM_HOME={named_home} has no {records['NVSHMEM_LIBRARY']} in lib or lib64. Set NVSHMEM_HOME to the "
            "folder above that library's."
        )
    if library is None:
        raise ValueError(
            "NVSHMEM_HOME is unset and NVSHMEM's Python package was not found. Set NVSHMEM_HOME, or first run "
            f"`pip install '{records['nvshmem4py']()}'`. With uv, also add --no-build-isolation."
        )
    check_library(library, PROBE)
    return library
