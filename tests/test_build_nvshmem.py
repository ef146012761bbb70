"""The build's NVSHMEM option: what it checks and records, and what a build without it says."""

import shutil
import subprocess

import pytest

from tests.installing import Environment, Tree, needs_nvshmem
from tests.test_build import wheel_files
from userbuffers import build

pytestmark = pytest.mark.slow

ON = {"DISTFP8_BUILD_CUDA": "0", "NVTE_ENABLE_NVSHMEM": "1"}
SOURCE = """
void nvshmemx_hostlib_init_attr() {} void nvshmemx_putmem_signal_on_stream() {}
void nvshmemx_vendor_get_version_info(int* major, int* minor, int* patch) { *major = 3, *minor = %d, *patch = 0; }
"""
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "tree")


def library_in(home, source=SOURCE % 4):
    (home / "lib").mkdir(parents=True)
    library = home / "lib" / build.NVSHMEM_LIBRARY
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    return library


def without_nvshmem(root):
    environment = Environment(root)
    for path in (root / "borrowed").iterdir():
        if path.name.startswith(("nvshmem", "nvidia")):
            path.unlink()
    return environment


def error_of_asking(environment, tree):
    program = "from userbuffers import build; build.nvshmem()"
    output = environment.run(environment.python, "-c", program, succeeds=False, PYTHONPATH=str(tree.root))
    *_, message, command = output.splitlines()
    return message, command.strip()


@needs_gcc
def test_only_a_build_with_nvshmem_records_it_and_requires_nvshmem4py(tree, tmp_path):
    library, requirement = library_in(tmp_path / "home"), f"Requires-Dist: {build.nvshmem4py()}\n".encode()
    files = wheel_files(tree, **ON, NVSHMEM_HOME=str(tmp_path / "home"))
    assert f'"nvshmem_library": "{library}"'.encode() in files["build.json"] and requirement in files["METADATA"]
    files = wheel_files(tree, DISTFP8_BUILD_CUDA="0", NVSHMEM_HOME=str(tmp_path / "home"))
    assert b'"nvshmem_library": null' in files["build.json"] and requirement not in files["METADATA"]
    for extra in ("cu12", "cu13"):
        for name in (f"nvidia-nccl-{extra}", f"nvidia-nvshmem-{extra}", f"nvshmem4py-{extra}>=0.4.1"):
            assert f'Requires-Dist: {name}; extra == "{extra}"'.encode() in files["METADATA"]


@needs_nvshmem
def test_the_real_nvshmem_passes_the_check_and_loads_without_starting(tree):
    tree.build(**ON, NVSHMEM_HOME=str(build.nvshmem_library().parents[1]))
    assert tree.record()["nvshmem_library"] == str(build.nvshmem_library())
    assert build.nvshmem().init_status() == 0


@needs_gcc
def test_the_python_package_is_the_default_and_each_missing_part_is_named(tree, tmp_path):
    environment = without_nvshmem(tmp_path / "environment")

    def rebuild(**options):
        return environment.run("env", "-C", tree.root, environment.python, "setup.py", "build_ext", "-i", **options)

    message, command = error_of_asking(environment, tree)
    install = f"{environment.python} -m pip install 'nvshmem4py-cu13>=0.4.1'"
    assert "built without NVSHMEM" in message and command.startswith(f"{install} && NVTE_ENABLE_NVSHMEM=1 ")
    assert "NVSHMEM_HOME is unset and NVSHMEM's Python package was not found" in rebuild(**ON, succeeds=False)
    library = library_in(environment.packages / "nvidia/nvshmem")
    (environment.packages / "nvidia_nvshmem_cu12-3.4.5.dist-info").mkdir()
    rebuild(**ON)
    assert tree.record()["nvshmem_library"] == str(library) and tree.record()["variables"] == ON
    message, command = error_of_asking(environment, tree)
    assert "nvshmem4py is missing" in message and command == install.replace("cu13", "cu12")
    (environment.packages / "nvshmem").mkdir()
    library.unlink()
    message, command = error_of_asking(environment, tree)
    assert f"{library}, which distfp8 was built with, has gone" in message and "&&" not in command


def refusal(tree, home):
    output = tree.build(**ON, NVSHMEM_HOME=str(home), succeeds=False)
    assert not (tree.root / "userbuffers/build.json").exists()
    return output


def test_an_nvshmem_home_without_a_working_library_is_refused(tree, tmp_path):
    home = tmp_path / "home"
    assert f"NVSHMEM_HOME={home} is not a folder" in refusal(tree, home)
    (home / "lib64").mkdir(parents=True)
    assert f"NVSHMEM_HOME={home} has no libnvshmem_host.so.3" in refusal(tree, home)
    (home / "lib64" / build.NVSHMEM_LIBRARY).write_text("damaged")
    assert "libnvshmem_host.so.3 does not load" in refusal(tree, home)


@needs_gcc
@pytest.mark.parametrize(
    "source, cause", [("int other;", "is not a recent NVSHMEM"), (SOURCE % 1, "is NVSHMEM 3.1")], ids=["other", "old"]
)
def test_a_library_that_is_no_usable_nvshmem_is_refused(tree, tmp_path, source, cause):
    library_in(tmp_path, source)
    assert cause in refusal(tree, tmp_path)
