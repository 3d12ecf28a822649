"""The manual's samples and links. frameworks.md's samples run with the frameworks' tests."""

import re

import pytest

from samples import PAGES, assert_runs_as_shown, samples_of

SAMPLES = samples_of(page for page in PAGES if page.name != "frameworks.md")


@pytest.mark.parametrize(("kind", "code"), SAMPLES.values(), ids=SAMPLES)
def test_a_sample(server, tmp_path, kind, code):
    assert_runs_as_shown(kind, code, server, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
