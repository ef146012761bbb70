import sys
from pathlib import Path

import pytest

from tests.launching import together, torchrun

JOB = ("-m", "distfp8", "run", Path(__file__).with_name("trainers.py"))


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["accelerate", "fabric", "replacing"])
def test_two_ranks_train_in_fp8_and_resume(framework, tmp_path):
    job = (*JOB, framework, tmp_path)
    status, output = together(torchrun("a", 2, *job) if framework == "accelerate" else [[sys.executable, *job]])
    assert status == 0 and output.count("resumed alike: True") == 2, output


@pytest.mark.slow
def test_replacing_layers_keeps_ties_frozen_weights_hooks_and_the_optimizer():
    status, output = together([[sys.executable, *JOB[:-1], Path(__file__).with_name("replacing.py")]])
    assert status == 0, output
