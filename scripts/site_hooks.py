"""MkDocs' hooks. The site mirrors the repository, so a link that works in one works in the other."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PUBLISHED = (
    "README.md",
    "CHANGELOG.md",
    "docs/**/*.*",
    "examples/*.*",
    "include/*",
    "bench/results/**/*.[cp][sn][vg]",
)


def on_files(files: Files, config: Any) -> Files:
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in ROOT.glob(pattern)]
    return Files(
        [*theme, *(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)]
    )


def _header_in_sections() -> str:
    """The header, with a heading for each comment of the form `---- Title ----`."""
    header = (ROOT / "include/thinmat.h").read_text(encoding="utf-8")
    header = re.sub(
        r"#ifdef __cplusplus.*?#endif\n\n|#ifndef THINMAT_H\n.*?\n|#endif\n$", "", header, flags=re.S
    )
    header = re.sub(r"/\* ---- (.*) ----(?: \*/\n|\n \*\n (?=\*))", r"```\n\n## \1\n\n```c\n", header)
    return f"## Rules and limits\n\n```c\n{header}```\n".replace("```c\n*", "```c\n/*")


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("<!-- the header -->", _header_in_sections())
