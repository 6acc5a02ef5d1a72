"""Reads a Markdown page: its code blocks, links and anchors."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [ROOT / "README.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]


@dataclass(frozen=True)
class Block:
    language: str
    marks: dict[str, str]  # the words after the language, such as `exit=1`
    text: str
    lines: slice  # of the page, between the fences


def name(page: Path) -> str:
    return page.relative_to(ROOT).as_posix()


def _tokens(page: Path):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page: Path) -> list[Block]:
    def block(fence):
        language, *words = fence.info.split() or [""]
        marks = dict(word.partition("=")[::2] for word in words)
        return Block(language, marks, fence.content, slice(fence.map[0] + 1, fence.map[1] - 1))

    return [block(token) for token in _tokens(page) if token.type == "fence"]


def links(page: Path) -> list[str]:
    inline = (child for token in _tokens(page) for child in token.children or [])
    return [target for each in inline if (target := each.attrGet("href") or each.attrGet("src"))]


@cache
def anchors(page: Path) -> set[str]:
    """As GitHub makes them from the headings. A repeated one gets -1, -2 and so on."""
    tokens = _tokens(page)
    headings = (tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open")
    texts = ("".join(child.content for child in heading.children) for heading in headings)
    counts = Counter(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts)
    return {f"{slug}-{i}" if i else slug for slug, count in counts.items() for i in range(count)}
