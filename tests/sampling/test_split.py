import os
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds.sampling import splits
from tests.support import ids, numbered, run_python, speech


def covers(parts, rows):
    return sorted(row for part in ids(parts) for row in part) == list(range(rows))


@pytest.mark.parametrize(
    ("rows", "sizes", "expected"),
    [
        (10, [7, 0, 3], [7, 0, 3]),
        (10, [1 / 3] * 3, [4, 3, 3]),
        (7, [0.8, 0.1, 0.1], [5, 1, 1]),
        (100, [0.29, 0.71], [29, 71]),
        (5, [0.7, 0.3], [4, 1]),
        (10, np.float32([0.8, 0.2]), [8, 2]),
        (3, [1.0, 0], [3, 0]),
        (0, [0.5, 0.5], [0, 0]),
    ],
)
@pytest.mark.filterwarnings("ignore:part 0 of the split is empty")
def test_sizes(rows, sizes, expected):
    parts = numbered(rows).split(sizes)
    assert [len(part) for part in parts] == expected
    assert covers(parts, rows)


def test_a_seed_chooses_the_rows_and_parts_keep_their_order():
    chosen = np.random.RandomState([3, 0]).permutation(20).tolist()
    assert ids(numbered(20).split([15, 5], seed=3)) == [sorted(chosen[:15]), sorted(chosen[15:])]
    data = numbered(200)
    assert data.split([0.5, 0.5]) == data.split([0.5, 0.5], seed=0)
    assert data.folds(2) == data.folds(2, seed=0)
    assert data.split([0.5, 0.5], seed=None) != data.split([0.5, 0.5], seed=None)


def test_a_grouped_and_stratified_split_is_the_same_on_every_cpu():
    code = """
    random = np.random.RandomState(0)
    y, g = random.permutation(10000) % 10, random.randint(1000, size=10000)
    data = mds.MultiDataSet({"y": y, "g": g})
    print(data.split([0.8, 0.2], stratify="y", group="g")[1].features["g"].sum())
    """
    for core in ("Nehalem", "Sandybridge", "Haswell"):
        assert run_python(code, env=os.environ | {"OPENBLAS_CORETYPE": core}) == "1034101"


@pytest.mark.parametrize("as_metadata", [False, True])
def test_a_row_with_no_group_is_a_group_of_its_own(as_metadata):
    rows = [{"id": n, **({"g": n // 4} if n % 2 else {})} for n in range(1000)]
    data = mds.from_table(rows, labels="id", metadata="g" if as_metadata else ())
    for option in ("group", "stratify"):
        sizes = [len(part) for part in data.split([0.8, 0.1, 0.1], **{option: "g"})]
        assert sizes == pytest.approx([800, 100, 100], abs=4)


def test_without_shuffling_earlier_rows_go_first():
    assert ids(numbered(5).split([3, 2], shuffle=False)) == [[0, 1, 2], [3, 4]]
    parts = numbered(6).split([4, 2], shuffle=False, stratify=list("aaabbb"))
    assert ids(parts) == [[0, 1, 3, 4], [2, 5]]


@pytest.mark.parametrize("options", [{}, {"stratify": "speaker"}, {"group": "utt"}])
def test_a_lazy_set_splits_as_one_in_memory_does(path, options):
    data = speech(30)
    data.save(path)
    parts = mds.open(path).split([0.6, 0.4], seed=1, **options)
    assert all(isinstance(part, mds.LazyDataSet) for part in parts)
    assert parts == data.split([0.6, 0.4], seed=1, **options)
    assert parts == tuple(data[rows] for rows in ids(parts))


@given(st.lists(st.integers(1, 25), min_size=1, max_size=30), st.data())
def test_each_stratum_is_within_one_row_of_its_share(strata, data):
    labels = np.repeat(np.arange(len(strata)), strata)
    cuts = data.draw(st.lists(st.integers(0, len(labels)), max_size=7))
    counts = np.diff([0, *sorted(cuts), len(labels)])
    parts = numbered(len(labels)).split(counts, stratify=labels, seed=len(cuts))
    assert covers(parts, len(labels))
    for rows, count in zip(ids(parts), counts, strict=True):
        assert len(rows) == count
        found = np.bincount(labels[rows], minlength=len(strata))
        assert np.abs(found - np.array(strata) * count / len(labels)).max() < 1


@given(st.lists(st.integers(1, 40), min_size=3, max_size=30), st.booleans())
def test_no_group_is_divided_and_no_part_is_empty(sizes, stratified):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    strata = np.arange(len(groups)) % 3 if stratified else None
    counts = [len(groups) - 2, 1, 0, 1]
    parts = numbered(len(groups)).split(counts, group=groups, stratify=strata, seed=0)
    assert covers(parts, len(groups))
    assert [bool(len(part)) for part in parts] == [True, True, False, True]
    assert sum(len(set(groups[rows])) for rows in ids(parts)) == len(sizes)


def test_groups_and_strata_at_once():
    random = np.random.RandomState(0)
    speakers = np.repeat(np.arange(200), random.randint(5, 40, 200))
    dialects = random.choice(3, 200, p=[0.6, 0.3, 0.1])[speakers]
    held_out = set()
    for seed in range(5):
        data = numbered(len(speakers))
        train, test = ids(data.split([0.8, 0.2], group=speakers, stratify=dialects, seed=seed))
        assert not set(speakers[train]) & set(speakers[test])
        assert len(test) / len(speakers) == pytest.approx(0.2, abs=0.005)
        assert np.bincount(dialects[test]) / np.bincount(dialects) == pytest.approx(0.2, abs=0.025)
        held_out.add(tuple(test))
    assert len(held_out) == 5


@pytest.mark.parametrize("strata", ["none", "of groups", "of few groups", "of rows"])
@pytest.mark.parametrize("shares", [(0.9, 0.1), (0.613, 0.25, 0.137)])
@pytest.mark.sweep
def test_a_group_has_its_parts_chance_whatever_its_size(strata, shares):
    groups = np.repeat(np.arange(40), np.linspace(20, 219, 40).astype(int))
    codes = {
        "none": None,
        "of groups": groups % 3,
        "of few groups": groups // 4,
        "of rows": np.arange(len(groups)) % 5,
    }[strata]
    counts, trials, hits = splits.to_counts(shares, len(groups)), 400, np.zeros((len(shares), 40))
    for seed in range(trials):
        for part, rows in enumerate(splits.split(counts, seed, codes, groups)):
            hits[part, np.unique(groups[rows])] += 1
            assert abs(len(rows) - counts[part]) < 2 * 219
    for share, by_quarter in zip(shares, hits.reshape(-1, 4, 10).mean(axis=2), strict=True):
        deviation = np.sqrt(share * (1 - share) / (10 * trials))
        assert by_quarter / trials == pytest.approx(share, abs=4 * deviation)


@pytest.mark.parametrize(("count", "shares"), [(200, [0.7, 0.15, 0.15]), (100, [0.7, 0.3])])
def test_a_stratum_of_few_groups_reaches_every_part(count, shares):
    groups = np.repeat(np.arange(count), np.random.RandomState(0).randint(10, 30, count))
    for seed in range(20):
        for rows in ids(
            numbered(len(groups)).split(shares, group=groups, stratify=groups % 20, seed=seed)
        ):
            assert len(set(groups[rows] % 20)) == 20


def test_a_part_that_rounds_to_no_rows_is_warned_of():
    with pytest.warns(UserWarning, match=r"part 1 of the split is empty, as 0\.1 of 4 examples"):
        numbered(4).split([0.9, 0.1])
    with warnings.catch_warnings(action="error"):
        numbered(4).split([1.0, 0])


def test_rare_strata_do_not_bend_the_sizes_of_a_grouped_split():
    rows = np.arange(1000)
    parts = numbered(1000).split([0.8, 0.2], group=rows // 2, stratify=rows, seed=0)
    assert len(parts[1]) == pytest.approx(200, abs=2)


@pytest.mark.parametrize("option", ["stratify", "group"])
def test_every_way_to_name_the_values_gives_one_split(option):
    codes = np.arange(40) * 3 % 7
    names = [f"s{6 - code}" for code in codes]
    floats = np.where(codes, codes, np.nan)
    data = mds.MultiDataSet(
        labels={
            "id": np.arange(40),
            "code": codes,
            "hot": np.eye(7)[codes],
            "nan": floats[:, None],
        },
        metadata=[{"name": name, "pair": [name, 1]} for name in names],
    )
    expected = ids(data.split([0.7, 0.3], seed=0, **{option: codes}))
    for way in ["code", "hot", "nan", "name", "pair", names, np.array(names, object), list(floats)]:
        assert ids(data.split([0.7, 0.3], seed=0, **{option: way})) == expected


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([80, 20], {}, "add up to 100, but the set has 12"),
        ([0.8, 0.1], {}, "add up to 0.9"),
        (0.8, {}, r"such as \[0.8, 0.2\]"),
        ([], {}, "sizes must"),
        ([1.5, -0.5], {}, "sizes must"),
        ([float("nan"), 1], {}, "sizes must"),
        ([6, 6], {"stratify": "speker"}, "stratify: 'speker' is neither a field nor"),
        ([6, 6], {"stratify": True}, "a field's name"),
        ([6, 6], {"group": [1, 2]}, "group: found 2 values for 12"),
        ([3, 3, 3, 3], {"group": "speaker"}, "3 groups cannot fill 4 parts"),
    ],
)
def test_bad_input(sizes, options, message):
    with pytest.raises(mds.SchemaError, match=message):
        speech().split(sizes, **options)
