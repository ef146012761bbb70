"""The native build: nvcc and pybind11, with no libtorch and no libcuda. The rest is in pyproject.toml."""

import hashlib
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path("csrc")
# pip gives each install a new temporary folder, so objects that should outlive it go here.
OBJECTS = Path("build", "objects", sys.implementation.cache_tag)
# Importing the package would import torch, which the build does not need.
settings = runpy.run_path("userbuffers/settings.py")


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


class BuildWithNvcc(build_ext):
    def build_extension(self, ext: Extension) -> None:
        nvcc = find_nvcc()
        assert nvcc is not None
        toolchain = Toolchain(nvcc)
        jobs = settings["BUILD_MAX_JOBS"]() or settings["MAX_JOBS"]() or len(os.sched_getaffinity(0))
        with ThreadPoolExecutor(jobs) as pool:
            objects = list(pool.map(toolchain.compile, map(Path, ext.sources)))
        toolchain.link(objects, Path(self.get_ext_fullpath(ext.name)))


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
    setup(ext_modules=extensions(), cmdclass={"build_ext": BuildWithNvcc})
