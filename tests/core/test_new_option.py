"""Adding an option to `FieldOptions`, in a copy of the package, changes nothing that is stored."""

import json
import pickle
import shutil

import pytest

import mds
from fixtures.release_1_0 import make
from tests.support import ROOT, run_python

FINGERPRINT = json.loads((make.FOLDER / "facts.json").read_text())["fingerprint"]


@pytest.fixture(scope="module", params=["str | None = None", "str = 'metres'"])
def run_with_option(request, tmp_path_factory):
    """Runs code on a package in which fields have the option `unit`, with no other edit."""
    folder = tmp_path_factory.mktemp("package")
    shutil.copytree(ROOT / "mds", folder / "mds", ignore=shutil.ignore_patterns("__pycache__"))
    schema, anchor = folder / "mds/core/schema.py", "    time_axis: int | None = None\n"
    source = schema.read_text("utf-8")
    schema.write_text(source.replace(anchor, f"    unit: {request.param}\n{anchor}", 1), "utf-8")
    prelude = f"""
        for name in [name for name in sys.modules if name.split(".")[0] == "mds"]:
            del sys.modules[name]
        sys.path.insert(0, {str(folder)!r})
        import mds, pathlib, pickle
        old, new = map(pathlib.Path, sys.argv[1:])
        data = mds.load(old / "set.mds")
        assert data.fields["audio"].unit == data.schema["audio"].unit
    """
    return lambda code, out: run_python(prelude + code, make.FOLDER, out)


def test_an_unset_option_changes_nothing(run_with_option, tmp_path):
    code = """
        sets = [mds.open(old / name) for name in ("set.mds", "set.zarr", "shards")]
        for path in old.glob("*.pickle"):
            sets.append(pickle.loads(path.read_bytes())["set"])
        sets.append(pickle.loads((new / "today.pickle").read_bytes()))
        sets.append(mds.MultiDataSet(
            {name: data.fields[name] for name in data.features},
            {name: data.fields[name] for name in data.labels},
            metadata=data.metadata,
            attrs=data.attrs,
        ))
        assert all(each == data for each in sets)
        assert len(data.replace(features={"audio": data.features["audio"]})) == len(data)
        data.save(new / "with.mds")
        print(*(each.fingerprint() for each in sets))
    """
    data = mds.load(make.FOLDER / "set.mds")
    data.save(tmp_path / "without.mds")
    (tmp_path / "today.pickle").write_bytes(pickle.dumps(data))
    assert run_with_option(code, tmp_path).split() == [FINGERPRINT] * 7
    assert (tmp_path / "with.mds").read_bytes() == (tmp_path / "without.mds").read_bytes()


def test_an_option_that_is_set_is_stored_compared_and_merged(run_with_option, tmp_path):
    code = """
        audio = data.fields["audio"]
        vars(audio)["unit"] = "volts"  # As the constructor of `Field` would.
        changed = data.replace(features={"audio": audio})
        changed.save(new / "set.mds")
        assert mds.load(new / "set.mds") == pickle.loads(pickle.dumps(changed)) == changed
        assert mds.open(new / "set.mds").fields["audio"].unit == "volts"
        assert changed.fingerprint() != data.fingerprint()
        print(*mds.diff(changed, data))
        try:
            mds.merge([changed, data])
        except mds.SchemaError as error:
            print(error)
    """
    difference, refusal = run_with_option(code, tmp_path).splitlines()
    assert difference.startswith("field 'audio': unit: 'volts' != ")
    assert refusal.startswith("field 'audio': unit is volts in input 0, but ")
