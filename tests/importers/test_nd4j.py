"""Files that the real ND4J wrote, what we write for it, and bad input. No Java is needed.

`fixtures/nd4j/` has files from 0.9.1, 1.0.0-beta3 and 1.0.0-M2.1. The layouts of releases up to
0.4-rc3.10 are tested only on bytes built from their description.
"""

import io
import json
import os
import random
import re
import struct
import warnings

import ml_dtypes
import numpy as np
import pytest

import mds
from tests.support import ROOT, peak_bytes, run_python, speech

FIXTURES = ROOT / "fixtures/nd4j"
NAMES = sorted(path.stem for path in FIXTURES.glob("*.bin"))
STEPS = np.float32([[1, 1, 1, 1], [1, 1, 0, 0]])
WEIGHTS = np.float32([[0.5], [0]])
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
OTHERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", bool]


def fixture(name):
    return FIXTURES / f"{name}.bin"


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def read(data, **options):
    return mds.read_nd4j(io.BytesIO(data), **options)


def written(ds):
    target = io.BytesIO()
    mds.write_nd4j(ds, target)
    return target.getvalue()


def assert_same(found, *arrays, **options):
    assert mds.diff(found, mds.MultiDataSet(*arrays, **{"time_axis": 2, **options})) == []


def assert_refused(data, error, match=""):
    with pytest.raises(error, match=match) as caught:
        read(data)
    assert re.match(r"<BytesIO>: .*byte \d", str(caught.value))
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 2000


def utf(text):
    return struct.pack(">H", len(text)) + text.encode()


def buffer(name, data, count, mode="MIXED_DATA_TYPES"):
    width = "q" if mode in ("MIXED_DATA_TYPES", "LONG_SHAPE") else "i"
    return utf(mode) + struct.pack(f">{width}", count) + utf(name) + data


def described(*words):
    return buffer("LONG", struct.pack(f">{len(words)}q", *words), len(words))


def array(shape=(2, 3), strides=(3, 1), count=6, name="FLOAT", flags=8192):
    """A bare array that holds 0 to 5, whatever it claims."""
    start = described(len(shape), *shape, *strides, flags, 1, 99)
    return start + buffer(name, counting(6).astype(">f4").tobytes(), count)


# What ND4J wrote


@pytest.mark.parametrize("name", ["multi-masks", "old-1.0.0-beta3", "old-0.9.1"])
def test_each_generation_with_its_placeholder(name):
    features, labels = [counting(2, 5), counting(2, 3, 4)], [counting(2, 2), counting(2, 1)]
    assert_same(mds.read_nd4j(fixture(name)), features, labels, [None, STEPS], [WEIGHTS, None])


def test_every_type_is_read_and_written_as_nd4j_does():
    arrays = [np.array([-1.5, 0, 96]).astype(dtype) for dtype in FLOATS]
    arrays += [np.array([-2, 0, 100]).astype(dtype) for dtype in OTHERS]
    assert_same(mds.read_nd4j(fixture("multi-types")), arrays)
    assert written(mds.MultiDataSet(arrays)) == fixture("multi-types").read_bytes()


def test_orders_permutations_and_views():
    cube, found = counting(2, 3, 4), mds.read_nd4j(fixture("multi-layouts"))
    views = [cube.swapaxes(1, 2), counting(3, 2).T, cube[:, 1, ::2], counting(4, 3)[1:3]]
    assert_same(found, [cube, *views, counting(2, 1, 3, 1, 2)])
    assert all(each.flags.writeable and each.flags.c_contiguous for each in found.features.values())


def test_scalars_and_empty_arrays():
    assert_same(mds.read_nd4j(fixture("array-scalar")), np.array([2.5]))
    assert_same(mds.read_nd4j(fixture("array-no-rows")), np.empty((0, 3), np.int32))
    empties = [np.empty(0), np.empty((0, 2), np.float32)]
    assert_same(mds.read_nd4j(fixture("multi-empty-arrays")), empties)


def test_a_dataset_with_every_part():
    arrays = counting(2, 3, 4), counting(2, 2), STEPS, WEIGHTS
    found = mds.read_nd4j(fixture("dataset-full"))
    assert_same(found, *arrays, metadata=["a", "b"], attrs={"label_names": ["cat", "dog"]})
    names = mds.read_nd4j(fixture("dataset-full"), only="label_names")
    assert_same(names, attrs={"label_names": ["cat", "dog"]})


def test_labels_that_are_the_features_get_their_own_memory():
    found = mds.read_nd4j(fixture("dataset-labels-are-features"))
    assert_same(found, counting(2, 3), counting(2, 3))
    assert not np.shares_memory(found.features[0], found.labels[0])


def test_metadata_of_jdk_types():
    expected = [
        *(None, True, -1, 2, 3, 2**40, 0.5, 0.1, "c", "é\0한😀", b"\0\xff", [[1], [2, 3]]),
        *("DAYS", "java.lang.String", "file:/data/a.csv", "a.csv"),
        *("00000000-0000-0001-ffff-ffffffffffff", "1970-01-01T00:00:01.500+00:00", -5),
        [[7, "seven"]],
        {"class": "Fixtures$Custom", "id": 2, "note": "own", "Fixtures$Base.id": 1},
        {"class": "java.time.Ser", "class data": [b"\x03" + struct.pack(">iBB", 2020, 1, 2)]},
    ]
    assert_same(mds.read_nd4j(fixture("metadata-jdk")), counting(22, 1), metadata=expected)
    lists = [[1, 2]] * 13 + [[1]] * 3 + [[]] * 2
    assert list(mds.read_nd4j(fixture("metadata-lists")).metadata) == lists
    maps = [{"a": 1, "b": 2}] * 7 + [{"a": 1}] * 2 + [{}]
    assert list(mds.read_nd4j(fixture("metadata-maps")).metadata) == maps


def test_metadata_of_datavec():
    def record(kind, **fields):
        return {"class": f"org.datavec.api.records.metadata.RecordMetaData{kind}", **fields}

    reader = "org.datavec.api.records.reader.impl.csv.CSVRecordReader"
    origin = {"uri": "file:/data/a.csv", "readerClass": reader}
    line = record("Line", lineNumber=7, **origin)
    assert list(mds.read_nd4j(fixture("metadata-datavec")).metadata) == [
        line,
        record("Index", index=8, uri=None, readerClass=None),
        record("URI", **origin),
        record("ImageURI", origC=3, origH=4, origW=5, **origin),
        record("LineInterval", lineNumberStart=1, lineNumberEnd=2, **origin),
        record("Interval", **{"from": 3, "to": 4}, **origin),
        record("Composable", meta=[line, line], readerClass=None),
        record("ComposableMap", meta={"csv": line}, readerClass=None),
    ]


def test_the_samples(samples):
    entries = map(json.loads, (samples / "index.jsonl").read_text().splitlines())
    entries = [entry for entry in entries if entry["file"].startswith("nd4j/")]
    assert len(entries) == len(list((samples / "nd4j").iterdir())) > 0
    for entry in entries:
        path = samples / entry["file"]
        facts = (entry["expected"][key] for key in ("shapes", "dtypes", "sums", "first_values"))
        fields = mds.read_nd4j(path).fields.values()
        for field, shape, name, total, first in zip(
            fields, *(fact.split("; ") for fact in facts), strict=True
        ):
            values = field.values
            assert list(values.shape) == json.loads(shape)
            assert values.dtype == {"HALF": "f2", "FLOAT": "f4", "DOUBLE": "f8"}[name]
            assert values.sum(dtype=float) == pytest.approx(float(total), rel=1e-8)
            assert values.ravel()[:3].tolist() == pytest.approx(json.loads(first), rel=1e-5)
            if "permuted" in path.name:
                np.testing.assert_allclose(values.sum(axis=1), 1, rtol=1e-5)
        with pytest.raises(mds.FormatError, match="read_nd4j"):
            mds.load(path)


@pytest.mark.parametrize("name", NAMES)
def test_load_points_to_read_nd4j(name):
    with pytest.raises(mds.FormatError, match="read_nd4j"):
        mds.load(fixture(name))


# Layouts that are known from ND4J's source, and that no fixture has


def test_the_earliest_layout_and_the_dataset_with_no_flags():
    start = struct.pack(">5i", 2, 2, 3, 1, 2) + utf("double") + utf("real")
    one = start + buffer("DOUBLE", counting(6).astype(">f8").tobytes(), 6, "HEAP")
    values = counting(3, 2).T.astype(float)
    assert_same(read(one), values)
    assert_same(read(one + one), values, values)


def test_a_scalar_of_six_words_and_a_bool_that_is_not_1():
    data = described(0, 0, 1, 1 << 19, 1, 99) + buffer("BOOL", b"\x07", 1)
    assert read(data).features[0].tobytes() == b"\x01"


def test_empty_sets():
    assert read(bytes(16)) == mds.MultiDataSet()
    with pytest.raises(mds.FormatError, match="either an empty DataSet, or"):
        read(b"\0")


# Sets that the model cannot hold as they are


def test_arrays_that_disagree_are_read_apart():
    path = fixture("multi-unequal")
    message = r"multi-unequal.bin: .*2 examples.*features_0 \(float32 \[3, 2\]\).*only="
    with pytest.raises(mds.SchemaError, match=message):
        mds.read_nd4j(path)
    assert_same(mds.read_nd4j(path, only=["features_0"]), counting(3, 2))
    assert_same(mds.read_nd4j(path, only=["labels_0"]), None, counting(2, 2))
    with pytest.raises(mds.SchemaError, match=r"no part 'labels_1'.*labels_0"):
        mds.read_nd4j(path, only=["labels_1"])


def test_a_mask_that_does_not_fit():
    path = fixture("multi-time-first")
    with pytest.raises(mds.SchemaError, match=r"does not fit.*time_axis=1"):
        mds.read_nd4j(path)
    assert_same(mds.read_nd4j(path, time_axis=1), counting(2, 4, 3), None, STEPS, time_axis=1)
    assert_same(mds.read_nd4j(path, only=["features_0_mask"]), {"features_0_mask": STEPS})


def test_a_mask_with_no_array():
    with pytest.raises(mds.SchemaError, match=r"features_1_mask.*only="):
        read(struct.pack(">4i", 1, 0, 2, 0) + array() * 3)


# Writing


@pytest.mark.parametrize("shape", [(3,), (1, 4), (2, 3, 4), (2, 3, 1, 2), (0, 3), (2, 0, 3)])
def test_what_the_format_holds_comes_back_with_no_warning(shape, tmp_path):
    items = [{"a": [1, 2**64 - 1, 0.5, None], "b": b"x"}, "é\0한😀" * 9000, True][: shape[0]]
    arrays = [np.asfortranarray(counting(*shape)).astype(dtype) for dtype in FLOATS + OTHERS]
    ds = mds.MultiDataSet(arrays, arrays[0], arrays, metadata=items, time_axis=2)
    with warnings.catch_warnings(action="error"):
        mds.write_nd4j(ds, tmp_path / "new" / "set.bin")
    assert mds.diff(mds.read_nd4j(tmp_path / "new" / "set.bin"), ds) == []


def test_one_warning_lists_every_change():
    ds = speech().replace(labels={"steps": mds.Field(counting(12, 2), time_axis=1, pad_value=9)})
    with pytest.warns(UserWarning, match="cannot hold") as caught:
        found = read(written(ds))
    assert [each.filename for each in caught] == [__file__]
    assert set(str(caught[0].message).partition(": ")[2].split("; ")) == {
        "names become positions ('audio', 'tokens', 'id', 'speaker', 'steps')",
        "ragged rows are padded and masked ('tokens')",
        "class names are dropped ('speaker')",
        "pad_value is dropped ('steps')",
        "time_axis is dropped, as the rank is not 3 ('steps')",
        "attrs are dropped ('rate')",
    }
    padded = ds.padded()
    features = [ds.features["audio"].swapaxes(1, 2), padded.features["tokens"]]
    masks = list(padded.features_masks.values())
    assert_same(found, features, list(ds.labels.values()), masks, metadata=ds.metadata)


def test_gaps_among_masks_become_ones():
    arrays = [counting(2, 5), counting(2, 3, 4), counting(2, 1, 2, 2), counting(2)]
    with pytest.warns(UserWarning, match=r"ones is added.*'features_0'.*'features_2'\)"):
        found = read(written(mds.MultiDataSet(arrays, arrays[0], [None, None, None, WEIGHTS])))
    ones = [np.ones(shape, np.float32) for shape in [(2, 1), (2, 4), (2, 1, 1, 1)]]
    assert_same(found, arrays, arrays[0], [*ones, WEIGHTS])


@pytest.mark.parametrize("time_axis", [1, 2])
@pytest.mark.parametrize("axes", [(), (1,), (1, 1), (3, 1), (1, 4), (3, 4)])
def test_the_mask_of_a_series_keeps_its_meaning(axes, time_axis):
    values, mask = counting(2, 3, 4), counting(2, *axes)
    expected = np.broadcast_to(mask if len(axes) == 2 else mask.reshape(2, 1, 1), values.shape)
    expected = expected if axes[:1] == (3,) else expected[:, 0]
    given = [each.swapaxes(1, 2) if each.ndim == 3 else each for each in (values, mask)]
    given = given if time_axis == 1 else (values, mask)
    ds = mds.MultiDataSet(given[0], None, given[1], time_axis=time_axis)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same(read(written(ds)), values, None, expected)
    assert ["spread" in str(each.message) for each in caught] == [True] * (axes != (3, 4))


def test_a_mask_that_looks_like_the_placeholder():
    with pytest.warns(UserWarning, match="single -1"):
        written(mds.MultiDataSet(counting(1, 2), None, np.float32([-1])))
    ds = mds.MultiDataSet(np.float32([-1]), None, np.float32([0.5]))
    assert read(written(ds)) == ds


@pytest.mark.filterwarnings("ignore:ND4J's format")
def test_a_lazy_set_gives_the_same_bytes(path, tiny_blocks):
    speech().save(path)
    assert written(mds.open(path).shuffle(1)) == written(speech().shuffle(1))


def test_a_large_lazy_set_is_never_held_whole(tmp_path):
    values = np.arange(24 << 20, dtype=np.float32).reshape(-1, 8, 16)
    ds = mds.MultiDataSet(values, None, values[:, :, 0] % 3 == 0, time_axis=1)
    ds.save(tmp_path / "set.mds", sync=False)
    with peak_bytes() as peak:
        mds.write_nd4j(mds.open(tmp_path / "set.mds"), tmp_path / "set.bin")
    assert peak() < values.nbytes / 2
    found = mds.read_nd4j(tmp_path / "set.bin")
    assert_same(found, values.swapaxes(1, 2), None, ds.features_masks[0])


@pytest.mark.parametrize("values", [["a"], [1j], np.zeros(1, "M8[s]"), np.zeros((1,) * 33)])
def test_what_nd4j_has_no_type_for_is_refused_before_writing(values):
    target = io.BytesIO()
    with pytest.raises(mds.SchemaError, match=r"field 'bad': ND4J holds .*name only the others"):
        mds.write_nd4j(mds.MultiDataSet({"good": [1], "bad": values}), target)
    assert target.getvalue() == b""


def test_a_failed_write_keeps_the_old_file(tmp_path):
    mds.MultiDataSet(counting(4, 3)).save(source := tmp_path / "set.mds")
    (target := tmp_path / "set.bin").write_bytes(b"old")
    data = source.read_bytes()
    source.write_bytes(data.replace(counting(12).tobytes(), bytes(48)))
    with pytest.raises(mds.CorruptFileError):
        mds.write_nd4j(mds.open(source), target)
    assert target.read_bytes() == b"old"
    assert sorted(os.listdir(tmp_path)) == ["set.bin", "set.mds"]


# Sources and targets


def test_file_objects_are_used_from_where_they_stand_and_left_open(tmp_path):
    ds = mds.MultiDataSet(counting(2, 3), metadata=["a", "b"])
    with open(tmp_path / "set.bin", "w+b") as file:
        file.write(b"prefix")
        mds.write_nd4j(ds, file)
        assert (tmp_path / "set.bin").read_bytes() == b"prefix" + written(ds)
        file.seek(6)
        assert mds.read_nd4j(file) == ds
        assert not file.closed


def test_a_pipe_and_a_url():
    ds, (output, entry) = mds.MultiDataSet(counting(2, 3)), os.pipe()
    with open(entry, "wb") as pipe:
        mds.write_nd4j(ds, pipe)
    with open(output, "rb") as pipe:
        assert mds.read_nd4j(pipe) == ds
    mds.write_nd4j(ds, "memory://nd4j/set.bin")
    assert mds.read_nd4j("memory://nd4j/set.bin") == ds


def test_wrong_sources_and_targets(tmp_path):
    with pytest.raises(FileNotFoundError):
        mds.read_nd4j(tmp_path / "missing.bin")
    with pytest.raises(TypeError, match="'rb'"):
        mds.read_nd4j(io.StringIO())
    with pytest.raises(TypeError, match="'wb'"):
        mds.write_nd4j(mds.MultiDataSet(), io.StringIO())


def test_only_reading_a_java_stream_needs_the_extra():
    code = """
        import io
        sys.modules["javaobj"] = None
        mds.read_nd4j(sys.argv[1])
        mds.read_nd4j(sys.argv[2], only=["features_0"])
        mds.write_nd4j(mds.MultiDataSet([1], metadata=["a"]), io.BytesIO())
        try:
            mds.read_nd4j(sys.argv[2])
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "multidataset[nd4j]" in run_python(code, fixture("multi-masks"), fixture("dataset-full"))


# Bad input


@pytest.mark.filterwarnings("ignore:.*one zero byte")
@pytest.mark.parametrize(
    "name", ["multi-masks", "old-0.9.1", "dataset-full", "metadata-datavec", "array-scalar"]
)
@pytest.mark.sweep
def test_every_cut_is_refused(name):
    data = fixture(name).read_bytes()
    # The format cannot tell these from a whole file with no metadata, or an empty DataSet.
    valid = {data.find(b"\0\0\0\1\xac\xed"), 1 if data[0] == 0 else None}
    for end in set(range(len(data))) - valid:
        assert_refused(data[:end], (mds.CorruptFileError, mds.FormatError), "cut short")


@pytest.mark.filterwarnings("ignore:.*one zero byte")
@pytest.mark.parametrize("name", NAMES)
def test_damage_never_raises_a_foreign_error(name):
    data, draw, refused = fixture(name).read_bytes(), random.Random(0), 0
    for _ in range(100):
        changed = bytearray(data)
        changed[draw.randrange(len(data))] = draw.choice([0, 0x7F, 0xFF, *range(0x70, 0x7F)])
        try:
            read(bytes(changed))
        except mds.MdsError:
            refused += 1
    assert refused  # Not all: with no checksum, a changed value or name is just another one.


@pytest.mark.parametrize(
    ("data", "match"),
    [
        (array((2**31, 2**31), (2**31, 1), 2**62), "cut short"),
        (array((2**40, 2**40), (0, 0)), "claims 6 elements"),
        (array((2**62, 0), (0, 0), 0), "claims the shape"),
        (array((-2, -3)), "claims the shape"),
        (array(count=-6), "claims -6 elements"),
        (array(strides=(0, 0)), "strides"),
        (array(strides=(1, 1)), "strides"),
        (array(strides=(-3, 1)), "strides"),
        (array(strides=(2**62, 1)), "strides"),
        (array(flags=1 << 17), "do not match its type"),
        (array(name="FLOAT\x1b[2J"), "unknown type"),
        (buffer("LONG", b"", 2**60), "a shape claims"),
        (buffer("INT", b"", -1, "JAVACPP"), "a shape claims"),
        (described(2**40, 1, 1, 99), "claims the rank"),
        (struct.pack(">4i", 2**31 - 1, 0, 0, 0) + array(), "features_1: .*cut short"),
        (struct.pack(">4i", 1, -1, 0, 0) + array(), "numbers of arrays"),
        (struct.pack(">4i", 2, 0, 0, 0) + array() + b"\0\2no", "a buffer should start"),
        (array() * 2, "several files"),
        ((struct.pack(">4i", 1, 0, 0, 0) + array()) * 2, "several files"),
        (b"\x21" + array() + b"text", "a Java stream should start"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_false_claims(data, match):
    assert_refused(data, mds.CorruptFileError, match)


def test_an_axis_of_one_may_have_any_stride():
    assert_same(read(array((1, 6), (-(2**62), 1))), counting(1, 6))


@pytest.mark.parametrize(
    ("data", "match"),
    [
        (array(name="COMPRESSED"), "decompress"),
        (array(name="UTF8"), "is text"),
        (b"PK\3\4", "zip"),
        (utf("NORMALIZER"), "normaliser"),
        (b"\xac\xed\0\5p", "serialised Java object"),
        (b"\x89MDS\r\n\x1a\n", "mds.load"),
        (bytes(4096), "another kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_of_file(data, match):
    assert_refused(data, mds.FormatError, match)


def java_class(name, parent=b"p"):
    return b"r" + utf(name) + bytes(8) + b"\2\0\0x" + parent


def handle(number):
    return b"q" + struct.pack(">i", 0x7E0000 + number)


def java_array(count, kind=None):
    """The start of an `Object[]`. The stream's first gives the class handle 0."""
    return b"u" + (kind or handle(0)) + struct.pack(">i", count)


def with_metadata(count, items):
    stream = b"\xac\xed\0\5" + java_array(count, java_class("[Ljava.lang.Object;")) + items
    return struct.pack(">4i", 1, 0, 0, 0) + array() + b"\0\0\0\1" + stream


def superclasses(count):
    return b"s" + java_class("A", b"") * count + b"p"


CHAIN = b"".join(java_array(1) + (handle(n + 1) if n else b"p") for n in range(200))
LONG_TEXT = b"t" + utf("a" * 60_000)


@pytest.mark.parametrize(
    ("data", "error", "match"),
    [
        (fixture("metadata-cycle").read_bytes(), mds.SchemaError, "contains itself"),
        (fixture("metadata-doubling").read_bytes(), mds.LimitError, "would expand"),
        (with_metadata(9001, LONG_TEXT + handle(2) * 9000), mds.LimitError, "would expand"),
        (with_metadata(1, java_array(1) * 65 + b"p"), mds.LimitError, "deeper than 64"),
        (with_metadata(1, java_array(1) * 100_000 + b"p"), mds.LimitError, "deeper than 64"),
        (with_metadata(200, CHAIN), mds.LimitError, "deeper than 64"),
        (with_metadata(1, superclasses(100)), mds.LimitError, "superclasses"),
        (with_metadata(1, superclasses(100_000)), mds.LimitError, "deeper"),
        (with_metadata(1, b"s" + java_class("A", handle(2))), mds.LimitError, "superclasses"),
        (with_metadata(1, handle(1)), mds.CorruptFileError, "stops making sense"),
        (with_metadata(2**31 - 1, b"p"), mds.CorruptFileError, "cut short"),
        (with_metadata(1, b"|" + b"\x7f" * 8), mds.CorruptFileError, "cut short"),
        (with_metadata(1, b"{"), mds.CorruptFileError, "not Serializable"),
        (with_metadata(1, b"t\0\3\xed\xa0\x80"), mds.SchemaError, "lone surrogate"),
        (b"\x21" + array() + b"\xac\xed\0\5p", mds.SchemaError, "expected a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_java_graphs_leave_the_arrays_readable(data, error, match):
    assert_refused(data, error, f"{match}.*only=")
    values = read(data, only=["features_0"]).features[0]
    assert values.tolist() == counting(*values.shape).tolist()


def test_metadata_at_the_limit_of_depth():
    item = None
    for _ in range(64):
        item = [item]
    found = read(with_metadata(2, java_array(1) * 64 + b"p" + handle(2)))
    assert list(found.metadata) == [item, item]
    mapped = mds.MultiDataSet([1], metadata=[json.loads('{"a":' * 64 + "1" + "}" * 64)])
    assert read(written(mapped)) == mapped


def test_an_empty_list_of_sources_replaces_nothing(tmp_path):
    mds.write_nd4j(ds := mds.MultiDataSet(counting(2, 3)), path := tmp_path / "a.bin")
    with pytest.raises(mds.SchemaError, match="the list of sources is empty"):
        mds.write_nd4j(mds.open([]), path)
    assert mds.read_nd4j(path) == ds
