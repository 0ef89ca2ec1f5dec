"""The manual as a whole: its tutorial, its links and its length."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from prefloop.core.run_folder import RunFolder

ROOT = Path(__file__).parents[2]
WRITTEN = [page for page in sorted(ROOT.glob("docs/*.md")) if page.name != "reference.md"]
STEP = re.compile(r"```bash\n(.*?)```\n\n```text\n(.*?)```", re.DOTALL)


def shapes(text):
    """Each line without its figures and its alignment, which depend on the machine."""
    return [re.sub(r"[-+]?\d[\d.,]*", "#", " ".join(line.split())) for line in text.splitlines()]


@pytest.mark.slow
def test_the_tutorial_runs_as_written_and_prints_what_it_shows():
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    steps = STEP.findall(page)
    assert len(steps) == page.count("```bash") == 5
    for folder in ("recipes", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    script = "echo END OF STEP\n".join(commands for commands, _ in steps)
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["bash", "-ec", script], env=os.environ | path, text=True)
    for (_, shown), output in zip(steps, printed.split("END OF STEP"), strict=True):
        assert set(shapes(shown)) <= set(shapes(output)), output
    assert RunFolder(Path("runs/rm")).summary()["validation"]["gain_over_longer"]["low"] > 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*WRITTEN, ROOT / "README.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_readme_names_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in WRITTEN if f"(docs/{page.name})" not in readme] == []


def test_the_written_pages_stay_short():
    assert sum(len(page.read_text("utf-8").split()) for page in WRITTEN) <= 23_125
