"""Committing, appending, opening a version, and pruning."""

import json
import pickle
import shutil
from datetime import UTC, datetime, timedelta
from itertools import islice

import numpy as np
import pytest

import mds
from mds.storage.shards import history
from tests.support import ROOT, flip, ids, numbered, peak_bytes, speech
from tests.support.servers import web
from tests.support.shards import files, reshard, shard_paths

QUICK = {"sync": False}


@pytest.fixture
def corpus(tmp_path):
    """Version 1 has the ids 0 to 11, and version 2 also 12 to 17."""
    speech(12).commit(tmp_path / "corpus", message="First", **QUICK)
    mds.append(tmp_path / "corpus", speech(6, first=12), **QUICK)
    return tmp_path / "corpus"


BOTH = mds.merge([speech(12), speech(6, first=12)])


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_version_opens_by_its_number_or_its_name(corpus):
    first, second = mds.versions(corpus)
    assert [(each.number, each.rows, each.message) for each in (first, second)] == [
        (1, 12, "First"),
        (2, 18, None),
    ]
    assert datetime.now(UTC) - timedelta(minutes=5) < first.time <= second.time
    assert mds.open(corpus) == mds.load(corpus, version=second.version) == BOTH
    for version in (1, "1", first.version):
        assert mds.open(corpus, version=version) == speech(12)
        assert mds.open(corpus, version=version).version == first.version != second.version


@pytest.mark.parametrize(
    ("version", "words"),
    [
        (1, "1 was pruned; the folder has only 2"),
        (3, "does not exist"),
        (0, "does not exist"),
        ("a" * 16, "has no version"),
    ],
)
def test_a_version_that_is_not_there_is_named(corpus, version, words):
    mds.prune(corpus)
    with pytest.raises(mds.SchemaError, match=words):
        mds.open(corpus, version=version)


def test_only_one_shard_set_has_versions(corpus, path):
    speech().save(path)
    for call in (mds.versions, lambda name: mds.open(name, version=1)):
        for name in (path, corpus / "gone"):
            with pytest.raises(FileNotFoundError, match="only a shard set has versions"):
                call(name)
    for sources in ([corpus, corpus], mds.open(corpus)):
        with pytest.raises(mds.SchemaError, match="version is that of one folder"):
            mds.open(sources, version=1)
    with pytest.raises(FileExistsError, match="folder of its own"):
        mds.append(path, speech())
    with pytest.raises(FileNotFoundError):
        mds.prune(corpus / "gone")
    assert not (corpus / "gone").exists()


def test_the_name_of_a_set_follows_its_rows(corpus, tmp_path, path):
    speech().save(path)
    lazy, file = mds.open(corpus), mds.open(path)
    sets = [
        lazy,
        file,
        lazy.shuffle(0),
        lazy.shuffle(1),
        lazy.select([0]),
        lazy.rename({"id": "n"}),
    ]
    sets += [
        lazy.windows("audio", 2),
        lazy.join(
            file.rename({"id": "n"}).replace(features=None, labels={"speaker": None}),
            on=("id", "n"),
            missing="mask",
        ),
    ]
    assert len({each.version for each in sets} - {None}) == len(sets)
    assert [pickle.loads(pickle.dumps(each)).version for each in sets] == [s.version for s in sets]
    assert speech().version is lazy.replace(labels={"n": np.arange(18)}).version is None
    moved = shutil.copytree(corpus, tmp_path / "moved")
    assert mds.open(moved).shuffle(0).version == lazy.shuffle(0).version
    assert lazy.shuffle(0).commit(moved, **QUICK).version == lazy.shuffle(0).version


def test_a_shard_set_of_an_earlier_release_is_version_1(tmp_path):
    folder = shutil.copytree(ROOT / "fixtures/release_1_1/lazy/shards", tmp_path / "shards")
    old, (listed,), shards = mds.open(folder), mds.versions(folder), shard_paths(folder)
    before = [path.read_bytes() for path in shards]
    assert (listed.number, listed.version, listed.rows) == (1, old.version, len(old))
    assert mds.append(folder, old[:3], **QUICK) == mds.merge([old, old[:3]])
    assert mds.versions(folder)[0] == listed
    assert mds.open(folder, version=1) == old
    assert [path.read_bytes() for path in shards] == before


def test_format_1_2_is_written_only_for_a_history(shard_set):
    def version():
        return json.loads((shard_set / "mds-shards.json").read_bytes())["mds_shards"]

    reshard(shard_set, shard_set)
    mds.prune(shard_set)
    assert (version(), len(mds.versions(shard_set))) == ([1, 0], 1)
    mds.append(shard_set, speech(1), **QUICK)
    assert version() == [1, 2]


CHANGES = {
    "rows": lambda lazy: lazy.shuffle(0).select(slice(3, None)),
    "merge": lambda lazy: mds.open([lazy.select([3, 3]), lazy]),
    "rename": lambda lazy: lazy.rename({"audio": "sound", "id": "audio"}),
    "remove": lambda lazy: lazy.replace(labels=None, features_masks=None, metadata=None),
    "attrs": lambda lazy: lazy.replace(attrs={"rate": 8000}),
    "classes": lambda lazy: lazy.select(slice(1, None, 3)).trim_classes(),
    "update": lambda lazy: lazy.update(lazy.select([4]), on="utt"),
    "join": lambda lazy: lazy.join(
        mds.open(lazy.select([1, 2]), fields=["id", "audio"]).rename({"audio": "more"}),
        on="id",
        missing="mask",
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_what_the_folder_holds_is_referred_to(corpus, tmp_path, change):
    before, changed = shard_paths(corpus), change(mds.open(corpus))
    changed.save_view(tmp_path / "a.view", **QUICK)
    assert (
        changed.commit(corpus, **QUICK) == mds.open(tmp_path / "a.view") == change(mds.open(BOTH))
    )
    assert shard_paths(corpus) == before


def test_a_correction_writes_only_itself(tmp_path):
    audio = mds.Ragged(np.random.RandomState(0).rand(250_000), np.arange(0, 250_001, 250))
    data = mds.MultiDataSet({"audio": audio, "text": ["old"] * 1000, "id": np.arange(1000)})
    lazy, size = data.commit(tmp_path, **QUICK), len(stored_bytes(tmp_path))
    fixes = mds.MultiDataSet({"id": [5, 900, 17], "text": ["a", "b", "c"]})
    lazy = lazy.update(fixes, on="id").commit(tmp_path, **QUICK)
    assert len(stored_bytes(tmp_path)) - size < 4000
    lazy = lazy.replace(features_masks={"audio": np.arange(1000) % 2 == 0}).commit(
        tmp_path, **QUICK
    )
    assert len(stored_bytes(tmp_path)) - size < 8000
    assert lazy.features["text"][[900, 5, 6]].tolist() == ["b", "a", "old"]


def test_what_is_computed_is_written_out(corpus):
    lazy = mds.open(corpus)
    for view in (mds.Normalizer.fit(lazy, "audio")(lazy), lazy.windows("audio", 2)):
        assert view.commit(corpus.with_name(view.version), **QUICK) == view
    before = set(shard_paths(corpus))
    mds.Normalizer.fit(lazy, "audio")(lazy).commit(corpus, **QUICK)
    (new,) = set(shard_paths(corpus)) - before
    assert list(mds.open(new).schema) == ["audio"]


def test_the_manifest_grows_with_files_and_edits_alone(tmp_path):
    def manifest_bytes(appends, rows):
        folder = tmp_path / f"{appends}x{rows}"
        for n in range(appends):
            speaker = mds.Field(np.zeros(rows, int), classes=[f"speaker {n}"])
            data = mds.MultiDataSet({"id": np.arange(rows) + n * rows, "speaker": speaker})
            lazy = mds.append(folder, data, **QUICK)
        lazy.update(data[:1], on="id").commit(folder, **QUICK)
        return (folder / "mds-shards.json").stat().st_size

    few = manifest_bytes(10, 10)
    assert manifest_bytes(10, 10_000) < few + 100
    assert manifest_bytes(40, 10) < few + 30 * 100


def test_an_edit_of_a_huge_set_takes_no_memory_for_each_row(tmp_path):
    huge = mds.MultiDataSet(np.zeros((10**9, 0))).commit(tmp_path, **QUICK)
    with peak_bytes() as peak:
        rest = mds.open([huge.select(slice(5)), huge.select(slice(6, None))])
        rest.commit(tmp_path, **QUICK)
        lazy = mds.append(tmp_path, huge[:3], **QUICK)
        assert (len(lazy), len(lazy[[0, 10**9]])) == (10**9 + 2, 2)
        mds.prune(tmp_path, keep=3)
    assert peak() < 10**7


def test_a_large_commit_is_cut_into_files(tmp_path, monkeypatch):
    monkeypatch.setattr("mds.storage.shards.committing._FILE_BYTES", 300)
    calls = []
    assert numbered(100).commit(tmp_path, progress=lambda *call: calls.append(call)) == numbered(
        100
    )
    assert (len(shard_paths(tmp_path)), calls[-1]) == (3, (800, 800))


@pytest.mark.parametrize("begin", [reshard, lambda data, folder, **o: data.commit(folder, **o)])
def test_new_rows_get_the_compression_of_the_folder(tmp_path, begin):
    def newest_size():
        return max(shard_paths(tmp_path), key=lambda path: path.stat().st_mtime_ns).stat().st_size

    zeros = mds.MultiDataSet(np.zeros((30, 1000)))
    begin(zeros, tmp_path, compression="zstd")
    mds.append(tmp_path, zeros, **QUICK).select(slice(40)).commit(tmp_path, **QUICK)
    mds.prune(tmp_path)
    reshard(tmp_path, tmp_path, 1)
    assert len(stored_bytes(tmp_path)) < zeros.nbytes / 10
    mds.append(tmp_path, zeros, compression=None, **QUICK)
    assert newest_size() > zeros.nbytes


def test_a_commit_is_refused_if_the_folder_has_moved_on(corpus):
    lazy, loaded = mds.open(corpus), mds.load(corpus)
    lazy.select([0, 1]).save_view(corpus.parent / "part.view")
    mds.append(corpus, speech(1), **QUICK)
    before, view = files(corpus), mds.open(corpus.parent / "part.view")
    lazy.select([]).save_view(corpus.parent / "empty.view")
    deep = mds.open([speech(2), loaded[:1]]).select([0, 1])
    for _ in range(20):
        deep = mds.open([deep.select([0]), deep.select([1])])
    stale = [
        lazy,
        mds.open([speech(2), lazy]),
        lazy.windows("audio", 2),
        loaded,
        lazy[[1, 2]],
        loaded[1:].shuffle(0).padded().copy(),
        mds.open(lazy, fields="id").replace(metadata=None).replace(labels={"id": np.arange(18)}),
        loaded.replace(attrs={"a": 1}).rename({"id": "key"}).trim_classes(),
        mds.merge([speech(2), loaded]),
        mds.merge([speech(2), lazy], out=corpus.parent / "merged.mds"),
        lazy.map(lambda batch: {"n": np.ones(len(batch))}),
        lazy.map(lambda batch: {"n": np.ones(len(batch))}, out=corpus.parent / "mapped.mds"),
        loaded.replace(features={"more": mds.open(BOTH).labels["id"]}),
        mds.open([mds.open(corpus).select([0]), lazy]),
        mds.open(lazy, fields="id").join(mds.open(corpus, version=2), on="id"),
        speech(2).replace(labels=None).join(mds.open(lazy, fields="id").select([0, 1])),
        view,
        mds.open([lazy.select([]), speech(2)]),
        mds.open([mds.open([loaded[:0], speech(2)]), speech(1)]).rename({"id": "key"}),
        mds.open(corpus.parent / "empty.view"),
        deep,
    ]
    for data in [*stale, *pickle.loads(pickle.dumps(stale))]:
        with pytest.raises(mds.SourceChangedError, match=r"moved on to version 3.*open it again"):
            data.commit(corpus)
    with pytest.raises(mds.SourceChangedError, match="moved on"):
        reshard(lazy, corpus)
    assert files(corpus) == before
    assert len(mds.append(corpus, lazy.select([0]), **QUICK)) == 20
    assert mds.open(corpus, version=1).commit(corpus, **QUICK) == speech(12)
    assert mds.load(corpus)[:3].commit(corpus, **QUICK) == speech(12)[:3]
    assert loaded.commit(corpus.parent / "other", **QUICK) == BOTH


def test_where_and_when_a_folder_was_opened_is_no_part_of_a_version(corpus, tmp_path):
    def version(lazy):
        return mds.open([lazy, lazy]).rename({"id": "key"}).version

    before = version(mds.open(corpus))
    mds.append(corpus, speech(1), **QUICK)
    assert version(mds.open(shutil.copytree(corpus, tmp_path / "copy"), version=2)) == before
    merged = mds.merge(corpus, out=tmp_path / "merged.mds")
    assert merged.version == mds.open(tmp_path / "merged.mds").version


def test_old_values_may_go_into_the_newest_version_and_a_lost_folder_is_restored(corpus):
    fixes = mds.load(corpus, fields=["id", "audio"])[:2]
    mds.append(corpus, speech(1, first=18), **QUICK)
    fixed = pickle.loads(pickle.dumps(mds.open(corpus).update(fixes, on="id").replace(attrs=None)))
    assert len(loaded := fixed.commit(corpus).load()) == 19
    shutil.rmtree(corpus)
    assert loaded.commit(corpus, **QUICK) == loaded


@pytest.mark.parametrize("pad", ["other", "ann"])
def test_appends_go_on_after_trimming_has_moved_the_pad_class(tmp_path, pad):
    def rows(*names):
        classes = ["bo", "cy", "ann", "other"]
        codes = mds.Ragged.from_rows([[classes.index(name)] for name in names], np.uint8)
        return mds.MultiDataSet(mds.Field(codes, classes=classes, pad_value=classes.index(pad)))

    mds.append(tmp_path, rows("bo", "ann")).select([1]).trim_classes().commit(tmp_path, **QUICK)
    mds.prune(tmp_path)
    (field,) = mds.append(tmp_path, rows("cy", "ann")).load().fields.values()
    assert [field.classes[code] for code in field.values.values] == ["ann", "cy", "ann"]
    assert field.classes[field.pad_value] == {"other": "<pad>"}.get(pad, pad)


def test_a_set_of_noise_with_small_labels_still_tells_its_compression(tmp_path):
    noise = np.random.RandomState(0).randint(256, size=(500, 2000), dtype=np.uint8)
    labels = np.arange(500) % 3
    mds.reshard(mds.MultiDataSet(noise, labels), tmp_path, shards=1, compression="zstd", **QUICK)
    mds.append(tmp_path, mds.MultiDataSet(noise * 0, labels), **QUICK)
    assert len(stored_bytes(tmp_path)) < 1.1 * noise.nbytes


def test_a_commit_is_refused_if_a_plain_set_was_replaced(shard_set):
    lazy = mds.open(shard_set)
    reshard(speech(3), shard_set)
    with pytest.raises(mds.SourceChangedError, match="has been replaced"):
        lazy.select([1]).commit(shard_set)
    assert mds.open(shard_set) == speech(3)


def test_rows_that_do_not_fit_are_refused_before_they_are_written(corpus):
    before, wide = files(corpus), speech(2).replace(labels={"id": np.int8([1, 2])})
    for data, words in [
        (numbered(2), r"corpus has \['audio'.*data has \['id'\]"),
        (speech(2).replace(attrs={"rate": 8000}), r"attrs\['rate'\] is 16000 in .*corpus"),
        (wide, "promote=True"),
        ([], "empty list"),
    ]:
        with pytest.raises(mds.SchemaError, match=words):
            mds.append(corpus, data)
    with pytest.raises(mds.LimitError, match="keep longer notes in attrs"):
        mds.append(corpus, speech(1), message="x" * 10_001)
    assert files(corpus) == before
    lazy = mds.append(
        corpus, wide, promote=True, drop_attrs="rate", message="\0é\n" * 3333, **QUICK
    )
    assert (len(lazy), dict(lazy.attrs)) == (20, {})
    assert mds.versions(corpus)[-1].message == "\0é\n" * 3333


def test_an_append_hides_no_files_of_the_folder(tmp_path):
    speech().save(tmp_path / "parts/a.mds")
    with pytest.raises(mds.SchemaError, match=r"holds a\.mds.*commit the rows that are there"):
        mds.append(tmp_path / "parts", speech(1))
    mds.open(tmp_path / "parts").commit(tmp_path / "corpus", **QUICK)
    assert len(mds.append(tmp_path / "corpus", tmp_path / "parts", **QUICK)) == 24


def test_the_files_of_a_history_are_not_taken_for_sets(corpus):
    for pattern in (corpus / "*/*.mds", corpus.parent / "**/*.mds", shard_paths(corpus)[0].parent):
        with pytest.raises(mds.SchemaError, match=r"part of a history.*open the folder"):
            mds.open(pattern)
    assert mds.open(corpus.parent / "c*") == BOTH


def test_the_files_of_a_history_are_not_written_over(corpus):
    path = shard_paths(corpus)[0]
    for write in (speech(1).save, mds.open(corpus).save_view, lambda p: mds.Writer(p, "a")):
        with pytest.raises(mds.SchemaError, match=r"never change.*commit the changed set"):
            write(path)
    assert mds.load(corpus) == BOTH


def test_a_file_is_not_saved_under_the_name_of_a_remote_history(tmp_path):
    corpus = speech(3).commit(url := f"memory://{tmp_path.name}/corpus")
    for write in (speech(1).save, corpus.save_view):
        with pytest.raises(FileExistsError, match=r"is a shard set.*with commit"):
            write(url)
    assert len(mds.append(url, speech(1))) == 4


def test_reshard_compacts_a_history_as_a_new_version(corpus):
    name = mds.open(corpus).version
    assert reshard(corpus, corpus, 1) == BOTH
    assert reshard(corpus, corpus, 2, shuffle=True, seed=0) != BOTH
    assert [each.version == name for each in mds.versions(corpus)] == [False, True, True, False]
    assert mds.open(corpus, version=1) == speech(12)
    mds.prune(corpus, keep=2)
    assert len(shard_paths(corpus)) == 3


def test_readers_are_untouched_by_commits_and_told_of_a_prune(corpus):
    feed, unread = iter(mds.Feed(mds.open(corpus), 3, shuffle=False)), mds.open(corpus)
    seen = list(islice(feed, 2))
    dropped = mds.open(corpus).select(slice(1, 17)).commit(corpus, **QUICK)
    assert sum(ids([*seen, *feed]), []) == list(range(18))  # noqa: RUF017
    del feed
    mds.prune(corpus)
    with pytest.raises(mds.SourceChangedError, match=r"pruned after version 2.*that is left"):
        unread.load()
    with pytest.raises(mds.SourceChangedError, match="open it again, with version=3"):
        dropped.load()
    with pytest.raises(mds.SourceChangedError, match="pruned or replaced"):
        dropped.commit(corpus)
    assert mds.open(corpus, version=3) == BOTH[1:17]


# Feeds


def state_of(data, batches=2):
    feed = mds.Feed(data, 3, seed=1)
    taken = iter(feed)
    list(islice(taken, batches))
    return json.loads(json.dumps(feed.state_dict())), ids(taken)


@pytest.mark.parametrize("view", [lambda lazy: lazy, lambda lazy: lazy.select(slice(2, None))])
@pytest.mark.parametrize("change", ["append", "update"])
def test_a_state_resumes_on_its_version_and_names_it(tmp_path, change, view):
    for n in range(5):
        lazy = mds.append(tmp_path, speech(200, first=200 * n), **QUICK)
    state, rest = state_of(view(lazy))
    assert state["sources"][""]["version"] == view(lazy).version
    for n in range(50):
        fix = mds.MultiDataSet({"id": [333], "speaker": ["ann", "bo", "cy"][n % 3 :][:1]})
        if change == "append":
            lazy = mds.append(tmp_path, speech(1), **QUICK)
        else:
            lazy = lazy.update(fix, on="id").commit(tmp_path, **QUICK)
    with pytest.raises(mds.SchemaError, match=r"saved on version 5 .*not 55") as caught:
        mds.Feed(view(lazy), 3, seed=1).load_state_dict(state)
    line = str(caught.value).partition("start from ")[2].partition(";")[0]
    (feed := mds.Feed(view(eval(line)), 3, seed=1)).load_state_dict(state)
    assert ids(feed) == rest


def test_equal_rows_in_memory_resume_whichever_version_they_were_loaded_from(corpus):
    batches = iter(feed := mds.Feed(mds.load(corpus)[:10], 2))
    next(batches), next(batches)
    state, rest = feed.state_dict(), list(batches)
    mds.append(corpus, speech(1, first=18), **QUICK)
    (resumed := mds.Feed(mds.load(corpus)[:10], 2)).load_state_dict(state)
    assert list(resumed) == rest


def test_a_state_outlives_compacting_and_pruning(corpus):
    state, rest = state_of(mds.open(corpus).shuffle(0).select(slice(15)))
    reshard(corpus, corpus, 1)
    mds.prune(corpus)
    (feed := mds.Feed(mds.open(corpus).shuffle(0).select(slice(15)), 3, seed=1)).load_state_dict(
        state
    )
    assert ids(feed) == rest


def test_at_the_end_of_an_epoch_a_state_takes_the_appended_rows(corpus):
    list(feed := mds.Feed(mds.open(corpus), 3))
    grown = mds.Feed(mds.append(corpus, speech(3, first=18), **QUICK), 3)
    grown.load_state_dict(feed.state_dict())
    assert sorted(sum(ids(grown), [])) == list(range(21))  # noqa: RUF017


# Erasure


def test_after_a_prune_no_byte_of_a_dropped_row_is_left(tmp_path):
    def rows(*speakers):
        return mds.MultiDataSet(
            {
                "audio": mds.Ragged.from_rows(
                    [list(f"voice of {s}".encode()) for s in speakers], "u1"
                ),
                "text": [f"words of {s}" for s in speakers],
                "filler": np.zeros((len(speakers), 50_000)),  # So that there are spares.
            },
            {"speaker": mds.Field(np.arange(len(speakers)), classes=speakers)},
            metadata=[{"address": f"home of {s}"} for s in speakers],
        )

    def fail(done, total):
        raise KeyboardInterrupt

    reshard(rows("Annika", "Bertil", "Cecilia").replace(attrs={"contact": "Bertil"}), tmp_path, 1)
    lazy = mds.append(tmp_path, rows("Bertil", "Dagmar"), message="More of Bertil")
    lazy = lazy.update(
        mds.MultiDataSet({"speaker": ["Bertil"], "text": ["Bertil's"]}), on="speaker"
    )
    lazy = lazy.commit(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        mds.append(tmp_path, rows("Bertil"), progress=fail)
    kept = lazy.select(lazy.column("speaker") != "Bertil").commit(tmp_path)
    mds.prune(tmp_path)
    assert not [
        what
        for what in (b"voice", b"words", b"home")
        if b"%b of Bertil" % what in stored_bytes(tmp_path)
    ]
    kept = mds.open(tmp_path).trim_classes().replace(attrs=None).commit(tmp_path)
    assert b"Bertil" in stored_bytes(tmp_path)
    mds.prune(tmp_path)
    assert b"Bertil" not in stored_bytes(tmp_path)
    assert mds.open(tmp_path) == rows("Annika", "Cecilia", "Dagmar")
    assert [(each.number, each.version) for each in mds.versions(tmp_path)] == [(5, kept.version)]


def test_a_prune_rewrites_only_the_files_that_hold_something_unused(corpus):
    (first,) = (path for path in shard_paths(corpus) if len(mds.open(path)) == 12)
    before = set(shard_paths(corpus))
    mds.open(corpus).select(slice(17)).commit(corpus, **QUICK)
    (mine := corpus / "notes.txt").write_text("mine")
    mds.prune(corpus)
    assert before & set(shard_paths(corpus)) == {first}
    assert mine.exists()


def test_a_prune_names_a_shard_that_is_missing(corpus):
    (second,) = (path for path in shard_paths(corpus) if len(mds.load(path)) == 6)
    second.unlink()
    with pytest.raises(mds.CorruptFileError, match=f"{second.parent.name}.*this shard is missing"):
        mds.prune(corpus)
    assert mds.open(corpus, version=1) == speech(12)


def test_a_prune_is_refused_beside_a_file_that_it_cannot_erase_from(corpus):
    speech(3).save(corpus.parent / "may.mds")
    mds.open(corpus).select([0]).save_view(corpus.parent / "corpus/old")
    kept = mds.open(corpus).select([0]).trim_classes().commit(corpus, **QUICK)
    kept.save_view(corpus / "new.view")
    (corpus / "notes.view").write_text("These are not ours.")
    (corpus.parent / "may.mds").rename(corpus / ".may.mds")
    speech(3).save(corpus.parent / "may.zarr")
    (corpus.parent / "may.zarr").rename(corpus / "may.zarr")
    for left in ([".may.mds", "may.zarr", "old"], ["may.zarr", "old"], ["old"]):
        before = files(corpus)
        with pytest.raises(mds.MdsError, match=rf"holds {', '.join(left)}, from.*move them"):
            mds.prune(corpus)
        assert files(corpus) == before
        (corpus / left[0]).rename(corpus.parent / left[0])
    mds.prune(corpus)
    assert len(mds.versions(corpus)) == 1


@pytest.mark.parametrize("root", ["{}", "memory://{}"])
def test_a_prune_looks_for_views_and_sets_in_subfolders(root, tmp_path):
    folder = root.format(tmp_path.as_posix()) + "/corpus [1]"
    corpus = speech(12).commit(folder, **QUICK)
    corpus.select([0]).save_view(f"{folder}/splits/may/test.view")
    corpus.select([0]).trim_classes().commit(folder, **QUICK)
    with pytest.raises(mds.MdsError, match=r"holds splits.may.test\.view, from"):
        mds.prune(folder)
    mds.open(folder).save_view(f"{folder}/splits/may/test.view")
    mds.prune(folder)
    assert len(mds.versions(folder)) == 1
    speech(1).save(f"{folder}/old/copy", format="zarr", **QUICK)
    with pytest.raises(mds.MdsError, match=r"holds old.copy."):
        mds.prune(folder)


@pytest.mark.parametrize("is_padded", [False, True])
def test_the_name_of_the_pad_class_is_erased_too(tmp_path, is_padded):
    codes = mds.Ragged.from_rows([[0, 0], [1]], np.uint8)
    data = mds.MultiDataSet({"who": mds.Field(codes, pad_value=0, classes=["Alice", "Bo"])})
    corpus = (data.padded() if is_padded else data).commit(tmp_path, **QUICK)
    corpus.select([1]).trim_classes().commit(tmp_path, **QUICK)
    mds.prune(tmp_path)
    assert b"Alice" not in stored_bytes(tmp_path)
    who = mds.load(tmp_path).padded().fields["who"]
    assert (who.classes, who.values.tolist()) == (("<pad>", "Bo"), [[1, 0][: 1 + is_padded]])


def test_a_prune_of_a_plain_set_deletes_what_a_killed_job_left(shard_set):
    before = files(shard_set)
    speech().save(shard_set / f"mds-shards-{0:016x}/00000.mds")
    mds.prune(shard_set)
    assert files(shard_set) == before


# Damage


def manifest(corpus, number):
    return corpus / "mds-versions" / f"{number:08}.json"


@pytest.mark.parametrize(
    "harm", [lambda p: flip(p, 70), lambda p: flip(p, 500), lambda p: p.unlink()]
)
def test_a_damaged_manifest_costs_that_version_only(corpus, harm):
    mds.append(corpus, speech(1), **QUICK)
    harm(manifest(corpus, 2))
    for read in (lambda: mds.open(corpus, version=2), lambda: mds.verify(corpus)):
        with pytest.raises(mds.CorruptFileError, match=r"00000002\.json.*version=1"):
            read()
    assert (len(mds.open(corpus, version=1)), len(mds.open(corpus))) == (12, 19)
    assert {1, 3} <= {each.number for each in mds.versions(corpus)}
    with pytest.raises(mds.CorruptFileError, match="nothing was pruned"):
        mds.prune(corpus, keep=2)
    mds.prune(corpus)
    mds.verify(corpus)


@pytest.mark.parametrize("which", ["copy", "newest"])
def test_the_newest_manifest_is_there_twice(corpus, which, tmp_path):
    paths = [corpus / "mds-shards.json", manifest(corpus, 2)]
    damaged, whole = paths if which == "copy" else paths[::-1]
    flip(damaged, 500)
    assert mds.open(corpus) == mds.open(corpus, version=2) == BOTH
    assert not mds.recover(corpus, tmp_path / "out.mds").lost
    with pytest.raises(mds.CorruptFileError, match=f"copy .*{whole.name} over it"):
        mds.verify(corpus)
    shutil.copy(whole, damaged)
    mds.verify(corpus)


def test_a_lost_copy_is_named_and_made_again(corpus):
    (corpus / "mds-shards.json").unlink()
    with pytest.raises(mds.CorruptFileError, match=r"only a copy; copy .*00000002\.json"):
        mds.open(corpus)
    assert len(mds.append(corpus, speech(1), **QUICK)) == len(mds.open(corpus)) == 19


def test_a_history_goes_on_past_a_newest_version_that_is_lost(corpus, tmp_path):
    for path in (corpus / "mds-shards.json", manifest(corpus, 2)):
        flip(path, 500)
    for use in (mds.open, lambda folder: mds.append(folder, speech(1))):
        with pytest.raises(mds.CorruptFileError, match="opens with version=1, and committing"):
            use(corpus)
    report = mds.recover(corpus, tmp_path / "out.mds")
    assert (report.saved, report.tail_unknown) == (12, True)
    mds.open(corpus, version=1).commit(corpus, **QUICK)
    assert len(mds.append(corpus, speech(1), **QUICK)) == 13


def test_an_old_copy_hides_no_version_even_past_a_gap(corpus):
    for _ in range(2):
        mds.append(corpus, speech(1), **QUICK)
    copy = manifest(corpus, 1).read_bytes()
    manifest(corpus, 2).unlink()
    for _ in range(2):
        (corpus / "mds-shards.json").write_bytes(copy)
        assert mds.versions(corpus)[-1].number == 4
        assert len(mds.open(corpus)) == 20
        mds.prune(corpus)
    (corpus / "mds-shards.json").write_bytes(copy)
    assert len(mds.append(corpus, speech(1), **QUICK)) == 21
    assert [each.number for each in mds.versions(corpus)] == [4, 5]


def test_a_plain_manifest_does_not_take_over_a_history(corpus, shard_set):
    shutil.copytree(shard_set, corpus, dirs_exist_ok=True)
    with pytest.raises(mds.CorruptFileError, match=r"holds a history, but .* another set"):
        mds.append(corpus, speech(1))


def test_verify_reads_old_versions_and_recover_only_what_the_newest_needs(tmp_path, tiny_blocks):
    folder, texts = tmp_path / "corpus", np.array([b"%024d" % n for n in range(8)])
    data = mds.MultiDataSet({"id": np.arange(8), "text": texts})
    fix = mds.MultiDataSet({"id": [1], "text": np.array([b"x" * 24])})
    lazy = data.commit(folder, **QUICK)
    (shard,) = shard_paths(folder)
    lazy = lazy.update(fix, on="id").select([7, 1, 5, 0]).commit(folder, **QUICK)
    expected = lazy.load()
    for row in (1, 2, 5):
        flip(shard, shard.read_bytes().index(texts[row]))
    with pytest.raises(mds.CorruptFileError, match="rows 1-2, 5"):
        mds.verify(folder)
    assert mds.recover(folder, tmp_path / "out.mds").lost == (range(2, 3),)
    assert mds.load(tmp_path / "out.mds") == expected[[0, 1, 3]]
    with pytest.raises(mds.CorruptFileError):
        mds.prune(folder)
    mds.open(folder).select([0, 1, 3]).commit(folder, **QUICK)
    mds.prune(folder)
    mds.verify(folder)


# Web servers


@pytest.mark.parametrize("for_missing", [404, 403, "home"])
def test_a_static_web_server_serves_every_version(corpus, for_missing):
    pytest.importorskip("aiohttp")
    mds.append(corpus, speech(1), **QUICK)
    shutil.copy(manifest(corpus, 1), corpus / "mds-shards.json")
    mds.open(corpus).select([2]).save_view(corpus.parent / "a view/#1.view", **QUICK)
    with web.server(corpus.parent) as server:
        server.for_missing, server.for_folder, url = for_missing, 403, f"{server.url}/corpus"
        assert mds.versions(url) == mds.versions(corpus)
        for version in (None, 1, mds.versions(url)[1].version):
            assert mds.load(url, version=version) == mds.open(corpus, version=version)
        assert mds.load(f"{server.url}/a%20view/%231.view") == speech(12)[2]
        mds.verify(url)
        with pytest.raises(mds.SchemaError, match="only reads"):
            mds.append(url, speech(1))


def test_opening_a_version_reads_one_manifest(corpus, monkeypatch):
    decoded, real = [], history.decode_manifest
    for _ in range(5):
        mds.append(corpus, speech(1), **QUICK)
    monkeypatch.setattr(
        "mds.storage.shards.history.decode_manifest", lambda *a: decoded.append(1) or real(*a)
    )
    for version in (None, 7, 3):
        mds.open(corpus, version=version)
    mds.versions(corpus)
    assert len(decoded) == 3
