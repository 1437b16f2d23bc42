"""The documentation is current and its links resolve."""

import re
import runpy

import pytest

from studies import REPOSITORY_ROOT

PAGES = sorted(
    [
        *REPOSITORY_ROOT.glob("*.md"),
        *REPOSITORY_ROOT.glob("docs/*.md"),
        REPOSITORY_ROOT / "results/README.md",
    ]
)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_config_reference_matches_the_schema():
    reference = runpy.run_path(REPOSITORY_ROOT / "docs/config_reference.py")
    assert reference["render_page"]() == reference["PAGE_PATH"].read_text(), (
        "run docs/config_reference.py"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_script_paths_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)
    for script in re.findall(r"\b(?:benchmarks|tests|docs)/[\w/]+\.py", text):
        assert (REPOSITORY_ROOT / script).is_file()


def test_readme_links_to_every_page():
    readme = (REPOSITORY_ROOT / "README.md").read_text()
    assert [
        page for page in REPOSITORY_ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme
    ] == []
