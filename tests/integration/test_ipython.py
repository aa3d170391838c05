"""Field names complete in the real IPython, on its defaults."""

import pytest
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell

import mds
from tests.support import speech


@pytest.mark.parametrize("name", ["memory", "lazy"])
def test_field_names_complete(name, tmp_path):
    shell = InteractiveShell.instance(ipython_dir=str(tmp_path))
    shell.user_ns.update(memory=speech(), lazy=mds.open(speech()))
    members = dict.fromkeys(["features", "features_masks", "fields", "schema"], "tokens")
    for member, expected in (members | {"labels": "speaker"}).items():
        line = f'{name}.{member}["{expected[0]}'
        with provisionalcompleter():
            assert expected in [each.text for each in shell.Completer.completions(line, len(line))]
