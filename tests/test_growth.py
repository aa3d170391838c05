"""Jobs that could take far more memory or disk than their size calls for."""

from collections import deque

import numpy as np
import pytest

import mds
from mds.core.schema import FieldSchema
from mds.sampling import strata
from mds.storage.binary import appender
from tests.support import peak_bytes


def with_own_classes(number):
    classes = [f"speaker {number} {code}" for code in range(50)]
    return mds.MultiDataSet({"y": mds.Field(np.arange(50), classes=classes)})


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_shuffled_order_takes_8_bytes_a_row_across_epochs(tmp_path, is_lazy):
    data = mds.MultiDataSet(np.zeros(4 * 10**6, np.uint8))
    if is_lazy:
        data = mds.merge(data, out=tmp_path / "set.mds", sync=False)
    batches = data.batches(10_000, shuffle=True, epochs=2)
    with peak_bytes() as peak:
        deque(batches, maxlen=0)
    assert peak() < 11 * len(data)


def test_a_split_by_many_strata(monkeypatch):
    data, values = mds.MultiDataSet(np.arange(10_000)), np.arange(10_000) // 2

    def split():
        return data.split([0.01] * 100, stratify=values, seed=0)

    whole = split()
    monkeypatch.setattr(strata, "_PAIRS_AT_ONCE", 1000)
    with peak_bytes() as peak:
        assert split() == whole
    assert peak() < 14 * 5000 * 100
    monkeypatch.setattr(strata, "_MOST_PAIRS", 499_999)
    with pytest.raises(mds.LimitError, match="5,000 values times 100 parts"):
        split()


def test_a_merge_lists_the_united_classes_once(tmp_path, monkeypatch):
    for number in range(20):
        with_own_classes(number).save(tmp_path / f"{number}.mds", sync=False)
    listed, codes = [], FieldSchema.codes._compute

    def counting(field):
        listed.append(len(field.classes))
        return codes(field)

    counting.__name__ = "codes"
    monkeypatch.setattr(FieldSchema.codes, "_compute", counting)
    merged = mds.merge(tmp_path, out=tmp_path / "out/all.mds", sync=False)
    assert listed.count(1000) == 1
    assert merged == mds.merge(map(with_own_classes, range(20)))


@pytest.mark.parametrize("writers", [1, 60])
def test_commits_that_each_add_classes_meet_a_limit(tmp_path, monkeypatch, writers):
    monkeypatch.setattr(appender, "_QUIET_SCHEMA_BYTES", 20_000)
    monkeypatch.setattr(appender, "_MAX_SCHEMA_BYTES", 200_000)
    path = tmp_path / "set.mds"

    def grow():
        for numbers in np.split(np.arange(60), writers):
            with mds.Writer(path, "a", sync=False) as writer:
                for number in numbers:
                    writer.append(with_own_classes(number))
                    writer.commit()

    with (
        pytest.warns(UserWarning, match="stores all"),
        pytest.raises(mds.LimitError, match="compact"),
    ):
        grow()
    count = len(mds.open(path)) // 50
    assert 200_000 < path.stat().st_size < 250_000
    with mds.Writer(path, "a") as writer:
        writer.append(with_own_classes(0))  # It adds no class.
    mds.open(path).save(path)
    with mds.Writer(path, "a") as writer:
        writer.append(with_own_classes(99))
    assert mds.load(path) == mds.merge(map(with_own_classes, [*range(count), 0, 99]))
