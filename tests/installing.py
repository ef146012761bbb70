"""A tiny copy of the source tree, and fresh environments to install into."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from userbuffers.build import recorded

ROOT = Path(__file__).parents[1]
SOURCES = {
    "common/answer.h": "#define ANSWER 42\n",
    "answer.cpp": """#include "common/answer.h"
extern "C" __attribute__((visibility("default"))) int answer() { return ANSWER; }
""",
}
KERNEL = "__global__ void halve(float* x) { *x /= 2; }\n"
BUILD_FILES = ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "scripts/find_mpi.py")
BUILD_FILES += ("scripts/find_nvshmem.py",)
NOT_INHERITED = ("NVTE_", "DISTFP8_", "MAX_JOBS", "MPI_HOME", "MPI4PY_", "NVSHMEM_HOME", "PYTHONPATH")
MPI_HOME = recorded().variables.get("MPI_HOME")


def find_nvcc():
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which(home / "bin/nvcc") or shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


needs_nvcc = pytest.mark.skipif(not find_nvcc(), reason="needs nvcc")
needs_mpi = pytest.mark.skipif(not MPI_HOME, reason="needs a build with MPI, which scripts/test.sh makes")
needs_nvshmem = pytest.mark.skipif(not recorded().nvshmem_library, reason="needs a build with NVTE_ENABLE_NVSHMEM=1")


def run(*command, cwd, succeeds=True, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(command, cwd=cwd, env=environment | variables, **pipes)
    assert (result.returncode == 0) == succeeds, result.stdout
    return result.stdout


class Tree:
    def __init__(self, root):
        self.root = root
        for name in (*BUILD_FILES, "userbuffers/settings.py", "userbuffers/build.py"):
            self.write(name, (ROOT / name).read_text())
        for package in ("distfp8", "userbuffers"):
            self.write(f"{package}/__init__.py", "")
        for name, text in SOURCES.items():
            self.write(f"csrc/{name}", text)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def setup(self, *arguments, **options):
        return run(sys.executable, "setup.py", *arguments, cwd=self.root, **options)

    def build(self, **options):
        return self.setup("build_ext", "--inplace", **options)

    def libraries(self):
        return {path.parent.name: path for path in self.root.glob("*/_C.*so")}

    def record(self):
        return json.loads((self.root / "userbuffers/build.json").read_text())

    def hide_nvcc(self):
        """Returns the variables of a machine that has git and no nvcc."""
        programs = self.root.parent / "programs"
        programs.mkdir()
        if git := shutil.which("git"):
            (programs / "git").symlink_to(git)
        self.write("setup.py", (ROOT / "setup.py").read_text().replace("/usr/local/cuda", str(programs)))
        return {"PATH": str(programs), "CUDA_HOME": str(programs)}

    def use_real_sources(self):
        for name in ("csrc", "distfp8", "userbuffers"):
            shutil.rmtree(self.root / name)
            shutil.copytree(ROOT / name, self.root / name, ignore=shutil.ignore_patterns("*.so", "build.json"))


class Environment:
    """A new virtual environment. It borrows this one's packages but distfp8, and but those that it can download."""

    def __init__(self, root, online=False):
        self.root, self.python = root, root / "bin/python"
        self.pip_options = [] if online else ["--no-index", "--no-build-isolation"]
        venv.create(root, symlinks=True)
        (self.packages,) = root.glob("lib/python*/site-packages")
        borrowed = root / "borrowed"
        borrowed.mkdir()
        (self.packages / "borrowed.pth").write_text(str(borrowed))
        withheld = ("distfp8", "userbuffers", *(("mpi4py", "pybind11", "numpy", "tqdm") if online else ()))
        for folder in (folder for folder in map(Path, sys.path) if any(folder.glob("*.dist-info"))):
            for path in folder.glob("*"):
                if not path.name.startswith(withheld) and not (borrowed / path.name).exists():
                    (borrowed / path.name).symlink_to(path)

    def run(self, *command, **options):
        return run(*command, cwd=self.root, **options)

    def evaluate(self, expression, **options):
        program = f"import json, sys; from userbuffers import build; print(json.dumps({expression}))"
        return json.loads(self.run(self.python, "-c", program, **options).splitlines()[-1])

    def install(self, tree, route, **variables):
        pip = [self.python, "-m", "pip"]
        if route == "wheel":
            self.run(*pip, "wheel", *self.pip_options, "--no-deps", "-w", tree.root / "dist", tree.root, **variables)
            source, variables = next(tree.root.glob("dist/*.whl")).as_uri(), {}
        elif route == "sdist":
            tree.setup("sdist", DISTFP8_BUILD_CUDA="0")
            source = next(tree.root.glob("dist/*.tar.gz")).as_uri()
        elif route == "git":
            for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start"]):
                run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *step, cwd=tree.root)
            commit = run("git", "rev-parse", "HEAD", cwd=tree.root).strip()
            source = f"git+{tree.root.as_uri()}@{commit}"  # pip caches the wheel of a commit
        else:
            source = tree.root.as_uri()
        requirement = ["--editable", tree.root] if route == "editable" else [source, "tqdm"]
        self.run(*pip, "install", *self.pip_options, *requirement, PIP_CACHE_DIR=str(self.root / "cache"), **variables)
