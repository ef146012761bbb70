"""pip, and the commands that our errors print, in fresh environments outside the checkout."""

import json
import shutil
from pathlib import Path

import pytest

from tests.installing import KERNEL, MPI_HOME, ROOT, Environment, Tree, needs_mpi, needs_nvcc
from userbuffers.build import recorded

pytestmark = pytest.mark.slow

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")
ROUTES = ["wheel", "sdist", pytest.param("git", marks=needs_git)]
ASK_FOR_MPI = "from userbuffers import build; build.mpi('Counting ranks')"
# One rank needs no launcher.
COUNT_RANKS = "build.mpi('Counting ranks').COMM_WORLD.size"


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "source tree")


@pytest.fixture
def environment(request, tmp_path):
    return Environment(tmp_path / "environment", request.node.get_closest_marker("online") is not None)


def check_training(environment, tree, kernels):
    shutil.rmtree(tree.root)
    shutil.copytree(ROOT / "examples", environment.root / "examples")
    program = """
import runpy, sys
sys.path.insert(0, "examples")
runpy.run_path("examples/train.py", run_name="__main__")
import distfp8, userbuffers.build
print(distfp8.__file__, userbuffers.__file__, sep="\\n")
print("distfp8._C" in sys.modules, "userbuffers._C" in sys.modules, userbuffers.build.recorded().nvcc is not None)
"""
    output = environment.run(environment.python, "-c", program, "--steps=5", "--log=log.jsonl", OMP_NUM_THREADS="1")
    *_, ours, theirs, built = output.splitlines()
    assert Path(ours).parents[1] == Path(theirs).parents[1] == environment.packages
    assert built.split() == [str(kernels)] * 3
    losses = [json.loads(line)["loss"] for line in (environment.root / "log.jsonl").read_text().splitlines()]
    assert len(losses) == 5 and losses[-1] < losses[0]


@pytest.mark.parametrize("network", ["offline", pytest.param("online", marks=pytest.mark.online)])
@pytest.mark.parametrize("route", ROUTES)
def test_it_installs_without_nvcc_and_trains(environment, tree, route, network):
    tree.use_real_sources()
    environment.install(tree, route, **tree.hide_nvcc())
    check_training(environment, tree, kernels=False)


@needs_nvcc
@pytest.mark.skipif(not recorded().nvcc, reason="reuses the objects of the checkout's build")
def test_a_wheel_with_the_kernels_installs_and_trains(environment, tree):
    tree.use_real_sources()
    shutil.copytree(ROOT / "build/objects", tree.root / "build/objects")
    environment.install(tree, "wheel", **recorded().variables)
    check_training(environment, tree, kernels=True)


@needs_nvcc
@pytest.mark.online
@pytest.mark.parametrize("route", ROUTES)
def test_it_installs_with_nvcc_and_trains(environment, tree, route):
    tree.use_real_sources()
    environment.install(tree, route, NVTE_CUDA_ARCHS="90")
    check_training(environment, tree, kernels=True)


def error_of_asking_for_mpi(environment, **variables):
    """The message, and the command that it ends with."""
    output = environment.run(environment.python, "-c", ASK_FOR_MPI, succeeds=False, **variables)
    *_, message, command = output.splitlines()
    assert message.startswith("RuntimeError: Counting ranks needs")
    return message, command


def rebuild(environment, command, **variables):
    return environment.run("/bin/sh", "-c", command, PIP_CACHE_DIR=str(environment.root / "cache"), **variables)


@needs_mpi
@pytest.mark.parametrize("route", [*ROUTES, "folder", "editable", pytest.param("folder", marks=pytest.mark.online)])
def test_the_printed_command_adds_mpi(environment, tree, route):
    environment.install(tree, route, DISTFP8_BUILD_CUDA="0")
    message, command = error_of_asking_for_mpi(environment)
    assert "built without it" in message
    assert ("--editable" in command) == (route == "editable")
    assert "torch" not in rebuild(environment, command, MPI_HOME=MPI_HOME).splitlines()[-1]
    assert environment.evaluate(f"[{COUNT_RANKS}, build.recorded().nvcc]") == [1, None]


@needs_mpi
@pytest.mark.online
def test_a_build_with_mpi_brings_in_mpi4py(environment, tree):
    environment.install(tree, "sdist", DISTFP8_BUILD_CUDA="0", NVTE_UB_WITH_MPI="1", MPI_HOME=MPI_HOME)
    assert (environment.packages / "mpi4py").is_dir() and environment.evaluate(COUNT_RANKS) == 1


@needs_nvcc
def test_the_printed_command_adds_a_gpu_and_keeps_the_other_options(environment, tree):
    tree.write("csrc/userbuffers/halve.cu", KERNEL)
    environment.install(tree, "folder", NVTE_CUDA_ARCHS="90", NVTE_BUILD_ACTIVATION_WITH_FAST_MATH="1")
    runs = "[build.recorded().runs_on(gpu) for gpu in [(8, 6), (8, 9), (9, 0), (12, 0)]]"
    assert environment.evaluate(runs) == [False, False, True, True]
    lacking, served = environment.evaluate("[build.lacks(gpu, has_library=True) for gpu in [(8, 9), (9, 0)]]")
    assert "made for newer GPUs than sm_89" in lacking and served is None
    rebuild(environment, lacking.split("`")[1])
    assert environment.evaluate(runs) == [False, True, True, True]
    assert environment.evaluate("build.recorded().architectures") == ["90", "89"]
    assert environment.evaluate("build.recorded().variables")["NVTE_BUILD_ACTIVATION_WITH_FAST_MATH"] == "1"


def test_a_wheel_whose_source_has_gone_asks_for_a_checkout(environment, tree):
    environment.install(tree, "wheel", DISTFP8_BUILD_CUDA="0")
    shutil.rmtree(tree.root)
    assert error_of_asking_for_mpi(environment)[1].endswith(" .  # in a checkout of distfp8")


def test_a_checkout_that_was_never_built_has_an_empty_record(environment, tree):
    assert not any(environment.evaluate("build.recorded()", PYTHONPATH=str(tree.root)))
    assert error_of_asking_for_mpi(environment, PYTHONPATH=str(tree.root))[1].endswith(f"--editable '{tree.root}'")


@needs_mpi
def test_mpi4py_loads_the_recorded_library_and_a_missing_part_is_named(environment, tree, tmp_path):
    home = tmp_path / "mpi"
    home.symlink_to(MPI_HOME)
    library = home / Path(recorded().mpi_library).relative_to(MPI_HOME)
    tree.build(DISTFP8_BUILD_CUDA="0", NVTE_UB_WITH_MPI="1", MPI_HOME=str(home))
    variables = {"PYTHONPATH": str(tree.root)}
    loaded = f"[{COUNT_RANKS}, build.os.environ['MPI4PY_LIBMPI']]"
    assert environment.evaluate(loaded, **variables) == [1, str(library)]

    home.unlink()
    assert f"{library}, which distfp8 was built with" in error_of_asking_for_mpi(environment, **variables)[0]
    assert environment.evaluate(COUNT_RANKS, **variables, MPI4PY_LIBMPI=recorded().mpi_library) == 1

    (environment.root / "borrowed/mpi4py").unlink()
    message, command = error_of_asking_for_mpi(environment, **variables)
    assert "mpi4py, which is missing" in message and command.endswith("pip install 'mpi4py>=4.1'")
