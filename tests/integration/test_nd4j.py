"""Both directions, and merging, against the real ND4J. It needs `mvn` and a JDK 17 or later.

It builds a small Java program with `nd4j-native` 1.0.0-M2.1.

- ND4J saves the parts of 300 random merges (ranks 2 to 4, unequal lengths, both orders, some masks
  missing), and we read what it held.
- Both merge them. All values agree. So do the masks, apart from their type and ND4J's misplaced
  rows on `[N, C]`, which the test predicts exactly. Masks of `[N, 1]` on wider data are left out.
- A new JVM loads what we write: every type, ranks 1 to 5, masks and metadata.

What ND4J 1.0.0-M2.1 does, and we do otherwise on purpose:

- A missing mask that is saved loads as a real mask `[-1]` in a new process or thread.
- In a merge of `[N, C]`, if an unmasked set comes before a masked one, the masks land on earlier
  rows. A mask `[N, 1]` lands on the wrong elements of `[N, C]` or of an image, and on a series
  means "first step only". A rank-3 mask on rank 4 is dropped, where we refuse it at once.
- A mask that is shorter than its series masks out the rest. For us it is an error.
- In a merge, series take the first input's type, and masks the data's or float32. Only the last
  axis of rank 3 is padded.
- `merge`, `asList` and `shuffle` throw on rank 1, on rank 5 and above, and without labels. `merge`
  throws on nothing or an empty set first, and returns a single set itself, not a copy.
- `merge`, `asList`, `copy` and `shuffle` lose the metadata of a `MultiDataSet`.
- Loading deserialises any Java class and checks no size. Saving overwrites in place, and closes
  the caller's stream.
"""

import base64
import json
import os
import shutil
import subprocess
import warnings
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mds
from tests.support import ROOT, speech

MERGES = 300
DTYPES = {
    "BOOL": np.bool_,
    "BFLOAT16": ml_dtypes.bfloat16,
    "HALF": np.float16,
    "FLOAT": np.float32,
    "DOUBLE": np.float64,
    "BYTE": np.int8,
    "SHORT": np.int16,
    "INT": np.int32,
    "LONG": np.int64,
    "UBYTE": np.uint8,
    "UINT16": np.uint16,
    "UINT32": np.uint32,
    "UINT64": np.uint64,
}
GROUPS = ("features", "labels", "features_masks", "labels_masks")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def java(tmp_path_factory):
    """Runs one of the programs in `nd4j/`, in a JVM of its own."""
    build = tmp_path_factory.mktemp("build")
    shutil.copytree(Path(__file__).with_name("nd4j"), build, dirs_exist_ok=True)
    run("mvn", "-B", "-q", "compile", "dependency:build-classpath", cwd=build)
    libraries = (build / "target/classpath").read_text()
    classpath = os.pathsep.join([str(build / "target/classes"), libraries])
    return lambda *arguments: run("java", "-cp", classpath, *arguments, cwd=build)


def reported(path):
    """What ND4J said that it holds, as a set. No code of `read_nd4j` takes part."""

    def array(found):
        if found is None:
            return None
        return np.array(found["values"]).astype(DTYPES[found["type"]]).reshape(found["shape"])

    report = json.loads(Path(path).read_text(encoding="utf-8"))
    groups = [list(map(array, report[group])) for group in GROUPS]
    return mds.MultiDataSet(*groups, metadata=report["metadata"], time_axis=2)


@pytest.fixture
def loaded_by_java(java, tmp_path):
    def load(*sets):
        for number, ds in enumerate(sets):
            mds.write_nd4j(ds, tmp_path / f"{number}.bin")
        java("Report", tmp_path)
        return [reported(tmp_path / f"{number}.bin.json") for number in range(len(sets))]

    return load


@pytest.fixture(scope="module")
def merges(java, tmp_path_factory):
    """For each case, the files of its parts and the report of ND4J's merge."""
    root = tmp_path_factory.mktemp("merges")
    java("Merges", root, MERGES)
    folders = [root / str(number) for number in range(MERGES)]
    return [(sorted(folder.glob("*.bin")), folder / "merged.json") for folder in folders]


def test_nd4j_still_writes_the_fixtures(java, tmp_path):
    java("Fixtures", tmp_path)
    kept = (ROOT / "fixtures/nd4j").glob("*.bin")
    fresh = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    current = {path.name: path for path in kept if not path.name.startswith("old-")}
    assert fresh.keys() == current.keys()
    for name, path in current.items():
        # The JDK's collections are laid out a little differently from release to release.
        if name in ("metadata-jdk.bin", "metadata-lists.bin", "metadata-maps.bin"):
            assert mds.read_nd4j(tmp_path / name) == mds.read_nd4j(path)
        else:
            assert fresh[name] == path.read_bytes(), name


def test_we_read_what_nd4j_held(merges):
    files = [file for parts, _ in merges for file in parts]
    assert len(files) >= 2 * MERGES
    for file in files:
        assert mds.diff(mds.read_nd4j(file), reported(f"{file}.json")) == [], file


def meets_the_row_defect(parts, name):
    """On rank 2, ND4J does not move on past the rows of a part that has no mask."""
    masked = [part.fields[name].mask is not None for part in parts]
    return parts[0].fields[name].values.ndim == 2 and masked != sorted(masked, reverse=True)


def test_merges_agree_but_for_known_defects(merges):
    seen = Counter()
    for files, report in merges:
        parts = list(map(mds.read_nd4j, files))
        ours, theirs = mds.merge(parts), reported(report)
        assert list(ours.fields) == list(theirs.fields)
        for name, field in ours.fields.items():
            other, case = theirs.fields[name], f"{report}: {name}"
            np.testing.assert_array_equal(field.values, other.values, case, strict=True)
            assert (field.mask is None) == (other.mask is None), case
            if field.mask is None:
                seen["no mask"] += 1
            elif meets_the_row_defect(parts, name):
                masks = [part.fields[name].mask for part in parts]
                ones = [np.ones(part.fields[name].values.shape) for part in parts]
                right = [one if m is None else m for m, one in zip(masks, ones, strict=True)]
                moved_up = [m for m in masks if m is not None]
                moved_up += [one for m, one in zip(masks, ones, strict=True) if m is None]
                np.testing.assert_array_equal(field.mask, np.concatenate(right), case)
                np.testing.assert_array_equal(other.mask, np.concatenate(moved_up), case)
                seen["row defect"] += 1
            else:
                # Their masks take the type of the data, or float32. Ours keep their own.
                masks = field.mask.astype(float), other.mask.astype(float)
                np.testing.assert_array_equal(*masks, case, strict=True)
                seen[f"rank {field.values.ndim}, mask of rank {field.mask.ndim}"] += 1
    print(dict(seen))
    assert len(seen) == 6
    assert min(seen.values()) >= 30


def test_a_new_jvm_loads_every_type_shape_and_merge(loaded_by_java, merges):
    random = np.random.RandomState(0)
    sets = [mds.MultiDataSet()]
    for dtype in DTYPES.values():
        for shape in (3,), (1, 4), (4, 1), (2, 3, 4), (2, 1, 3, 2), (2, 2, 1, 2, 3), (0, 3):
            values = (random.randint(-300, 300, shape) * 257).astype(np.int64)
            values = (values / 4 if np.dtype(dtype).kind in "fV" else values).astype(dtype)
            mask = random.randint(0, 2, shape).astype(dtype)
            sets.append(mds.MultiDataSet(values, np.asfortranarray(values), mask, time_axis=2))
    for files, _ in merges:
        merged = mds.merge(list(map(mds.read_nd4j, files)))
        if all(field.mask is not None for field in merged.fields.values()):
            sets.append(merged)
    assert len(sets) > 150
    with warnings.catch_warnings(action="error"):
        found = loaded_by_java(*sets)
    for ours, theirs in zip(sets, found, strict=True):
        assert mds.diff(ours, theirs) == []


def test_a_new_jvm_loads_metadata_as_jdk_types(loaded_by_java, tmp_path):
    items = {
        "Boolean": True,
        "Long": -(2**63),
        "BigInteger": 2**64 - 1,
        "Double": 0.1,
        "String": "é\0한😀" * 10_000,
        "byte[]": b"\0\xff",
        "ArrayList": [1, [], "a", {"k": None}, 2**63, 2.5],
        "LinkedHashMap": {"z": {}, "a": [False], **{str(n): n for n in range(40)}},
        None: None,
    }
    ours = mds.MultiDataSet(np.arange(2 * len(items)), metadata=[*items.values()] * 2)
    (theirs,) = loaded_by_java(ours)
    in_json = {**items, "byte[]": base64.b64encode(items["byte[]"]).decode()}
    assert mds.diff(ours.replace(metadata=[*in_json.values()] * 2), theirs) == []
    assert list(theirs.metadata[7]) == list(items["LinkedHashMap"])
    assert json.loads((tmp_path / "0.bin.json").read_bytes())["classes"] == [*items] * 2


def test_a_new_jvm_gets_time_last_and_no_false_mask(loaded_by_java, tmp_path):
    ds = speech().replace(labels_masks={"id": np.arange(12) % 2 == 0})
    ds.save(tmp_path / "speech.mds")
    with pytest.warns(UserWarning, match="cannot hold"):
        (theirs,) = loaded_by_java(mds.open(tmp_path / "speech.mds"))
    padded = ds.padded()
    expected = mds.MultiDataSet(
        [ds.features["audio"].swapaxes(1, 2), padded.features["tokens"]],
        list(ds.labels.values()),
        list(padded.features_masks.values()),
        [ds.labels_masks["id"], np.ones(12, np.float32)],
        metadata=ds.metadata,
        time_axis=2,
    )
    assert mds.diff(expected, theirs) == []


def test_nd4j_takes_its_own_placeholder_for_a_mask_in_a_new_jvm(java, tmp_path):
    """Which is why `write_nd4j` fills the gaps with ones instead."""
    shutil.copy(ROOT / "fixtures/nd4j/multi-masks.bin", tmp_path)
    java("Report", tmp_path)
    report = json.loads((tmp_path / "multi-masks.bin.json").read_bytes())
    assert report["features_masks"][0] == {"type": "FLOAT", "shape": [1], "values": [-1]}


def test_normalizers_agree_on_masked_series(java, tmp_path):
    def series(rows, constant):
        mask = (np.arange(9) < random.randint(1, 10, (rows, 1))).astype(float)
        x, y = random.normal(5, 3, (2, rows, 3, 9)) * mask[:, None]
        x[:, 0] = constant * mask
        return mds.MultiDataSet([x, x[..., 0] + 1], [y], [mask, None], [mask], time_axis=2)

    random = np.random.RandomState(0)
    train, test = series(20, constant=2), series(7, constant=2.001)
    with warnings.catch_warnings(action="ignore"):  # The gap among the masks is filled with ones.
        mds.write_nd4j(train, tmp_path / "train.bin")
        mds.write_nd4j(test, tmp_path / "test.bin")
    java("Normalizers", tmp_path)
    for kind in ("standard", "minmax"):
        ours = mds.Normalizer.fit(train, train.fields, kind=kind)(test)
        for name, field in reported(tmp_path / f"{kind}.json").fields.items():
            # ND4J divides a constant channel by a range of 1e-5, whatever its unit.
            own = np.s_[:, kind == "minmax" :]
            np.testing.assert_allclose(ours.fields[name].values[own], field.values[own], 1e-6, 1e-9)
