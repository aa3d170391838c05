"""Every public call refuses a wrong argument by name."""

import io
import math
from operator import attrgetter

import numpy as np
import pytest

import mds
from tests.support import ROOT, speech
from tests.support.arguments import FRAMEWORKS, check_refused, public_parameters
from tests.support.media import audio_file, image_file, tar_of

DATA = speech()
ARRAYS = {"features": np.zeros((12, 2)), "labels": np.zeros(12)}
NORMALIZER = mds.Normalizer.fit(DATA, "audio")
GOOD = {
    "Feed": {"data": DATA, "batch_size": 2},
    "mds.Feed.load_state_dict": {"state": mds.Feed(DATA, 2).state_dict()},
    "set_epoch": {"epoch": 1},
    "Field": {"values": [0, 1]},
    "Limits": {},
    "split_steps": {"sizes": [0.5, 0.5]},
    "series": {"time": "id"},
    "rows_at": {"step": 0},
    "skip": {"steps": 1},
    "Cache": {"folder": "cache"},
    "MultiDataSet": ARRAYS,
    "Ragged": {"values": [1, 2], "offsets": [0, 2]},
    "Writer": {"path": "new.mds"},
    "append": {"batch": DATA},
    "batches": {"batch_size": 2},
    "column": {"name": "id"},
    "decode_audio": {"field": "audio"},
    "decode_images": {"field": "image"},
    "read_folder": {"folder": "media.tar", "out": "new.mds"},
    "read_webdataset": {"paths": "media.tar", "out": "new.mds"},
    "conform": {"like": DATA},
    "filter": {"fn": lambda batch: batch.labels["id"] > 0},
    "find": {"column": "id", "keys": [1]},
    "copy": {},
    "padded": {},
    "fingerprint": {},
    "to_arrow": {},
    "to_pandas": {},
    "fit": {"ds": DATA, "fields": "audio"},
    "folds": {"k": 2},
    "from_state": {"state": NORMALIZER.state_dict()},
    "join": {"other": mds.MultiDataSet(**ARRAYS)},
    "map": {"fn": lambda batch: batch, "out": "new.mds"},
    "packed": {"fields": "tokens", "length": 4},
    "rename": {"names": {"id": "number"}},
    "revert": {"ds": DATA},
    "set_attrs": {"attrs": {}},
    "sort": {"by": "id"},
    "stack": {"fields": "audio", "into": "x"},
    "stats": {"name": "audio"},
    "unique": {},
    "windows": {"fields": "audio", "size": 2},
    "diff": {"a": DATA, "b": DATA},
    "equals": {"other": DATA},
    "from_rows": {"rows": [[1], [2, 3]]},
    "from_table": {"table": {"x": [1]}, "out": "new.mds"},
    "load_state_dict": {"state": DATA.batches(2).state_dict()},
    "memory_footprint": {},
    "merge": {"sources": "set.mds", "out": "new.mds"},
    "pack": {"batch": DATA, "feature": "audio"},
    "read_arrays": {"path": "arrays.npz", "features": "x", "out": "new.mds"},
    "read_idx": {"images": "train-images-idx3-ubyte", "out": "new.mds"},
    "read_kaldi": {"path": "vectors.txt", "out": "new.mds"},
    "read_mnist": {"folder": ".", "out": "new.mds"},
    "read_nd4j": {"source": ROOT / "fixtures/nd4j/multi-masks.bin", "out": "new.mds"},
    "read_sequences": {"path": "words.txt", "out": "new.mds"},
    "read_table": {"paths": "rows.jsonl", "out": "new.mds"},
    "read_tokens": {"path": "words.txt", "dtype": "uint8", "out": "new.mds"},
    "read_vectors": {"paths": "vectors.txt", "out": "new.mds"},
    "recover": {"source": "set.mds", "out": "new.mds"},
    "replace": {},
    "reshard": {"sources": DATA, "folder": "new", "shards": 1},
    "sample": {"n": 1},
    "save": {"target": "new.mds"},
    "select": {"rows": [0]},
    "shuffle": {},
    "split": {"sizes": [6, 6]},
    "verify": {"source": "set.mds"},
    "write_nd4j": {"ds": mds.MultiDataSet(**ARRAYS), "target": "new.nd4j"},
    "write_parquet": {"ds": DATA, "target": "new.parquet"},
    "mds.load": {"sources": "set.mds"},
    "mds.open": {"sources": "set.mds"},
    "load": {},
    "mds.append": {"folder": "corpus", "data": DATA},
    "commit": {"folder": "corpus"},
    "versions": {"folder": "corpus"},
    "prune": {"folder": "corpus"},
    "save_view": {"target": "new.view"},
    "update": {"other": DATA, "on": "id"},
    "trim_classes": {},
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arguments")
    DATA.save(folder / "set.mds")
    DATA.commit(folder / "corpus")
    np.savez(folder / "arrays.npz", x=np.ones(3))
    (folder / "train-images-idx3-ubyte").write_bytes(b"\0\0\x08\x03" + b"\0\0\0\x01" * 3 + b"\x07")
    (folder / "train-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x01\x07")
    (folder / "vectors.txt").write_text("key [ 1.5 2 ]\n")
    tar_of({"a.png": image_file()}, str(folder / "media.tar"))
    (folder / "rows.jsonl").write_text('{"x": 1}')
    (folder / "words.txt").write_text("1\ttwo words\n")
    return folder


@pytest.mark.filterwarnings("ignore:.*never closed", "ignore:ND4J's format")
@pytest.mark.parametrize(
    ("name", "parameter"),
    [each for each in public_parameters() if not each[0].startswith(FRAMEWORKS)],
)
def test_a_wrong_argument_is_named(inputs, monkeypatch, name, parameter):
    monkeypatch.chdir(inputs)
    owner, _, member = name.rpartition(".")
    owners = {
        "mds.MultiDataSet": lambda: DATA,
        "mds.LazyDataSet": lambda: mds.open(DATA),
        "mds.Writer": lambda: mds.Writer("new.mds"),
        "mds.Feed": lambda: mds.Feed(DATA, 2),
        "mds.Normalizer": lambda: NORMALIZER,
        "Batches": lambda: DATA.batches(2),
    }
    if member.startswith("decode_"):
        owners[owner] = lambda: mds.from_table({"image": [image_file()], "audio": [audio_file()]})
    if member in ("series", "split_steps"):
        owners[owner] = lambda: mds.open(DATA, fields=["id", *["tokens"] * (member != "series")])
    if member == "save_view":
        owners[owner] = lambda: mds.open("set.mds")
    call = getattr(owners[owner](), member) if owner in owners else attrgetter(name[4:])(mds)
    check_refused(call, GOOD.get(name, GOOD.get(member)), name, parameter)


@pytest.mark.parametrize("kind", [int, np.int64, np.bool_])
def test_flags_take_0_and_1(kind):
    for flag in (False, True):
        given, plain = (DATA.batches(5, shuffle=f, pad=f, seed=0) for f in (kind(flag), flag))
        assert given.state_dict() == plain.state_dict()
        assert list(given) == list(plain)


def test_other_spellings_of_a_right_argument_still_work(tmp_path):
    DATA.save(bytes(path := tmp_path / "set.mds"))
    limits = mds.Limits(cache_bytes=1e6, examples=math.inf, load_bytes=np.int64(10**6))
    lazy = mds.open(iter([path]), fields=(name for name in DATA.labels), limits=limits)
    assert list(lazy.fields) == list(mds.open(path, fields=DATA.labels).fields) == ["id", "speaker"]
    assert len(lazy.sample(np.int32(3), seed=np.uint32(1))) == 3
    assert lazy.equals(lazy, atol=np.float32(0.5))


def test_a_wrong_container_is_not_shown():
    with pytest.raises(TypeError, match="storage_options must be a dict") as caught:
        DATA.save(io.BytesIO(), storage_options=[("secret", "hunter2")])
    assert "hunter2" not in str(caught.value)


def test_a_keyword_that_no_option_has_is_refused(tmp_path):
    with pytest.raises(
        TypeError, match=r"save\(\) got an unexpected keyword argument 'compresion'"
    ):
        mds.MultiDataSet([1]).save(tmp_path / "a.mds", compresion="zstd")
    assert not list(tmp_path.iterdir())
