import os
import subprocess
import sys
from pathlib import Path

import pytest
import settings_page

from distfp8.settings import FLASH_ATTN, REGISTRY
from userbuffers.settings import BUILD_CUDA, CUDA_ARCHS, TEXT


def test_the_page_is_current():
    assert settings_page.PAGE.read_text(encoding="utf-8") == settings_page.render(), "run scripts/settings_page.py"


@pytest.mark.parametrize(
    "name, value",
    [(name, "perhaps") for name, setting in REGISTRY.items() if setting.kind is not TEXT]
    + [("UB_TIMEOUT", value) for value in ("0", "-1", "nan", "inf")]
    + [("MAX_JOBS", "0"), ("MAX_JOBS", "1.5"), ("NVTE_FLASH_ATTN", "2"), ("NVTE_CUDA_ARCHS", ";")]
    + [("NVTE_FUSED_ATTN_BACKEND", "3"), ("NVTE_DPA_FP8DS_AMAX_HISTLEN", "0")],
)
def test_a_bad_value_raises_and_names_the_variable(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}='{value}'.*Expected"):
        REGISTRY[name]()


@pytest.mark.parametrize("setting", [FLASH_ATTN, BUILD_CUDA], ids=lambda setting: setting.name)
@pytest.mark.parametrize("truth, words", [(True, ["1", "true", "on"]), (False, ["0", "false", "off"])])
def test_booleans_are_read_in_any_case(monkeypatch, setting, truth, words):
    for word in words:
        for text in (word, word.upper(), word.title(), f" {word} "):
            monkeypatch.setenv(setting.name, text)
            assert setting() is truth


def test_an_empty_value_means_the_default(monkeypatch):
    for name, setting in REGISTRY.items():
        monkeypatch.setenv(name, "")
        assert setting() == setting.default


@pytest.mark.parametrize("text", ["89;90a", "8.9 9.0a", "89, 90a"])
def test_architectures_are_read_in_the_usual_spellings(monkeypatch, text):
    monkeypatch.setenv("NVTE_CUDA_ARCHS", text)
    assert CUDA_ARCHS() == ["89", "90a"]


@pytest.mark.slow
def test_an_unknown_variable_gets_one_notice_on_import():
    program = "import sys, distfp8; print('imported', file=sys.stderr); distfp8.settings.notice_unknown_variables()"
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"NVTE_NO_SUCH_THING": "1", "NVTE_FLASH_ATTN": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    on_import, afterwards = result.stderr.split("imported\n")
    assert on_import.count("NVTE_NO_SUCH_THING") == 1
    assert "NVTE_FLASH_ATTN" not in on_import and "NVTE_" not in afterwards
