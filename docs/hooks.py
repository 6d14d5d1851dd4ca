"""MkDocs' hooks. The site holds the files outside docs/ that pages link to, so links work both there and in git."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
OUTSIDE = ["*.md", "LICENSE", "examples/*.py", "configs/*/*.yaml", "launch/*.sh", "launch/*.yaml", "docker/*.yaml"]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in (path for pattern in OUTSIDE for path in ROOT.glob(pattern)):
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return markdown.replace("](../", "](").replace("](docs/", "](")
