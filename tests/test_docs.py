"""The manual's code runs, and its links lead somewhere.

A page's Python blocks run in order, as one script, in an empty folder. To leave one out, put
`<!-- not run: REASON -->` on the line before it.
"""

import re
import shutil

import numpy as np
import pytest

import mds
from tests.support import ROOT
from tests.support.manual import PAGES, pages_with_code, run_page
from tests.support.media import audio_file, folder_of, image_file


@pytest.mark.parametrize("page", pages_with_code(frameworks=False), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    run_page(page, tmp_path)


def test_a_failing_block_is_reported_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nzero = 0\n```\n"
        "<!-- not run: it would stop here -->\n```python\nraise SystemExit\n```\n"
        "- In a list:\n  ```python\n  1 / zero\n  ```\n"
    )
    with pytest.raises(AssertionError, match=r"(?s)line 10.*ZeroDivisionError"):
        run_page(page, tmp_path)


def test_our_side_of_the_comparisons_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = [
        {"id": f"u{n}", "text": "a" * n, "speaker": "ab"[n % 2], "score": n / 10}
        | {"input_ids": [n] * n, "audio": np.ones(n), "frames": np.ones(250).tolist()}
        for n in range(1, 11)
    ]
    ds = mds.from_table(table, ragged="audio", metadata="id")
    mds.write_parquet(ds, "docs.parquet")
    names = {"mds": mds, "ds": ds, "a": ds, "b": ds, "feed": mds.Feed(ds, 8), "rows": [0]}
    names |= {"path": "new.mds", "files": "docs.parquet", "values": np.arange(10)}
    names |= {"table": [row | {"audio": np.ones(2)} for row in table], "augment": lambda b, _: b}
    names["folder"] = folder_of({"ann/1.wav": audio_file()})
    names["clips"] = mds.read_folder(names["folder"])
    pictures = {f"{kind}/{n}.png": image_file() for kind in "ab" for n in range(5)}
    names["photos"] = mds.read_folder(folder_of(pictures, "photos"), labels="folder")
    names["tars"] = shutil.make_archive("train", "tar", "photos")
    ds.save(names.setdefault("url", f"memory://{tmp_path.name}/set.mds"))
    names["fn"] = lambda batch: {"n": np.arange(len(batch))}

    page = (ROOT / "docs/coming-from.md").read_text("utf-8").partition("## ND4J")[0]
    ours = " ".join(re.findall(r"(?m)^\|.*\| (.*) \|$", page))
    calls = [code for code in ours.split("`")[1::2] if "(" in code and "torch" not in code]
    assert len(calls) > 50
    for call in calls:
        eval(call, names)


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "benchmarks/README.md", *sorted(ROOT.glob("spec/*.md"))],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n[1](#a-b-c) [2](page.md#d) [`3`](gone.md) [4](https://x) `[5](y)`")
    assert list(broken_links(page)) == ["page.md#d", "gone.md"]
