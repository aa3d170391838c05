"""The fixtures that take too long for the plain test run."""

import pytest

from tests.support.flips import check_every_flip_and_cut


@pytest.mark.parametrize("name", ["zstd", "lz4", "ragged", "metadata", "parts", "appended"])
def test_every_flip_and_cut_of_a_file(tmp_path, name):
    check_every_flip_and_cut(name, tmp_path)
