"""The pages of the manual that need torch or Keras. tests/test_docs.py runs the others."""

import pytest

from tests.support.manual import pages_with_code, run_page


@pytest.mark.parametrize("page", pages_with_code(frameworks=True), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    run_page(page, tmp_path)
