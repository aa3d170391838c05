"""The merge rules, case by case. test_properties.py checks them at random."""

import itertools
import os

import numpy as np
import pytest

import mds
from mds import Field, MultiDataSet, Ragged, SchemaError
from tests.support import posix_only, speech


def ones(*shape, dtype=np.float32, mask=None, **options):
    """One example of this shape. `mask` is an array, or the shape of one of all True."""
    mask = np.ones((1, *mask), bool) if isinstance(mask, tuple) else mask
    return MultiDataSet({"x": Field(np.ones((1, *shape), dtype), mask=mask, **options)})


@pytest.fixture(params=["path", "url"])
def root(request, tmp_path):
    return (
        tmp_path if request.param == "path" else f"memory://{tmp_path.name}-{os.urandom(4).hex()}"
    )


@pytest.fixture(params=["memory", "files", "out"])
def merge(request, tmp_path):
    def merged(sets, **options):
        if request.param == "memory":
            return mds.merge(sets, **options)
        for number, dataset in enumerate(sets):
            dataset.save(tmp_path / f"{number}.mds", sync=False)
        if request.param == "files":
            return mds.load(tmp_path, **options)
        return mds.merge(tmp_path, out=tmp_path / "out/all.mds", sync=False, **options).load()

    return merged


def test_masks_stay_on_their_own_rows_after_an_unmasked_input(merge):
    merged = merge([ones(3), ones(3, mask=np.array([[0, 1, 0]]))])
    assert merged.features_masks["x"].tolist() == [[1, 1, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    ("sets", "shape"),
    [
        ([ones(3, 2, time_axis=1), ones(3, 2)], None),
        ([ones(3, 2, time_axis=1), ones(4, 2)], (4,)),
        ([ones(2, 3, time_axis=2), ones(2, 4, mask=())], (4,)),
        ([ones(3, mask=(1,)), ones(3)], (1,)),
        ([ones(3, mask=(1,)), ones(3, mask=())], ()),
        ([ones(3, mask=(1,)), ones(3, mask=(3,))], (3,)),
        ([ones(3, 4, 5), ones(3, 4, 5, mask=(1, 4, 1))], (1, 4, 1)),
        ([ones(3, 4, 5, mask=(1,)), ones(3, 4, 5)], (1,)),
        ([ones(3, 4, 5, mask=(1, 1, 5)), ones(3, 4, 5, mask=(1, 4, 1))], (1, 4, 5)),
        ([ones(3, 2, mask=(3, 1), time_axis=1), ones(4, 2)], (4, 1)),
        ([ones(3, 2, mask=(1, 2), time_axis=1), ones(4, 2)], (4, 2)),
        ([ones(3, 2, mask=(3,), time_axis=1), ones(3, 2, mask=(1, 2))], (3, 2)),
    ],
)
def test_the_merged_mask_is_the_smallest_that_holds_all(merge, sets, shape):
    mask = merge(sets).features_masks["x"]
    assert (None if mask is None else mask.shape[1:]) == shape


def test_padding_is_at_the_end_and_weights_survive(merge):
    weighted = ones(1, 2, dtype=np.int8, mask=np.array([0.5], np.float16), pad_value=7)
    field = merge([weighted, ones(1, 3, dtype=np.int8, pad_value=7)], time_axis=2).fields["x"]
    assert field.values.tolist() == [[[1, 1, 7]], [[1, 1, 1]]]
    assert (field.mask.dtype, field.mask.tolist()) == (np.float16, [[0.5, 0.5, 0], [1, 1, 1]])


def test_empty_sets_are_skipped_wherever_they_stand(merge):
    other = MultiDataSet({"y": np.zeros(0, np.int8)}, attrs={"rate": 1})
    assert merge([MultiDataSet(), other, speech(), other]) == speech()


def test_only_empty_sets(merge):
    assert merge([speech()[:0], MultiDataSet()]) == speech()[:0]
    assert mds.merge([]) == MultiDataSet()


def test_types_widen_only_when_asked_but_text_always(merge):
    sets = [
        MultiDataSet([np.array([1], "i1"), np.array(["a"])]),
        MultiDataSet([np.array([300], "i2"), np.array(["bcd"])]),
    ]
    merged = merge(sets, promote=True)
    assert [values.tolist() for values in merged.features.values()] == [[1, 300], ["a", "bcd"]]
    assert merged.features[1].dtype == "U3"


def test_classes_are_united_and_codes_rewritten(merge):
    def tagged(rows, classes):
        return MultiDataSet(Field(Ragged.from_rows(rows), classes=classes))

    field = merge([tagged([[1, 0]], ["a", "b"]), tagged([[0, -1], [1]], ["c", "a"])]).fields[0]
    assert (field.classes, field.values.values.tolist()) == (("a", "b", "c"), [1, 0, 2, -1, 0])


def test_metadata_is_joined_and_attrs_that_disagree_are_dropped_only_on_request(merge):
    sets = [
        MultiDataSet([1], attrs={"same": 1, "rank": 0}),
        MultiDataSet([2], metadata=["m"], attrs={"same": 1, "rank": 1, "own": 2}),
        MultiDataSet([3], attrs={"rank": 0}),
    ]
    with pytest.raises(SchemaError, match=r"attrs\['rank'\] is 0 in .*0.*, but 1 in .*drop_attrs"):
        merge(sets)
    assert merge(sets, drop_attrs=["rank", "own"]).attrs == {"same": 1}
    merged = merge(sets, drop_attrs=True)
    assert (merged.metadata, merged.attrs) == ([None, "m", None], {"same": 1, "own": 2})


def codes(dtype, classes, steps=1, **options):
    return ones(steps, dtype=dtype, classes=classes, time_axis=1, **options)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (ones(3, 40), ones(3, 39), r"\[N, 3, 40\] in .*, but float32 \[N, 3, 39\].*time_axis="),
        (ones(3, 40, time_axis=1), ones(4, 39), "only time_axis=1 is padded"),
        (ones(3, time_axis=1), ones(3, 1), "the shape"),
        (ones(3, 3, time_axis=1), ones(3, 3, time_axis=2), "time_axis is 1 in .*, but 2"),
        (ones(3), ones(3, dtype=np.float64), "float32 in .*, but float64.*promote=True"),
        (ones(3), ones(3, dtype=np.int32), r"conform\(mds.open\(other, fields='\w+'\)\)$"),
        (ones(mask=np.ones(1)), ones(mask=np.ones(1, np.uint8)), "mask's dtype"),
        (ones(3), ones(3, pad_value=1), "pad_value is 0.0 in .*, but 1.0"),
        (ones(3), MultiDataSet(labels={"x": np.ones((1, 3), np.float32)}), "role"),
        (ones(3), MultiDataSet({"y": [1]}), "not in every input"),
        (ones(3), MultiDataSet({"x": Ragged.from_rows([[1]])}), "dense in .*, but ragged"),
        (codes("i1", [*"ab"]), ones(1, dtype="i1"), "classes is present"),
        (codes("i1", range(100)), codes("i1", range(100, 200)), "200 classes.*int8"),
        (codes("u1", [*"ab"]), codes("u1", [*"ab"], steps=2), "uint8 cannot hold"),
        (codes("u1", [*"ab"], pad_value=2), codes("u1", [*"cd"], pad_value=2), "would mean 'c'"),
    ],
)
def test_a_mismatch_names_the_field_and_both_values(merge, a, b, words):
    with pytest.raises(SchemaError, match=f"field 'x'.*{words}"):
        merge([a, b])


def test_a_mismatch_names_the_input_and_comes_before_any_writing(tmp_path):
    with pytest.raises(SchemaError, match=r"input 1, but .* in input 3"):
        mds.merge([MultiDataSet(), ones(3), ones(3), ones(4)])
    ones(4).save(tmp_path / "odd.mds")
    with pytest.raises(SchemaError, match=r"odd\.mds"):
        mds.merge([ones(3), tmp_path / "odd.mds"], out=tmp_path / "new" / "all.mds")
    assert not (tmp_path / "new").exists()


def test_folders_and_globs(tmp_path):
    folder = tmp_path / "run [1]"
    for number, name in enumerate(["s2.mds", "s10.zarr", "s11.MDS"]):
        MultiDataSet([number]).save(folder / name)
    for name in ("notes.txt", "._s2.mds", ".s3.mds.1f2e.tmp"):
        (folder / name).write_text("not data")
    assert mds.merge(folder / "s*").features[0].tolist() == [0, 1, 2]
    assert mds.merge(folder).features[0].tolist() == [0, 1, 2]
    (tmp_path / "empty").mkdir()
    for nothing in (folder / "x*.mds", folder / "x.mds", folder / "x.zarr", tmp_path / "empty"):
        with pytest.raises(FileNotFoundError) as caught:
            mds.merge(nothing)
        assert caught.value.filename == str(nothing)


def test_blocks_are_copied_undecoded_where_the_codec_matches(tmp_path, monkeypatch):
    sets = [MultiDataSet(np.zeros((500, steps, 4)), time_axis=1) for steps in (3, 5)]
    for number, dataset in enumerate(sets):
        dataset.save(tmp_path / f"{number}.mds", compression="zstd")
    with monkeypatch.context() as patch:
        patch.delattr("mds.storage.layout.codecs.encode")
        patch.delattr("mds.storage.layout.codecs._fill")
        merged = mds.merge(tmp_path, out=tmp_path / "out/all.mds", compression="zstd")
    assert merged == mds.merge(sets)


@pytest.mark.parametrize("pattern", ["**", "**/*", "**/*.*", "*/*", "*"])
def test_a_recursive_glob_reads_each_shard_once(tmp_path, pattern):
    for number, name in enumerate(["a/1.mds", "a/2.zarr", "b/3.mds"]):
        MultiDataSet([number]).save(tmp_path / name, sync=False)
    assert mds.merge(tmp_path / pattern).features[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("pattern", ["g/**/*.mds", "g/**", "g/**/*", "g/**/**/*.mds"])
@posix_only("links")
def test_a_pattern_follows_links_but_no_loop(tmp_path, pattern):
    for number, name in enumerate(["g/a.mds", "g/sub/b.mds", "far/c.mds", "outside.mds"]):
        MultiDataSet([number]).save(tmp_path / name)
    links = {"g/loop": ".", "g/up": "..", "g/sub/back": "..", "g/z": "../far", "far/home": "../g"}
    links |= {"g/sub/to far": "../z", "far/to sub": "../g/sub"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    assert sorted(mds.load(tmp_path / pattern).features[0]) == [0, 1, 2]
    assert len(mds.open(tmp_path / "g/*/outside.mds")) == 1  # Only `**` can loop.


def test_brackets_are_a_pattern_only_as_a_range_or_beside_a_wildcard(root):
    for name in ("a1.mds", "a2.mds", "run1/x.mds", "kept[1]/x.mds"):
        MultiDataSet([0]).save(f"{root}/{name}")
    for name in ("a[1].mds", "a[v2].mds", "a[12].mds", "run[1]/x.mds", "run[1]/*.mds"):
        with pytest.raises(FileNotFoundError, match="a pattern only as a range"):
            mds.open(f"{root}/{name}")
    patterns = ("a[1-2].mds", "a[12]*", "kept[1]/*.mds", "kept[[]1]/x.mds", "*[[]1]/x.mds")
    assert [len(mds.open(f"{root}/{each}")) for each in patterns] == [2, 2, 1, 1, 1]


@pytest.mark.parametrize(
    ("sources", "out"),
    [
        ("s", "s/0.mds"),
        ("s", "s/all.zarr"),
        ("s/*.mds", "s/0.mds"),
        ("s/[0-9].mds", "s/7.mds"),
        ("**/*.mds", "new/deeper/all.mds"),
        ("*", "new/all.mds"),
    ],
)
@pytest.mark.parametrize(
    "write",
    [
        lambda sources, out: mds.merge(sources, out=out),
        lambda sources, out: mds.open(sources).shuffle(0).save(out),
        lambda sources, out: mds.open(sources).map(lambda batch: 1 // 0, out=out),
    ],
)
def test_an_output_that_would_be_a_source_is_refused(root, sources, out, write):
    for number in range(2):
        MultiDataSet([number]).save(f"{root}/s/{number}.mds")
    with pytest.raises(SchemaError, match="or would become, one of the sources"):
        write(f"{root}/{sources}", f"{root}/{out}")
    assert mds.load(f"{root}/**/*.mds") == mds.load(f"{root}/s") == MultiDataSet([0, 1])


def test_an_output_beside_the_matches_or_named_outright_is_written(root):
    names = [f"{root}/s/{number}.mds" for number in range(2)]
    for number, name in enumerate(names):
        MultiDataSet([number]).save(name)
    for sources, out in [("s", "s/inner/all.mds"), ("s/?.mds", "s/all.mds"), ("s/?.mds", "0.mds")]:
        assert mds.merge(f"{root}/{sources}", out=f"{root}/{out}") == MultiDataSet([0, 1])
    assert mds.merge(names, out=names[0]) == MultiDataSet([0, 1])


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("steps", [(3, 0), (0, 3), (3, 0, 2), (0, 0)])
def test_rows_of_zero_steps_read(tmp_path, tiny_blocks, steps, compression):
    for forms in itertools.product(range(3), repeat=len(steps)):
        parts = []
        for number, (length, form) in enumerate(zip(steps, forms, strict=True)):
            mask = [None, np.ones(4, bool), np.ones((4, length), bool)][form]
            parts.append(MultiDataSet(Field(np.ones((4, length, 1)), mask=mask, time_axis=1)))
            parts[-1].save(tmp_path / f"in/{number}.mds", compression=compression, sync=False)
        lazy = mds.merge(
            tmp_path / "in", out=tmp_path / "a.mds", compression=compression, sync=False
        )
        for rows in ([-1], [0], [len(lazy) - 1, 5, 2]):
            assert lazy[rows] == mds.merge(parts)[rows]
