"""The manual's pages, and running the code in them."""

import os
import re
import subprocess
import sys

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_NOT_RUN = re.compile(r"<!-- not run: \S.* -->")
_FRAMEWORK_OUTSIDE_A_COMMENT = re.compile(r"^[^#\n]*(import |from |mds\.)(torch|keras)\b", re.M)


def code_of(page):
    """The Python blocks that must run, as one script in which each line keeps its number."""
    script, previous, indent = [], "", None
    for line in page.read_text("utf-8").splitlines():
        if line.strip() == "```":
            indent = None
        script.append("" if indent is None else line[indent:])
        if line.strip() == "```python" and not _NOT_RUN.fullmatch(previous.strip()):
            indent = line.index("`")
        previous = line
    return "\n".join(script)


def pages_with_code(*, frameworks):
    """Those that use torch or Keras, or else all the others."""
    return [
        page
        for page in PAGES
        if (code := code_of(page).strip())
        and bool(_FRAMEWORK_OUTSIDE_A_COMMENT.search(code)) == frameworks
    ]


def run_page(page, scratch):
    """Run a page's code in a new process, in an empty folder."""
    script, folder = scratch / f"{page.stem}_page.py", scratch / "empty"
    script.write_text(code_of(page), "utf-8")
    folder.mkdir()
    environment = {"KERAS_BACKEND": "torch", **os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
