from pathlib import Path

import pytest

from tests.launching import ALIASED, python, together, torchrun

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["accelerate", "fabric", "replacing"])
def test_two_ranks_train_in_fp8_and_resume(framework, tmp_path):
    job = (*ALIASED, HERE / "trainers.py", framework, tmp_path)
    status, output = together(torchrun("a", 2, *job)) if framework == "accelerate" else python(*job)
    assert status == 0 and output.count("resumed alike: True") == 2, output


@pytest.mark.slow
def test_replacing_layers_keeps_ties_frozen_weights_hooks_and_the_optimizer():
    status, output = python(*ALIASED, HERE / "replacing.py")
    assert status == 0, output
