"""Stores cross between zarr versions. MDS_OTHER_PYTHON is a Python with mds and another zarr."""

import os
import subprocess
import sys

import pytest

from tests.support import python_command

OTHER = os.environ["MDS_OTHER_PYTHON"]
WRITE = """
    import zarr
    from fixtures.make_v1 import IN_ZARR, SAVED
    for name in IN_ZARR:
        for compression in (None, "zstd", "lz4"):
            SAVED[name]().save(f"{sys.argv[1]}/{name}.{compression}.zarr", compression=compression)
    print(zarr.__version__)
"""
READ = """
    import pathlib, zarr
    from fixtures.make_v1 import SAVED
    stores = sorted(pathlib.Path(sys.argv[1]).iterdir())
    for store in stores:
        expected = SAVED[store.name.partition(".")[0]]()
        assert mds.load(store) == expected
        for name, array in zarr.open_group(store, mode="r").arrays():
            if name in expected.features:
                values = expected.features[name]
                while isinstance(values, mds.Ragged):
                    values = values.values
                assert array[...].tobytes() == values.tobytes(), (store, name)
    print(zarr.__version__, len(stores))
"""


def run(python, code, folder):
    command = [python, *python_command(code, folder)[1:]]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


@pytest.mark.parametrize(("writer", "reader"), [(sys.executable, OTHER), (OTHER, sys.executable)])
def test_a_store_written_with_one_zarr_opens_with_the_other(tmp_path, writer, reader):
    (written_with,) = run(writer, WRITE, tmp_path)
    read_with, stores = run(reader, READ, tmp_path)
    assert written_with != read_with
    assert stores == "18"
