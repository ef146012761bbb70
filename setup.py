"""The native build, by nvcc and pybind11 with no libtorch or libcuda, and its record. The rest is in pyproject.toml."""

import hashlib
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

from setuptools import Extension, setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

CSRC = Path("csrc")
# pip gives each install a new temporary folder, so objects that should outlive it go here.
OBJECTS = Path("build", "objects", sys.implementation.cache_tag)
# Importing the package would import torch, which the build does not need.
settings = runpy.run_path("userbuffers/settings.py")
records = runpy.run_path("userbuffers/build.py")


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    candidates = [f"{home}/bin/nvcc"] if home else []
    return next(filter(None, map(shutil.which, [*candidates, "nvcc", "/usr/local/cuda/bin/nvcc"])), None)


def architecture_flags() -> list[str]:
    # Hopper's wgmma exists only in the "a" target, whose code runs on no other GPU.
    targets = dict.fromkeys("90a" if name == "90" else name for name in settings["CUDA_ARCHS"]())
    lowest = min(int(name.rstrip("af")) for name in targets)
    machine_code = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in targets]
    return [*machine_code, f"-gencode=arch=compute_{lowest},code=compute_{lowest}"]


def compile_flags(source: Path) -> list[str]:
    flags = ["-std=c++17", f"-I{CSRC}", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    flags += ["-g", "-G", "-O0"] if settings["BUILD_DEBUG"]() else ["-O3"]
    if source.suffix == ".cu":
        flags += ["--expt-relaxed-constexpr", "-Xptxas=-v", *architecture_flags()]
        if settings["ACTIVATION_FAST_MATH"]() and source.is_relative_to(CSRC / "activation"):
            flags.append("--use_fast_math")
    return flags


def compiler_cache() -> list[str]:
    if not settings["USE_CCACHE"]():
        return []
    if not shutil.which(cache := settings["CCACHE_BIN"]()):
        raise CompileError(f"NVTE_USE_CCACHE is on, but {cache!r} was not found. Install it or set NVTE_CCACHE_BIN.")
    return [cache]


def run(command: list[str]) -> None:
    """Prints in one piece, so that parallel jobs do not interleave."""
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    print(f"{shlex.join(command)}\n{result.stdout}", end="", flush=True)
    if result.returncode:
        raise CompileError(f"nvcc could not make {command[-1]}. DISTFP8_BUILD_CUDA=0 installs without the kernels.")


class Toolchain:
    def __init__(self, nvcc: str) -> None:
        import pybind11

        self.nvcc = nvcc
        self.includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        # pybind11 counts by its version, since an isolated build puts it somewhere new each time.
        self.common_inputs = hashlib.sha256(subprocess.check_output([nvcc, "--version"]))
        self.common_inputs.update(pybind11.__version__.encode())
        for path in sorted(CSRC.rglob("*")):
            if path.is_file() and path.suffix not in (".cu", ".cpp"):
                self.common_inputs.update(bytes(path) + path.read_bytes())

    def compile(self, source: Path) -> Path:
        """The object of `source`, made again only if it, a header, the flags or the compiler changed."""
        flags = compile_flags(source)
        inputs = self.common_inputs.copy()
        inputs.update(shlex.join(flags).encode() + source.read_bytes())
        output, stamp = (OBJECTS / f"{source}.{suffix}" for suffix in ("o", "sha256"))
        if not (output.exists() and stamp.exists() and stamp.read_text() == inputs.hexdigest()):
            output.parent.mkdir(parents=True, exist_ok=True)
            stamp.unlink(missing_ok=True)
            flags += [*self.includes, f"--threads={settings['BUILD_THREADS_PER_JOB']()}"]
            run([*compiler_cache(), self.nvcc, *flags, "-c", str(source), "-o", str(output)])
            stamp.write_text(inputs.hexdigest())
        return output

    def link(self, objects: list[Path], library: Path) -> None:
        library.parent.mkdir(parents=True, exist_ok=True)
        # Our copy of the CUDA runtime stays private, so that it cannot be confused with torch's.
        flags = ["-shared", "--cudart=static", "-Xlinker=--exclude-libs=ALL", *architecture_flags()]
        # NVIDIA's Python packages keep the runtime in lib, where nvcc does not look.
        flags.append(f"-L{Path(self.nvcc).resolve().parents[1] / 'lib'}")
        run([self.nvcc, *flags, *map(str, objects), "-o", str(library)])


def kernel_options() -> tuple[str, dict[str, str]]:
    """nvcc's version, and the variables that compile the same kernels again."""
    nvcc = find_nvcc()
    assert nvcc is not None
    version = re.findall(r", V([\d.]+)", subprocess.check_output([nvcc, "--version"], text=True))[0]
    variables = {"DISTFP8_BUILD_CUDA": "1", "CUDA_HOME": str(Path(nvcc).absolute().parents[1])}
    variables["NVTE_CUDA_ARCHS"] = ";".join(settings["CUDA_ARCHS"]())
    switches = settings["BUILD_DEBUG"], settings["ACTIVATION_FAST_MATH"]
    return version, variables | {switch.name: "1" for switch in switches if switch()}


def mpi_options() -> tuple[str, dict[str, str]]:
    """The MPI library, and the variables that find it again."""
    try:
        home, library = runpy.run_path("scripts/find_mpi.py")["find_mpi"](settings["MPI_HOME"]())
    except ValueError as error:
        raise PlatformError(f"NVTE_UB_WITH_MPI is on, but {error}") from None
    return str(library), {"NVTE_UB_WITH_MPI": "1", "MPI_HOME": str(home)}


def nvshmem_options() -> tuple[str, dict[str, str]]:
    """NVSHMEM's library, and the variables that find it again."""
    home = settings["NVSHMEM_HOME"]()
    try:
        library = runpy.run_path("scripts/find_nvshmem.py")["find_nvshmem"](home)
    except ValueError as error:
        raise PlatformError(f"NVTE_ENABLE_NVSHMEM is on, but {error}") from None
    return str(library), {"NVTE_ENABLE_NVSHMEM": "1"} | ({"NVSHMEM_HOME": str(Path(home).absolute())} if home else {})


def requirements() -> list[str]:
    bindings = [records["MPI4PY"]] * settings["WITH_MPI"]() + [records["nvshmem4py"]()] * settings["WITH_NVSHMEM"]()
    return ["torch>=2.11", "numpy", *bindings]


def describe_build(has_kernels: bool) -> str:
    declined = {"DISTFP8_BUILD_CUDA": "0"} if settings["BUILD_CUDA"]() is False else {}
    nvcc, kernel_variables = kernel_options() if has_kernels else (None, declined)
    mpi_library, mpi_variables = mpi_options() if settings["WITH_MPI"]() else (None, {})
    nvshmem_library, nvshmem_variables = nvshmem_options() if settings["WITH_NVSHMEM"]() else (None, {})
    record = records["Build"](
        nvcc=nvcc,
        architectures=settings["CUDA_ARCHS"]() if has_kernels else [],
        mpi_library=mpi_library,
        variables=kernel_variables | mpi_variables | nvshmem_variables,
        source=str(Path.cwd()),
        tools=records["installed_tools"](),
        nvshmem_library=nvshmem_library,
    )
    return json.dumps(record._asdict(), indent=2) + "\n"


class BuildWithNvcc(build_ext):
    def run(self) -> None:
        record = describe_build(bool(self.extensions))  # first, to report a bad library before the long compile
        super().run()
        root = Path() if self.inplace else Path(self.build_lib)
        if not self.extensions:
            for package in ("distfp8", "userbuffers"):
                (root / self.get_ext_filename(f"{package}._C")).unlink(missing_ok=True)
        (root / "userbuffers").mkdir(parents=True, exist_ok=True)
        (root / "userbuffers" / records["RECORD"].name).write_text(record)

    def build_extension(self, ext: Extension) -> None:
        nvcc = find_nvcc()
        assert nvcc is not None
        toolchain = Toolchain(nvcc)
        jobs = settings["BUILD_MAX_JOBS"]() or settings["MAX_JOBS"]() or len(os.sched_getaffinity(0))
        with ThreadPoolExecutor(jobs) as pool:
            objects = list(pool.map(toolchain.compile, map(Path, ext.sources)))
        toolchain.link(objects, Path(self.get_ext_fullpath(ext.name)))


class BuildAndRecord(build):
    """Runs build_ext even with nothing to compile, since it writes the record and removes older kernels."""

    sub_commands: ClassVar = [(name, None if name == "build_ext" else wanted) for name, wanted in build.sub_commands]


def extensions() -> list[Extension]:
    wanted = settings["BUILD_CUDA"]()
    if wanted is False:
        return []
    if find_nvcc() is None:
        missing = "nvcc is not in CUDA_HOME, on PATH or in /usr/local/cuda"
        if wanted:
            sys.exit(f"DISTFP8_BUILD_CUDA=1, but {missing}.")
        print(f"distfp8: {missing}, so the kernels are left out.", file=sys.stderr)
        return []
    sources: dict[str, list[str]] = {}
    for path in sorted([*CSRC.rglob("*.cu"), *CSRC.rglob("*.cpp")]):
        package = "userbuffers" if path.is_relative_to(CSRC / "userbuffers") else "distfp8"
        sources.setdefault(package, []).append(str(path))
    return [Extension(f"{package}._C", list(paths)) for package, paths in sources.items()]


if __name__ == "__main__":
    setup(
        install_requires=requirements(),
        ext_modules=extensions(),
        cmdclass={"build": BuildAndRecord, "build_ext": BuildWithNvcc},
    )
