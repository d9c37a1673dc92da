"""Brings the examples and the changelog into the site, so that links out of docs/ work in it."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
LANGUAGES = {".py": "python", ".conf": "nginx", ".js": "js", ".html": "html", ".css": "css"}


def examples() -> dict[str, list[Path]]:
    """Map each file or folder at the top of examples/ to its source files."""
    found: dict[str, list[Path]] = {}
    for path in sorted((ROOT / "examples").rglob("*"), key=lambda path: (len(path.parts), path)):
        if path.suffix in LANGUAGES:
            found.setdefault(path.relative_to(ROOT).parts[1], []).append(path)
    return found


def listing(name: str, paths: list[Path]) -> str:
    page = f"# examples/{name}\n"
    for path in paths:
        if path.name != name:
            page += f"\n## {path.relative_to(ROOT / 'examples' / name).as_posix()}\n"
        page += f"\n````{LANGUAGES[path.suffix]}\n{path.read_text('utf-8')}````\n"
    return page


def on_config(config: MkDocsConfig) -> None:
    section = next(entry["Examples"] for entry in config.nav if "Examples" in entry)
    names = sorted(examples(), key=lambda name: name != "quickstart.py")
    section[:] = [{name: f"examples/{name}.md"} for name in names]


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {f"examples/{name}.md": listing(name, paths) for name, paths in examples().items()}
    pages["CHANGELOG.md"] = (ROOT / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "](")
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = re.sub(r"\]\((?:\.\./)?(examples/[^/)]+)[^)]*\)", r"](\1.md)", markdown)
    return markdown.replace("](../CHANGELOG.md", "](CHANGELOG.md")
