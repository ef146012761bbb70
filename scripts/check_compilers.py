"""Compiles all CUDA code with other compilers and for other GPUs, in a copy of the checkout. Nothing is run on a GPU.

python scripts/check_compilers.py                     # the builds that docs/install.md lists
python scripts/check_compilers.py 89,120 12.8:90      # the nvcc found here; conda-forge's 12.8, through micromamba
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILDS = ["89,100,120", "12.9:89,90", "12.4:89,90"]
BUILD_FILES = ["setup.py", "pyproject.toml", "README.md", "scripts/find_mpi.py"]
HOPPER_KERNELS = ("gemm_kernel", "attention_kernel")
STUB_REGISTERS = 24  # a kernel that was left out only traps
KERNEL = re.compile(r"entry function '(\w+)' for '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL)


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if result.returncode:
        sys.exit(f"{result.stdout}\n{command[0]} failed with {variables}.")
    return result.stdout


def install_cuda(version: str, folder: Path) -> dict[str, str]:
    if not shutil.which("micromamba"):
        sys.exit(f"CUDA {version} is installed with micromamba, which is not on PATH.")
    packages = [f"cuda-{name}={version}" for name in ("nvcc-impl", "cudart-static", "version")]
    run("micromamba", "create", "--yes", "--prefix", folder / "cuda", "--channel", "conda-forge", *packages, cwd=folder)
    return {"CUDA_HOME": str(folder / "cuda")}


def copy_sources(folder: Path) -> None:
    for name in ("csrc", "distfp8", "userbuffers"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "build.json"))
    (folder / "scripts").mkdir()
    for name in BUILD_FILES:
        shutil.copy(ROOT / name, folder / name)


def summarize(log: str) -> None:
    """Prints what ptxas made for each target, and checks that only Hopper got the Hopper kernels."""
    kernels = KERNEL.findall(log)
    assert kernels, f"ptxas reported no kernels:\n{log}"
    for target in dict.fromkeys(target for _, target, _, _ in kernels):
        made = [(name, int(spill), int(registers)) for name, of, spill, registers in kernels if of == target]
        hopper = [registers > STUB_REGISTERS for name, _, registers in made if any(k in name for k in HOPPER_KERNELS)]
        spilling = sum(spill > 0 for _, spill, _ in made)
        print(f"  {target}: {len(made)} kernels, {spilling} spill; {sum(hopper)} of {len(hopper)} Hopper kernels")
        if set(hopper) != {target == "sm_90a"}:
            sys.exit("The Hopper kernels must be in sm_90a, and in no other target.")
    if serialized := log.count("instructions are serialized"):
        print(f"  ptxas serialized wgmma in {serialized} kernels, which will be slow")


def check(build: str, folder: Path) -> None:
    version, _, architectures = build.rpartition(":")
    variables = {"DISTFP8_BUILD_CUDA": "1", "NVTE_CUDA_ARCHS": architectures}
    if version:
        variables |= install_cuda(version, folder)
    copy_sources(folder)
    log = run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=folder, **variables)
    load = "import distfp8._C, userbuffers._C, userbuffers.build as build; print(build.recorded().nvcc)"
    print(f"nvcc {run(sys.executable, '-c', load, cwd=folder).split()[-1]} for {architectures}: compiles and imports")
    summarize(log)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("builds", nargs="*", default=BUILDS, metavar="[CUDA:]ARCHITECTURES")
    for build in parser.parse_args().builds:
        with tempfile.TemporaryDirectory() as folder:
            check(build, Path(folder))
