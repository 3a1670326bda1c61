"""Reading the manual: its pages, code blocks, links and sections."""

import re
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in REPOSITORY.glob("docs/*.md"))]

_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)
_HEADING = re.compile(r"^#+ (.*)$", re.M)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def text_of(page):
    return (REPOSITORY / page).read_text()


def blocks_of(page):
    text = text_of(page)
    return [
        Block(
            page,
            text.count("\n", 0, found.start()) + 1,
            found[2],
            re.sub(f"(?m)^{found[1]}", "", found[3]),
        )
        for found in _BLOCK.finditer(text)
    ]


def sections_of(page):
    """Each heading's text, up to the next heading, by the anchor that GitHub gives it."""
    _, *parts = _HEADING.split(_BLOCK.sub("", text_of(page)))
    anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in parts[::2]]
    return dict(zip(anchors, parts[1::2], strict=True))


def links_in(text, page):
    """The relative ones, each as a file and an anchor."""
    for target in re.findall(r"\]\(([^)\s]+)\)", _BLOCK.sub("", text)):
        if not re.match(r"[a-z]+:", target):
            path, _, anchor = target.partition("#")
            source = REPOSITORY / page
            yield (source.parent / path).resolve() if path else source, anchor


def words_in_code(text):
    return {
        word for span in re.findall(r"`([^`\n]+)`", text) for word in re.findall(r"[\w-]+", span)
    }
