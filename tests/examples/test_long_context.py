import json

import pytest
import text_data

from tests.examples.test_train import launch


@pytest.fixture(scope="module")
def serial():
    return {}


@pytest.mark.parametrize("layout", ["--tp 2 --cp 2 --order contiguous", "--cp 4 --mode a2a+p2p"])
def test_the_loss_falls_and_follows_one_rank(device, layout, serial, tmp_path):
    def losses(ranks, *arguments):
        common = ["--steps", 12, "--tokens", 501, "--window", 200, "--log", tmp_path / "log"]
        status, output = launch(device, ranks, *common, *arguments, script="long_context.py")
        assert status == 0, output
        return [json.loads(line)["loss"] for line in (tmp_path / "log").read_text().splitlines()]

    want = serial[device] = serial.get(device) or losses(1)
    assert want[-1] < 0.85 * want[0] and losses(4, *layout.split()) == pytest.approx(want, rel=0.02)


def test_packs_are_full_and_predict_every_byte_once():
    documents = [b"abcdefghij", b"x", b"", b"0123"]
    stream = text_data.packs(documents, 4, seed=0)
    packs = [next(stream) for _ in range(3)]
    assert all(sum(len(piece) - 1 for piece in pack) == 4 for pack in packs)
    pairs = sorted(piece[i : i + 2] for pack in packs for piece in pack for i in range(len(piece) - 1))
    assert pairs == sorted(d[i : i + 2] for d in documents for i in range(len(d) - 1))
