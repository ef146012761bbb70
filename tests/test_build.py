"""The real setup.py and nvcc, on a copy of the tree whose sources are tiny."""

import ctypes
import os
import runpy
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    "common/answer.h": "#define ANSWER 42\n",
    "answer.cpp": """#include "common/answer.h"
extern "C" __attribute__((visibility("default"))) int answer() { return ANSWER; }
""",
}
KERNEL = "__global__ void halve(float* x) { *x /= 2; }\n"
BUILD_VARIABLES = ("NVTE_", "DISTFP8_", "MAX_JOBS")


def find_nvcc():
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which(home / "bin/nvcc") or shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


needs_nvcc = pytest.mark.skipif(not find_nvcc(), reason="needs nvcc")


class Tree:
    def __init__(self, root):
        self.root = root
        for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "userbuffers/settings.py"):
            self.write(name, (ROOT / name).read_text())
        for package in ("distfp8", "userbuffers"):
            self.write(f"{package}/__init__.py", "")
        for name, text in SOURCES.items():
            self.write(f"csrc/{name}", text)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def setup(self, *arguments, succeeds=True, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(BUILD_VARIABLES)}
        result = subprocess.run(
            [sys.executable, "setup.py", *arguments],
            cwd=self.root,
            env=environment | variables,
            capture_output=True,
            text=True,
        )
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout + result.stderr

    def build(self, **options):
        return self.setup("build_ext", "--inplace", **options)

    def libraries(self):
        return {path.parent.name: path for path in self.root.glob("*/_C.*so")}


def compiled(output):
    """The command that compiled each source."""
    return {line.split()[-3]: line for line in output.splitlines() if " -c csrc/" in line}


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


@needs_nvcc
def test_each_package_gets_a_library_that_loads_without_cuda(tree):
    tree.write("csrc/userbuffers/halve.cu", KERNEL)
    output = tree.build()
    assert "for 'sm_89'" in output and "for 'sm_90a'" in output and "registers" in output
    assert "code=compute_89" in output
    ours, theirs = (tree.libraries()[package] for package in ("distfp8", "userbuffers"))
    assert ctypes.CDLL(ours).answer() == 42
    assert not hasattr(ctypes.CDLL(theirs), "answer") and not hasattr(ctypes.CDLL(theirs), "cudaMalloc")
    assert b"halve" in theirs.read_bytes() and b"halve" not in ours.read_bytes()
    needed = subprocess.check_output(["ldd", theirs], text=True)
    assert "libcuda" not in needed and "libtorch" not in needed


@needs_nvcc
def test_only_what_changed_is_compiled_again(tree):
    tree.build()
    assert list(tree.libraries()) == ["distfp8"]
    tree.write("csrc/other.cpp", "int other;\n")
    assert list(compiled(tree.build())) == ["csrc/other.cpp"]
    tree.write("csrc/common/answer.h", "#define ANSWER 43\n")
    assert len(compiled(tree.build())) == 2
    assert ctypes.CDLL(tree.libraries()["distfp8"]).answer() == 43
    debug = compiled(tree.build(NVTE_BUILD_DEBUG="on"))
    assert len(debug) == 2 and all("-O0" in command for command in debug.values())


@needs_nvcc
def test_build_variables_reach_the_compiler(tree):
    tree.write("csrc/activation/halve.cu", KERNEL)
    tree.write("csrc/quantize/twice.cu", KERNEL.replace("halve", "twice"))
    output = tree.build(
        NVTE_CUDA_ARCHS="9.0",
        NVTE_BUILD_ACTIVATION_WITH_FAST_MATH="1",
        NVTE_BUILD_THREADS_PER_JOB="2",
        NVTE_BUILD_MAX_JOBS="1",
        NVTE_USE_CCACHE="1",
        NVTE_CCACHE_BIN="env",  # like a compiler cache, it runs its arguments
    )
    commands = compiled(output)
    assert "for 'sm_90a'" in output and "code=compute_90 " in output and "sm_89" not in output
    assert [source for source in commands if "fast_math" in commands[source]] == ["csrc/activation/halve.cu"]
    assert all(command.startswith("env ") and "--threads=2" in command for command in commands.values())


@needs_nvcc
def test_a_compile_error_fails_the_build(tree):
    tree.write("csrc/answer.cpp", "#error a broken source\n")
    assert "a broken source" in tree.build(succeeds=False)
    assert not tree.libraries()


@needs_nvcc
@pytest.mark.parametrize(
    "variables", [{"NVTE_CUDA_ARCHS": "hopper"}, {"MAX_JOBS": "0"}, {"NVTE_USE_CCACHE": "1", "NVTE_CCACHE_BIN": "none"}]
)
def test_a_bad_build_variable_is_named(tree, variables):
    output = tree.build(succeeds=False, **variables)
    assert all(name in output.splitlines()[-1] for name in variables)


@needs_nvcc
def test_cuda_home_comes_before_path(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").symlink_to(find_nvcc())
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.chdir(ROOT)
    assert runpy.run_path("setup.py")["find_nvcc"]() == str(tmp_path / "bin/nvcc")


def test_the_native_build_can_be_skipped(tree):
    tree.build(DISTFP8_BUILD_CUDA="0")
    assert not tree.libraries()


def test_without_nvcc_the_build_is_pure_python_unless_cuda_is_required(tree):
    empty = str(tree.root / "empty")
    tree.write("setup.py", (ROOT / "setup.py").read_text().replace("/usr/local/cuda", empty))
    assert "the kernels are left out" in tree.build(PATH=empty, CUDA_HOME=empty)
    assert "DISTFP8_BUILD_CUDA=1" in tree.build(PATH=empty, CUDA_HOME=empty, DISTFP8_BUILD_CUDA="1", succeeds=False)
    assert not tree.libraries()


def test_the_source_distribution_carries_csrc(tree):
    tree.setup("sdist", DISTFP8_BUILD_CUDA="0")
    with tarfile.open(next(tree.root.glob("dist/*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"userbuffers/settings.py", *(f"csrc/{name}" for name in SOURCES)} <= names
