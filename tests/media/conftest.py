import pytest


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    """With tiny parts, so that a field may first appear in a later one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mds.importers.media.examples.BATCH_BYTES", 1000)
