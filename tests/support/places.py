"""One suite of storage behaviour. A subclass gives it a fixture `place`."""

import os
import pickle
import shutil
import warnings

import numpy as np
import pytest

import mds
from tests.support import speech

FORMS = ["set.mds", "set.zarr", "shards"]
WIDE = mds.MultiDataSet(np.random.RandomState(0).rand(20, 8192))  # A row is a block.


class Place:
    """A folder that `mds` reads at `url`.

    If it cannot write there, it writes to the path `folder`, and `publish` shows the result.
    """

    def __init__(self, url, options=None, *, folder=None, publish=None, has_globs=True):
        self._url, self.options = url, {"storage_options": options}
        self.folder, self._publish, self.has_globs = folder, publish or (lambda: None), has_globs

    def url(self, name):
        return self._url.replace("{}", name)

    def write(self, data, name, **options):
        target = self.folder / name if self.folder else self.url(name)
        options |= {"sync": False} if self.folder else self.options
        if "." in name.rpartition("/")[2]:
            data.save(target, **options)
        else:
            mds.reshard(data, target, shards=3, **options)
        self._publish()
        return self.url(name)

    def open(self, name):
        return mds.open(self.url(name), **self.options)


def zipped(folder):
    def publish():
        os.replace(shutil.make_archive(f"{folder}.new", "zip", folder), f"{folder}.zip")

    return Place(f"zip://{{}}::file://{folder}.zip", folder=folder, publish=publish)


@pytest.mark.parametrize("form", FORMS)
class Behaviour:
    @pytest.mark.parametrize("compression", [None, "zstd"])
    def test_a_set_reads_verifies_and_pickles(self, place, form, compression):
        url = place.write(data := speech(50), f"new/folder/{form}", compression=compression)
        assert mds.load(url, **place.options) == data
        mds.verify(url, **place.options)
        view = pickle.loads(pickle.dumps(mds.open(url, **place.options).shuffle(1)))
        assert list(view.batches(16)) == list(data.shuffle(1).batches(16))

    def test_a_later_open_sees_a_later_save(self, place, form):
        for data in (speech(9), WIDE, speech(3, first=5)):
            place.write(data, form)
            assert place.open(form) == data

    def test_a_reader_never_mixes_two_saves(self, place, form):
        place.write(WIDE, form)
        lazy = place.open(form)
        place.write(WIDE[:2], form)
        for reader in (pickle.loads(pickle.dumps(lazy)), lazy):
            try:
                assert reader[[19]] == WIDE[19]
            except mds.SourceChangedError:
                continue

    def test_a_name_is_never_a_pattern(self, place, form):
        place.write(speech(3), f"run1/{form}")
        for rows in (4, 5):
            place.write(speech(rows), f"run[1]/{form}")
        assert (place.open(f"run1/{form}"), place.open(f"run[1]/{form}")) == (speech(3), speech(5))
        if place.has_globs:
            assert place.open("run[[]1]/s*") == place.open("run[1]/s*") == speech(5)

    def test_two_colons_in_a_name_are_no_chain(self, place, form):
        if place.url("").startswith("zip://"):
            pytest.skip("in an archive's URL, they are")
        for rows in (3, 4):
            place.write(speech(rows), f"run::{rows}/{form}")
        assert place.open(f"run::3/{form}") == speech(3)
        if place.has_globs:
            assert place.open(f"run*/{form}") == mds.merge([speech(3), speech(4)])

    def test_patterns_and_folders(self, place, form):
        if not place.has_globs:
            pytest.skip("it cannot be listed")
        for number in (2, 10):
            place.write(speech(number), f"in/{number}{form}")
        expected = mds.merge([speech(2), speech(10)])
        assert place.open(f"in/*{form}") == expected
        assert "." not in form or place.open("in") == expected

    def test_what_is_missing_is_not_found(self, place, form):
        place.write(speech(), "other.mds")
        for name in (form, f"no/{form}", f"x*{form}"):
            with pytest.raises(FileNotFoundError):
                place.open(name)

    def test_it_is_a_source_of_recover_and_reshard(self, place, form, tmp_path):
        url = place.write(speech(), form)
        assert not mds.recover(url, tmp_path / "out.mds", **place.options).lost
        resharded = mds.reshard(url, tmp_path / "out", shards=2, **place.options)
        assert mds.load(tmp_path / "out.mds") == resharded == speech()

    def test_a_history_and_a_view(self, place, form):
        url = place.write(speech(), form)
        folder = place.folder / "corpus" if place.folder else place.url("corpus")
        options = {} if place.folder else place.options
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*cannot refuse to overwrite")
            mds.append(folder, mds.open(url, **place.options), **options)
            mds.append(folder, speech(2), **options).select([13, 0]).commit(folder, **options)
            mds.prune(folder, keep=2, **options)
        file = mds.open(place.folder / form if place.folder else url, **options)
        file.select([3]).save_view(
            place.folder / "a.view" if place.folder else place.url("a.view"), **options
        )
        place.write(speech(), "published.mds")
        assert [each.rows for each in mds.versions(place.url("corpus"), **place.options)] == [14, 2]
        assert place.open("corpus") == mds.merge([speech(2)[1], speech()[0]])
        assert place.open("a.view") == speech()[3]

    def test_a_failed_save_leaves_the_old_set(self, place, form):
        def stop(done, total):
            raise KeyboardInterrupt

        place.write(speech(), form)
        with pytest.raises(KeyboardInterrupt):
            place.write(WIDE, form, progress=stop)
        assert place.open(form) == speech()
