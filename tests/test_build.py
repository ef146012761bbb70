"""The real setup.py and nvcc, on a copy of the tree whose sources are tiny."""

import ctypes
import runpy
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.installing import KERNEL, MPI_HOME, ROOT, SOURCES, Tree, find_nvcc, needs_mpi, needs_nvcc
from userbuffers.build import recorded

pytestmark = pytest.mark.slow

MPI_SOURCE = "int MPI_Init() { return 0; } int MPI_Get_version(int* v, int* s) { *v = %d, *s = 1; return 0; }"


def compiled(output):
    """The command that compiled each source."""
    return {line.split()[-3]: line for line in output.splitlines() if " -c csrc/" in line}


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "tree")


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
    machine = tree.hide_nvcc()
    assert "the kernels are left out" in tree.build(**machine)
    assert "DISTFP8_BUILD_CUDA=1" in tree.build(**machine, DISTFP8_BUILD_CUDA="1", succeeds=False)
    assert not tree.libraries()
    assert tree.record()["nvcc"] is None and tree.record()["variables"] == {}


def test_the_source_distribution_carries_csrc_and_no_record(tree):
    tree.build(DISTFP8_BUILD_CUDA="0")
    tree.setup("sdist", DISTFP8_BUILD_CUDA="0")
    with tarfile.open(next(tree.root.glob("dist/*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {
        "userbuffers/settings.py",
        "scripts/find_nvshmem.py",
        "scripts/find_mpi.py",
        *(f"csrc/{name}" for name in SOURCES),
    } <= names
    assert "userbuffers/build.json" not in names


def wheel_files(tree, **variables):
    shutil.rmtree(tree.root / "dist", ignore_errors=True)
    tree.setup("bdist_wheel", **variables)
    with zipfile.ZipFile(next(tree.root.glob("dist/*.whl"))) as wheel:
        return {Path(name).name: wheel.read(name) for name in wheel.namelist()}


@needs_nvcc
def test_the_record_follows_each_build_and_no_older_kernels_remain(tree):
    tree.build(NVTE_CUDA_ARCHS="8.9")
    record = tree.record()
    assert f"V{record['nvcc']}\n" in subprocess.check_output([find_nvcc(), "--version"], text=True)
    assert record["architectures"] == ["89"] and record["mpi_library"] is None
    tree.build(NVTE_CUDA_ARCHS="90", MAX_JOBS="0", succeeds=False)
    assert tree.record() == record and tree.libraries()
    files = wheel_files(tree, DISTFP8_BUILD_CUDA="0")
    assert b'"nvcc": null' in files["build.json"] and not any(name.startswith("_C") for name in files)
    tree.build(DISTFP8_BUILD_CUDA="0")
    assert tree.record()["nvcc"] is None and tree.record()["architectures"] == [] and not tree.libraries()


@needs_mpi
def test_only_a_build_with_mpi_records_it_and_requires_mpi4py(tree):
    files = wheel_files(tree, DISTFP8_BUILD_CUDA="0", NVTE_UB_WITH_MPI="1", MPI_HOME=MPI_HOME)
    assert recorded().mpi_library.encode() in files["build.json"] and b"Requires-Dist: mpi4py" in files["METADATA"]
    files = wheel_files(tree, DISTFP8_BUILD_CUDA="0", MPI_HOME=MPI_HOME)
    assert b'"mpi_library": null' in files["build.json"] and b"Requires-Dist: mpi4py" not in files["METADATA"]
    assert b"Requires-Dist: torch" in files["METADATA"]


@needs_mpi
def test_without_mpi_home_the_mpirun_on_path_decides(tree, tmp_path):
    variables = {"DISTFP8_BUILD_CUDA": "0", "NVTE_UB_WITH_MPI": "1", "PATH": str(tmp_path)}
    assert "MPI_HOME is unset and no mpirun is on PATH" in tree.build(**variables, succeeds=False)
    (tmp_path / "mpirun").symlink_to(Path(MPI_HOME, "bin/mpirun"))
    tree.build(**variables)
    assert Path(tree.record()["mpi_library"]).samefile(recorded().mpi_library)


def refusal(tree, home):
    output = tree.build(DISTFP8_BUILD_CUDA="0", NVTE_UB_WITH_MPI="1", MPI_HOME=str(home), succeeds=False)
    assert not (tree.root / "userbuffers/build.json").exists()
    return output


def test_an_mpi_home_without_a_working_library_is_refused(tree, tmp_path):
    home = tmp_path / "mpi"
    assert f"MPI_HOME={home} is not a folder" in refusal(tree, home)
    (home / "lib64").mkdir(parents=True)
    assert f"MPI_HOME={home} has no libmpi.so" in refusal(tree, home)
    (home / "lib64/libmpi.so.40").write_text("damaged")
    assert f"{home}/lib64/libmpi.so.40 does not load" in refusal(tree, home)


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize(
    "source, cause",
    [
        ("int other;", "is not an MPI library"),
        (MPI_SOURCE % 2, "implements MPI 2.1"),
        ("__attribute__((constructor)) void start() { __builtin_trap(); }", "crashes when loaded"),
    ],
    ids=["other", "old", "crashing"],
)
def test_a_library_that_is_no_usable_mpi_is_refused(tree, tmp_path, source, cause):
    (tmp_path / "lib").mkdir()
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "lib/libmpi.so"]
    subprocess.run(command, input=source, text=True, check=True)
    assert cause in refusal(tree, tmp_path)
