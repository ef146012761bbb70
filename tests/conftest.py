import pytest
import torch

from tests.ranks import Ranks


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "ranks" in item.fixturenames:
            item.add_marker("distributed")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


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
    """Real processes: over gloo on the CPU, and over NCCL on the GPU."""
    return pools[device]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
