import gc
import os

import pytest
import torch

from tests import tiers
from tests.ranks import Ranks


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests, and every case of each grid")
    parser.addoption("--most", action="store_true", help="as --all, but only each value of a grid marked `sampled`")


def pytest_configure():
    os.environ.setdefault("DISTFP8_FORCE_FP8_ATTN", "1")  # or tiny shapes would never reach the FP8 kernels
    # The shapes are tiny, and a second thread would spin on the core that a rank needs.
    if os.environ.setdefault("OMP_NUM_THREADS", "1") == "1":
        torch.set_num_threads(1)


def is_quick(config):
    return not (config.getoption("all") or config.getoption("most") or config.option.markexpr)


def pytest_report_header(config):
    return "quick tier: --all adds the slow tests and the rest of each grid" if is_quick(config) else []


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "ranks" in item.fixturenames:
            item.add_marker("distributed")
        # Under --dist loadgroup one worker has the pool of ranks, and a file's fixtures are made once.
        item.add_marker(pytest.mark.xdist_group("ranks" if "pools" in item.fixturenames else item.path.name))
    # Run first, these find the pool not yet started, and need not start it again.
    items.sort(key=lambda item: "fresh_workers" not in item.fixturenames)
    costly = [item for item in items if item.get_closest_marker("sampled") and config.getoption("most")]
    left_out = set(tiers.rest_of_grids(costly, capped=False))
    for item in tiers.rest_of_grids(items):
        item.add_marker("slow")
    if is_quick(config):
        asked = tiers.asked_for(config)
        left_out = {item for item in items if item.get_closest_marker("slow") and not asked(item)}
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("online") and "online" not in item.config.option.markexpr:
        pytest.skip("downloads; run with -m online")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def pools():
    pools = {device: Ranks(device) for device in ("cpu", "cuda")}
    yield pools
    for pool in pools.values():
        pool.stop()


@pytest.fixture
def ranks(pools, device):
    """Real processes, which talk through peer memory unless the test asks for `transport` or `process_group`."""
    yield pools[device]
    pools[device].settings.clear()
    pools[device].stop_if_worn()


@pytest.fixture
def process_group(ranks):
    """gloo on the CPU, and NCCL on the GPU."""
    ranks.settings["USERBUFFERS_TRANSPORT"] = "process_group"


@pytest.fixture(params=["peer_memory", "process_group"])
def transport(request, ranks, device):
    peer_memory = "cuda_ipc" if device == "cuda" else "host"
    ranks.settings["USERBUFFERS_TRANSPORT"] = peer_memory if request.param == "peer_memory" else request.param
    return ranks.settings["USERBUFFERS_TRANSPORT"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
