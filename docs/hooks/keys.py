"""An mkdocs hook that fills the page of config keys with the output of `dpkfc --help-all`."""

import contextlib
import io
import os
from pathlib import Path

from dpkfc.cli import main

MARKER = "<!-- help-all -->"


def on_page_markdown(markdown: str, **_: object) -> str:
    """Replace the marker with the full help, leaving out the folders of the building machine."""
    if MARKER not in markdown:
        return markdown
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["--help-all"])
    text = printed.getvalue()
    for folder, short in ((Path.cwd(), ""), (Path.home(), "~/")):
        text = text.replace(f"={folder}{os.sep}", f"={short}")
    return markdown.replace(MARKER, f"```text\n{text}```")
