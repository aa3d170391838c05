"""`stable_by`: a row's part depends on its value alone."""

import json

import numpy as np
import pytest

import mds
from tests.support import ROOT

CASES = json.loads((ROOT / "fixtures/stable_parts.json").read_text("utf-8"))


def parts_of(data, sizes=(0.6, 0.3, 0.1), **options):
    found, numbered = np.empty(len(data), int), data.replace(features={"n": np.arange(len(data))})
    for number, part in enumerate(numbered.split(sizes, stable_by="key", **options)):
        found[part.features["n"][:]] = number
    return found.tolist()


def keyed(values):
    return mds.MultiDataSet({"key": values})


@pytest.mark.filterwarnings("ignore:part . is empty", "ignore:part .. is empty")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["hash"])
def test_the_parts_never_change(case):
    value = (
        np.datetime64(case["value"]["date"]) if isinstance(case["value"], dict) else case["value"]
    )
    data = keyed([value] * 100 if isinstance(value, str) else np.array([value] * 100))
    assert parts_of(data, seed=case["seed"])[0] == case["of 0.6, 0.3, 0.1"]
    assert len(data.folds(100, stable_by="key", seed=case["seed"])[case["of 100 folds"]][1]) == 100


def test_it_is_the_value_that_counts_and_not_how_it_is_stored(path):
    numbers, texts = np.arange(100), [str(n) for n in range(100)]
    keyed(texts).save(path, sync=False)
    forms = [
        *(keyed(numbers.astype(dtype)) for dtype in ("i1", "u8", ">i4", "f2", "f8", "U5", "S3")),
        *(keyed(numbers[:, None]), keyed([text.encode() for text in texts]), mds.open(path)),
        keyed(mds.Field(99 - numbers, classes=texts[::-1])),
        keyed(mds.Field(numbers, classes=numbers.tolist())),
        *(
            mds.MultiDataSet(numbers, metadata=[{"key": key} for key in keys])
            for keys in (texts, range(100), [0, *texts[1:]])
        ),
    ]
    assert [parts_of(each) for each in forms] == [parts_of(keyed(numbers))] * len(forms)
    days = numbers.astype("M8[M]")
    assert (
        len({tuple(parts_of(keyed(days.astype(f"M8[{u}]")))) for u in ("M", "D", "s", "ns")}) == 1
    )


def test_no_row_moves_when_the_set_grows_shrinks_or_is_reordered():
    speakers = np.random.RandomState(0).randint(3000, size=9000)
    whole, chosen = (
        np.array(parts_of(keyed(speakers))),
        np.random.RandomState(1).permutation(9000)[:700],
    )
    assert parts_of(keyed(speakers[chosen])) == whole[chosen].tolist()
    assert len(set(zip(speakers, whole, strict=True))) == len(set(speakers))
    assert np.bincount(whole) / 9000 == pytest.approx([0.6, 0.3, 0.1], abs=0.03)
    assert (np.array(parts_of(keyed(speakers), [0.9, 0.1])) == (whole == 2)).all()
    assert parts_of(keyed(speakers), seed=1) != whole.tolist()


def test_an_empty_part_is_reported():
    with pytest.warns(mds.MdsWarning, match="part 1 is empty, as none of the 1 value"):
        keyed(["a"] * 9).split([1 - 1e-6, 1e-6], stable_by="key")


@pytest.mark.parametrize(
    ("values", "options", "problem"),
    [
        ([1, 2], {"sizes": [1, 1]}, "give fractions"),
        ([1, 2], {"stratify": "key"}, "with stratify"),
        ([1, 2], {"group": "key"}, "with group"),
        ([1, 2], {"shuffle": False}, "with shuffle=False"),
        ([1, 2], {"seed": None}, "with seed=None"),
        ([1.0, 0.1], {}, "stable_by: the value .*0.1.* would not stay the same"),
        ([1.0, np.nan], {}, "nan"),
        (np.ones((2, 2)), {}, "one value a row"),
        (mds.Field([1, 2], mask=[True, False]), {}, "row 1 has no value"),
    ],
)
def test_what_could_move_a_row_is_refused(values, options, problem):
    with pytest.raises(mds.SchemaError, match=problem):
        parts_of(keyed(values), **options)
