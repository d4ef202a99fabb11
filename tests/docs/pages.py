"""Parses the Markdown pages for their links, their commands, and the code edits that the guides show."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/**/*.md", "deploy/**/*.md", "examples/*.md")
    for path in ROOT.glob(pattern)
)
SHELLS = ("sh", "bash", "shell", "console")


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def inline(page, *kinds):
    return [child for token in tokens(page) for child in token.children or () if child.type in kinds]


def blocks(page):
    """Return the page's code blocks, as (language, code) pairs."""
    return [(token.info, token.content) for token in tokens(page) if token.type in ("fence", "code_block")]


def links(page):
    return [token.attrs.get("href") or token.attrs["src"] for token in inline(page, "link_open", "image")]


def anchors(page):
    """Return the anchors that GitHub generates from the page's headings."""
    parsed, found = tokens(page), set()
    for heading in (parsed[n + 1] for n, token in enumerate(parsed) if token.type == "heading_open"):
        text = "".join(child.content for child in heading.children)
        slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        found.add(next(name for n in range(99) if (name := f"{slug}-{n}" if n else slug) not in found))
    return found


def shell_commands(script):
    """Split a script into commands, without comments. A backslash or an open quote continues a line."""
    word = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\])+"""
    lines = [[]]
    for piece in re.findall(rf"#[^\n]*|\n|{word}", script.replace("\\\n", " "), re.DOTALL):
        if piece == "\n":
            lines.append([])
        elif not piece.startswith("#"):
            lines[-1].append(piece)
    return [" ".join(words) for words in lines if words]


def edited(language, code, read):
    """Return the new contents of the files that a code block writes, by path.

    The block is either Python whose first line is a comment that names its file, or a diff without line
    numbers. Each hunk's old lines must occur exactly once in `read(path)`.
    """
    if language == "python" and (named := re.match(r"# (\S+\.py)\n", code)):
        return {named[1]: code[named.end() :]}
    files = {}
    for path, hunks in re.findall(r"^--- (\S+)\n(.*?)(?=^--- |\Z)", code * (language == "diff"), re.M | re.S):
        text = files.get(path) or read(path)
        for hunk in re.split(r"^@@\n", hunks, flags=re.M):
            lines = hunk.splitlines()
            old, new = ("".join(f"\n{x[1:]}" for x in lines if x[:1] != other) + "\n" for other in "+-")
            assert text.count(old) == 1, f"{path} has these lines {text.count(old)} times:{old}"
            text = text.replace(old, new)
        files[path] = text
    return files
