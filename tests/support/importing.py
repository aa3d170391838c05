"""Helpers for the tests of the readers of other formats."""

import json

import pytest

# Ways to save one text file, none of which may change what is read from it.
SAVED_AS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "trailing spaces": lambda text: text.replace("\n", " \t \n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n") + "\n",
    "no final newline": lambda text: text.rstrip("\n"),
}


@pytest.fixture
def write(tmp_path):
    """Put text or bytes in a file, and return its path."""

    def write(content, name="input"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def expected_of(samples, name):
    """What an independent reader found in a sample."""
    entries = map(json.loads, (samples / "index.jsonl").read_text("utf-8").splitlines())
    return next(entry["expected"] for entry in entries if entry["file"] == name)
