"""MkDocs hooks. They add the pages that are not in docs/: the README, the changelog, the API reference, and a page for
each file or folder of the repository that a page links to."""

import json
import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import asyncrl

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
MOVED = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")
API_INTRO = "# API reference\n\nFrom the docstrings. [Python API](python.md) shows how these names are used."
# Their other members are not part of the interface.
MEMBERS = {
    "Config": "false",
    "Extension": "[setup, transform, loss, reward, is_finished, new_encoder, load_network]",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {uri: path.read_text() for path, uri in MOVED.items()} | {"api.md": _api_reference()}
    for page in (*MOVED, *DOCS.glob("*.md")):
        for link in LINK.findall(page.read_text()):
            if (target := (page.parent / link).resolve()).exists() and _uri(target).startswith("source/"):
                pages[_uri(target)] = _source_page(target)
    for uri, text in pages.items():
        files.append(File.generated(config, uri, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point each link at its target's place in the site. One to a missing file stays broken, and fails the build."""
    if page.file.src_uri.startswith("source/"):
        page.meta["search"] = {"exclude": True}
        return markdown
    folder = ROOT if page.file.src_uri in MOVED.values() else DOCS
    return LINK.sub(lambda link: _uri((folder / link[0]).resolve()), markdown)


def _uri(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return MOVED.get(path) or f"source/{os.path.relpath(path, ROOT)}.md"


def _api_reference() -> str:
    options = {name: f"\n    options:\n      members: {members}" for name, members in MEMBERS.items()}
    return "\n\n".join([API_INTRO, *(f"::: asyncrl.{name}{options.get(name, '')}" for name in asyncrl.__all__)])


def _source_page(path: Path) -> str:
    parts = [f"# {path.relative_to(ROOT)}"]
    if path.is_file():
        parts.append(_listing(path))
    for file in sorted(path.rglob("*.*")):
        if "__pycache__" not in file.parts:
            parts += [f"## {file.relative_to(path)}", _listing(file)]
    return "\n\n".join(parts)


def _listing(file: Path) -> str:
    if file.suffix != ".ipynb":
        return f"````{file.suffix[1:]}\n{file.read_text()}````"
    cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(file.read_text())["cells"]]
    return "\n\n".join(f"```py\n{text}\n```" if kind == "code" else text.lstrip("# ") for kind, text in cells)
