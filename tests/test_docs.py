"""The docs' Python samples run, and their links and paths lead somewhere."""

import math
import re
import sys

import pytest

from tests.installing import needs_mpi
from tests.launching import ROOT, mpirun, together, torchrun

DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS, *sorted((ROOT / "tests").rglob("*.md"))]
NEEDS = {'"cuda"': pytest.mark.gpu, "build.mpi(": needs_mpi, "HuggingFaceTB/": pytest.mark.online}


def scripts_of(page):
    """A page's samples in order, as one script. The README's run alone, as do those that would make the rest skip."""
    samples = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    alone = [sample for sample in samples if page.name == "README.md" or any(word in sample for word in NEEDS)]
    for script in filter(None, ["\n".join(sample for sample in samples if sample not in alone), *alone]):
        yield pytest.param(script, id=page.name, marks=[mark for word, mark in NEEDS.items() if word in script])


@pytest.mark.slow
@pytest.mark.parametrize("script", [script for page in PAGES for script in scripts_of(page)])
def test_the_samples_run(script, tmp_path, monkeypatch):
    (tmp_path / "samples.py").write_text(script)
    monkeypatch.chdir(tmp_path)
    if "build.mpi(" in script:
        commands = mpirun("a", 2, "samples.py")
    elif mesh := re.search(r"init_distributed\((.*?)\)", script):
        commands = torchrun("a", max(2, math.prod(map(int, re.findall(r"\d+", mesh[1])))), "samples.py")
    else:
        commands = [[sys.executable, "samples.py"]]
    status, output = together(commands, "cuda" if '"cuda"' in script else "cpu")
    assert status == 0, output


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S), re.M)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_are_named_exist(page):
    """A path may start at the root, or inside the package."""
    paths = re.findall(r"(?<![\w/.-])\w+/[\w/]+\.(?:py|cuh|cu|cpp|h|sh)\b", page.read_text())
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "distfp8" / path).exists())] == []


@pytest.mark.parametrize("page", DOCS, ids=lambda page: page.name)
def test_no_two_headings_share_an_anchor(page):
    anchors = anchors_of(page)
    assert [anchor for anchor in anchors if anchors.count(anchor) > 1] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()] == []
