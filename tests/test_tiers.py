"""The project's own conftest.py, on a small suite."""

import pytest

from tests.launching import ROOT

SUITE = """
import pytest

def test_plain(): ...

@pytest.mark.slow
def test_launch(): ...

@pytest.mark.slow
def test_launch_twice(): ...

@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("mode", ["a", "b", "c"])
def test_grid(device, mode, size): ...

@pytest.mark.parametrize("seed", range(20))
def test_seeds(seed): ...

@pytest.mark.sampled(2)
@pytest.mark.parametrize("case", range(20))
def test_costly(case): ...
"""
EVERYTHING = 3 + 24 + 20 + 20


@pytest.fixture
def chosen(pytester, monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)  # which would keep earlier tests' dead layers alive
    pytester.makepyprojecttoml((ROOT / "pyproject.toml").read_text())
    pytester.makeconftest((ROOT / "tests/conftest.py").read_text())
    pytester.makepyfile(test_suite=SUITE)

    def names(*arguments):
        session = pytester.inline_run("--collect-only", *arguments).getcall("pytest_collection_finish").session
        return [item.name for item in session.items]

    return names


def cases_of(test, names):
    return [name[len(test) + 1 : -1].split("-") for name in names if name.startswith(f"{test}[")]


def test_the_quick_tier_has_every_value_on_each_device_and_no_slow_test(chosen):
    names = chosen("test_suite.py")
    assert [name for name in names if "[" not in name] == ["test_plain"]
    for device in ("cpu", "cuda"):
        cases = [case for case in cases_of("test_grid", names) if device in case]
        assert len(cases) == 4 and {value for case in cases for value in case} == {device, *"abc1234"}
    assert len(cases_of("test_seeds", names)) == 3 and len(cases_of("test_costly", names)) == 2


def test_the_tiers_add_up_to_everything(chosen):
    everything = chosen("test_suite.py", "--all")
    assert len(everything) == EVERYTHING
    assert sorted(chosen("test_suite.py") + chosen("test_suite.py", "-m", "slow")) == sorted(everything)


def test_most_leaves_out_only_the_cases_of_a_sampled_grid_that_bring_no_new_value(chosen, pytester):
    assert len(chosen("test_suite.py", "--most")) == EVERYTHING
    pytester.makepyfile(test_sampled=SUITE.replace("def test_grid", "@pytest.mark.sampled(2)\ndef test_grid"))
    assert len(names := chosen("test_sampled.py", "--most")) == EVERYTHING - 24 + 8
    assert {value for case in cases_of("test_grid", names) for value in case} == {"cpu", "cuda", *"abc1234"}


def test_an_id_or_a_mark_chooses_from_both_tiers(chosen):
    assert len(chosen("test_suite.py", "-m", "gpu")) == 12
    assert chosen("test_suite.py::test_launch") == ["test_launch"]
    assert len(chosen("test_suite.py::test_seeds")) == 20
    assert len(chosen(*(f"test_suite.py::test_costly[{case}]" for case in range(5)))) == 5
