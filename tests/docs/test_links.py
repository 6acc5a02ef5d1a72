import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import GUIDES, PAGES, ROOT, anchors, links, name


def resolves(page, link):
    parts = urlsplit(link)
    if parts.scheme:
        return True
    target = page.parent / unquote(parts.path) if parts.path else page
    return target.exists() and (not parts.fragment or unquote(parts.fragment) in anchors(target))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name)
def test_every_relative_link_resolves(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_every_page_that_the_source_names_exists():
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("nnprec/**/*.py"))
    named = re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", source)
    assert named
    assert [link for link in named if not resolves(GUIDES[0], link)] == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(GUIDES[0])}
    assert [name(page) for page in PAGES[1:] if page not in linked] == []


def test_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `input`'s error\n\n```sh\n# a comment\n```\n\n## Twice\n\n## Twice\n")
    assert anchors(page) == {"the-inputs-error", "twice", "twice-1"}
    assert resolves(page, "page.md#twice")
    assert not resolves(page, "#a-comment")
    assert not resolves(page, "other.md")
