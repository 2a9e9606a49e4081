"""Brings the README, the changelog, the contributors' page, the examples and the API reference into the site."""

import sys
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from docs.api import Reference  # noqa: E402


def on_files(files, config):
    paths = {
        "index.md": ROOT / "README.md",
        **{name: ROOT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md")},
    }
    paths |= {path.relative_to(ROOT).as_posix(): path for path in (ROOT / "examples").rglob("*.py")}
    handler = config.plugins["mkdocstrings"].get_handler("python")
    reference = Reference(handler.collect("rollick", handler.get_options({})))
    for name, text in ({name: path.read_text() for name, path in paths.items()} | reference.pages()).items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](docs/", "](").replace("](../", "](")
