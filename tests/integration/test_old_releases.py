"""Releases 1.0 and 1.1, from git: their files open here, and they say "upgrade" to new ones."""

import json
import shutil
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

import mds
from tests.support import ROOT
from tests.support.shards import files

COMMITS = {"1.0": "2a53dfc", "1.1": "f8c6d28"}


@pytest.fixture(scope="module", params=COMMITS)
def release(request, tmp_path_factory):
    """Runs code under an old release, and returns what it prints."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", COMMITS[request.param], "mds"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)

    def run(code, path):
        prelude = f"import mds, sys; assert mds.__file__.startswith({str(folder)!r})\n"
        command = [sys.executable, "-c", f"{prelude}path = sys.argv[1]\n{code}", path]
        return subprocess.check_output(command, cwd=folder, text=True).strip()

    return run


def test_what_it_writes_opens_here(release, tmp_path):
    code = """
import numpy as np
tokens = mds.Ragged.from_rows([np.arange(n % 9) for n in range(1050)])
data = mds.MultiDataSet([np.random.rand(1050, 150), tokens], metadata=list(range(1050)))
data.save(f"{path}/set.mds")
data.save(f"{path}/set.zarr", compression="lz4")
mds.reshard(data, f"{path}/shards", shards=2, compression="zstd")
for rows in (data[:1000], data[1000:]):
    with mds.Writer(f"{path}/appended.mds", "a") as writer:
        writer.append(rows)
print(data.fingerprint())
"""
    fingerprint = release(code, tmp_path)
    for name in ("set.mds", "set.zarr", "shards", "appended.mds"):
        mds.verify(tmp_path / name)
        assert mds.load(tmp_path / name).fingerprint() == fingerprint


REFUSED = """
def append(path):
    mds.Writer(path, "a")
for use in (mds.open, mds.verify, *[append] * path.endswith(".mds")):
    try:
        use(path)
    except mds.UnsupportedVersionError as error:
        assert "upgrade" in str(error)
    else:
        print(use.__name__, "took it")
"""


@pytest.mark.parametrize("release", ["1.0"], indirect=True)
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("fixtures/v1_1/*.[mz]*[sr]")), ids=lambda path: path.name
)
def test_it_says_upgrade_for_what_is_new(release, tmp_path, path):
    assert (
        release(
            REFUSED,
            (shutil.copy if path.is_file() else shutil.copytree)(path, tmp_path / path.name),
        )
        == ""
    )
    if path.stem != "itemless-parts":  # Saved anew, that one needs nothing new.
        mds.reshard(path, tmp_path / "shards", shards=2)
        assert release(REFUSED, tmp_path / "shards") == ""


def test_it_says_upgrade_to_a_history_and_a_view_and_changes_nothing(release, tmp_path):
    code = """
corpus = f"{path}/corpus"
uses = [
    lambda: mds.open(corpus),
    lambda: mds.open(f"{corpus}/*/*.mds"),
    lambda: mds.reshard(mds.MultiDataSet([1]), corpus, shards=1),
    lambda: mds.open(f"{path}/test.view"),
    lambda: mds.Writer(f"{path}/test.view", "a"),
]
if mds.__version__ >= "1.1":  # 1.0 recovers no shard set.
    uses.append(lambda: mds.recover(corpus, f"{path}/out.mds"))
for number, use in enumerate(uses):
    try:
        use()
        print(number, "took it")
    except mds.UnsupportedVersionError as error:
        assert "upgrade" in str(error)
"""
    make = """
import numpy as np
mds.reshard(mds.MultiDataSet(np.ones((99, 9999))), f"{path}/corpus", shards=2)
"""
    release(make, tmp_path)
    corpus = mds.append(tmp_path / "corpus", mds.open(tmp_path / "corpus")[:1])
    corpus.select([0]).save_view(tmp_path / "test.view")
    before = files(tmp_path)
    assert release(code, tmp_path) == ""
    assert files(tmp_path) == before
    assert [each.rows for each in mds.versions(tmp_path / "corpus")] == [99, 100]


@pytest.mark.parametrize("release", ["1.1"], indirect=True)
@pytest.mark.parametrize("steps", [7, 50])
@pytest.mark.parametrize("plan", [{"batch_size": 4}, {"max_tokens": {"x": 30}}], ids=str)
def test_a_block_shuffled_mix_of_1_1_uses_up_each_set_in_turn(release, tmp_path, plan, steps):
    code = f"""
import json
import numpy as np
def numbered(*ends):
    rows = mds.Ragged.from_rows([[n] * (1 + n % 5) for n in range(*ends)])
    return mds.MultiDataSet({{"x": rows, "wide": np.zeros((len(rows), 600_000), np.int8)}})
sets, weights = {{"a": numbered(150), "b": numbered(150, 200)}}, {{"a": 2, "b": 3}}
feed = mds.Feed(sets, **{plan}, weights=weights, shuffle="blocks")
firsts = lambda batches: [row for batch in batches for row in batch.features["x"][:, 0].tolist()]
"""
    run = f"""
from itertools import islice
rows = firsts(islice(batches := iter(feed), {steps}))
print(json.dumps([rows, feed.state_dict(), firsts(batches)]))
"""
    rows, state, rest = json.loads(release(code + run, tmp_path))
    exec(code, here := {"mds": mds})
    feed, firsts = here["feed"], here["firsts"]
    for number in range(12):  # By way of our own states, in the middle and at the end of epochs.
        feed.load_state_dict(json.loads(json.dumps(state)))
        rows += firsts(feed if number % 2 else islice(feed, 3))
        state = feed.state_dict()
        if number % 2:
            counts = np.bincount(rows, minlength=200)
            assert np.ptp(counts[:150]) <= 1
            assert np.ptp(counts[150:]) <= 1
        if number == 1 and rest:
            assert rows[-len(rest) :] == rest


@pytest.mark.parametrize("release", ["1.1"], indirect=True)
def test_a_state_of_1_1_on_many_packed_rows_names_the_call_that_gives_them(release, tmp_path):
    lengths = np.random.RandomState(0).randint(1, 500, 9000)
    tokens = mds.Ragged(np.arange(9000, dtype=np.int16).repeat(lengths), np.cumsum([0, *lengths]))
    mds.MultiDataSet({"x": tokens}).save(tmp_path / "set.mds")
    code = """
import json
batches = iter(feed := mds.Feed(mds.open(f"{path}/set.mds").packed("x", 512), 4))
next(batches), next(batches)
print(json.dumps([feed.state_dict(), next(batches).fingerprint()]))
"""
    state, expected = json.loads(release(code, tmp_path))
    for read, strict in [(mds.open, True), (mds.load, False)]:
        data = read(tmp_path / "set.mds")
        with pytest.raises(mds.SchemaError, match=r"strip_steps=None.* in memory.*strict=False"):
            mds.Feed(data.packed("x", 512), 4).load_state_dict(state)
        feed = mds.Feed(data.packed("x", 512, strip_steps=None), 4)
        feed.load_state_dict(state, strict)
        assert next(iter(feed)).fingerprint() == expected


@pytest.mark.parametrize("release", ["1.0"], indirect=True)
def test_it_reads_packed_rows_that_are_stored_narrowly(release, tmp_path):
    packed = mds.from_table({"x": [[1, 2, 3], [4]]}).packed("x", 300)
    packed.save(tmp_path / "set.mds")
    assert (
        release("print(mds.load(path).fingerprint())", tmp_path / "set.mds") == packed.fingerprint()
    )
