"""The released files, the spec's own claims, and the reader that is written from the spec."""

import ast
import io
import json
import math
import re
from base64 import b64decode
from pathlib import Path

import msgspec
import numpy as np
import pytest

import mds
from fixtures import make_v1, make_v1_1
from spec import reader
from tests.support import ROOT, run_python
from tests.support.contents import contents
from tests.support.damage.forge import EditableFile, saved

FOLDER = ROOT / "fixtures" / "v1"
FILES = sorted(ROOT.glob("fixtures/v*/*.mds"))
BROKEN = sorted(ROOT.glob("fixtures/v*/broken/*.mds"))


def expected(path):
    return json.loads(path.with_suffix(".json").read_bytes())


def each(paths):
    return pytest.mark.parametrize("fixture", paths, ids=lambda path: path.name)


def read_everything(dataset):
    return json.dumps(contents(dataset), sort_keys=True)


@pytest.mark.parametrize("recipes", [make_v1, make_v1_1])
def test_every_recipe_has_its_file(tmp_path, recipes):
    assert {path.stem for path in FILES} >= {name for name, *_ in recipes.binary_files(tmp_path)}
    assert {path.stem for path in BROKEN} >= set(recipes.BROKEN)


@each([*FILES, *sorted(ROOT.glob("fixtures/v*/*.zarr"))])
def test_a_fixture_reads_as_its_json(fixture):
    wanted, lazy = json.dumps(expected(fixture), sort_keys=True), mds.open(fixture)
    assert read_everything(mds.load(fixture)) == wanted
    assert read_everything(lazy[list(range(len(lazy)))]) == wanted
    if fixture.stem == "torn-slot":
        with pytest.raises(mds.CorruptFileError, match="data is whole"):
            mds.verify(fixture)
    else:
        mds.verify(fixture)


@pytest.mark.parametrize("recipes", [make_v1, make_v1_1])
def test_the_writer_reproduces_the_raw_fixtures(recipes):
    for name, make in recipes.SAVED.items():
        assert saved(make()) == (recipes.FOLDER / f"{name}.mds").read_bytes(), name


def test_fingerprints_never_change():
    found = [
        mds.open(FOLDER / f"{name}.mds").fingerprint()
        for name in ("dtypes", "ragged", "metadata", "parts")
    ]
    assert found == [
        "v1:cc623ea984a969583d2c723e77a43a85",
        "v1:95f922f6794f2ccc229d58089e477760",
        "v1:4cbfc8cdeb2823e5cc22a03e44699ed6",
        "v1:a02db99453bb19e3fa08d67b2752a339",
    ]


@each(BROKEN)
@pytest.mark.parametrize(
    "read",
    [
        mds.verify,
        lambda path: contents(mds.load(path)),
        lambda path: contents((lazy := mds.open(path))[list(range(len(lazy)))]),
    ],
    ids=["verify", "load", "rows"],
)
def test_a_broken_fixture_is_refused(fixture, read):
    wanted = expected(fixture)
    with pytest.raises(getattr(mds, wanted["error"])) as caught:
        read(fixture)
    assert wanted["message"] in str(caught.value).removeprefix(str(fixture))
    assert str(fixture) in str(caught.value) or fixture.stem == "metadata-not-plain"


def test_a_pad_value_that_is_not_text_is_refused():
    draft = EditableFile((FOLDER / "dtypes.mds").read_bytes())
    draft.set_field(-2, pad_value="/" * 16)
    with pytest.raises(mds.CorruptFileError, match="utf-32"):
        mds.open(io.BytesIO(draft.build()))


def test_broken_fixtures_are_refused_under_a_memory_cap():
    refused = run_python(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        for path in sys.argv[1:]:
            try:
                list(mds.load(path).metadata or ())
            except mds.MdsError as error:
                print("out of memory" in str(error))
        """,
        *BROKEN,
        env={"OPENBLAS_NUM_THREADS": "1"},
    )
    assert refused.split() == ["False"] * len(BROKEN)


def test_the_spec_shows_the_smallest_file():
    listing = (ROOT / "spec" / "binary.md").read_text().partition("## The smallest file")[2]
    lines = re.findall(r"^ *\d+  ((?:[0-9A-F]{2} )*[0-9A-F]{2})\b", listing, re.MULTILINE)
    assert bytes.fromhex(" ".join(lines)) == saved(mds.MultiDataSet())


def test_recover_takes_no_items_from_a_part_of_another_type():
    broken = make_v1_1.FOLDER / "broken/part-of-another-type.mds"
    assert mds.recover(broken, io.BytesIO()).lost == (range(2, 3),)


def test_damage_behind_offsets_that_fall_is_reported():
    draft = EditableFile((make_v1_1.FOLDER / "strings.mds").read_bytes())
    draft.run_data(6, "<i8")[:] = [3, 2, 1, 0]  # The rows of `words`.
    damaged = bytearray(draft.build())
    damaged[draft.runs["offset"][7]] ^= 1
    with pytest.raises(mds.CorruptFileError, match="fails its checksum"):
        mds.verify(io.BytesIO(damaged))


# The spec is enough: a reader that shares no code with `mds` agrees with the fixtures.


def to_json(value):
    """Put a value in the form that the fixtures' READMEs describe."""
    if isinstance(value, np.ndarray):
        return {
            "dtype": type_name(value.dtype),
            "shape": list(value.shape),
            "elements": elements(value),
        }
    if isinstance(value, dict):
        return {key: to_json(child) for key, child in value.items()}
    if isinstance(value, list):
        return [to_json(child) for child in value]
    if isinstance(value, complex):
        return to_json([value.real, value.imag])
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    return value


def type_name(dtype):
    return dtype.str[1:] if dtype.kind in "US" else dtype.name


def elements(array):
    return to_json((array.view("int64") if array.dtype.kind in "mM" else array).ravel().tolist())


def describe(field):
    keys = ["name", "role", "time_axis", "classes", "pad_value", "offsets", "values", "mask"]
    described = to_json({key: field[key] for key in keys})
    if field["values"].dtype == object:
        described["values"]["dtype"] = field["dtype"]
    if field["mask_offsets"] is not None:
        described["mask"]["offsets"] = field["mask_offsets"]
    if field["pad_value"] is not None:
        described["pad_value"] = element(b64decode(field["pad_value"]), field["dtype"])
    return described


def element(data, dtype):
    if dtype in ("text", "bytes"):
        return to_json(data.decode() if dtype == "text" else data)
    [value] = elements(np.frombuffer(data, dtype))
    return value


def text(value):
    """Unlike `==`, text tells 0.0 from -0.0, and 1 from 1.0 and True."""
    return json.dumps(value, sort_keys=True, indent=1)


@pytest.mark.parametrize("version", ["v1", "v1_1"])
def test_fixtures_are_found(version):
    assert ROOT / "fixtures" / version in {path.parent for path in FILES}
    assert ROOT / "fixtures" / version / "broken" in {path.parent for path in BROKEN}


@each(FILES)
def test_the_second_reader_reads_a_fixture(fixture):
    found = reader.read(fixture)
    described = to_json({key: found[key] for key in ["examples", "attrs", "metadata"]})
    described["fields"] = [describe(field) for field in found["fields"]]
    assert text(described) == text(expected(fixture))


@each(BROKEN)
def test_the_second_reader_refuses_a_broken_fixture(fixture):
    error = expected(fixture)["error"]
    words = "upgrade" if error == "UnsupportedVersionError" else "^(?!.*upgrade)"
    with pytest.raises((ValueError, msgspec.DecodeError), match=words):
        reader.read(fixture)


def test_the_second_reader_is_short():
    assert len(Path(reader.__file__).read_bytes().splitlines()) <= 242


def test_the_second_reader_does_not_import_mds():
    modules = []
    for node in ast.walk(ast.parse(Path(reader.__file__).read_bytes())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            modules.append(node.module)
    assert "mds" not in {module.partition(".")[0] for module in modules}
