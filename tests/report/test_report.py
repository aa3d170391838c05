import base64
import io
import re
import struct
import zlib
from collections import Counter
from fractions import Fraction
from html.parser import HTMLParser

import ml_dtypes
import numpy as np
import pytest
import soundfile
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import mds
from mds.cli.report import words
from mds.cli.report.examples import entries
from mds.cli.report.page import Choice, render
from mds.cli.report.survey import survey
from mds.cli.report.tallies import Numbers
from mds.dataset.sets import source_of
from tests.support import peak_bytes, speech, text
from tests.support.hostile import MARKUP, TEXT, hostile
from tests.support.media import audio_file, image_file, noise, photo
from tests.support.strategies import datasets

pytestmark = pytest.mark.filterwarnings("error")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = Counter(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def pictures(self):
        return [pixels(value) for name, value in self.attributes if name == "src"]


def pixels(address):
    png = base64.b64decode(address.removeprefix("data:image/png;base64,"))
    width, height = struct.unpack(">II", png[16:24])
    lines = np.frombuffer(zlib.decompress(png[41:]), np.uint8).reshape(height, -1)
    return lines[:, 1:].reshape(height, width, 4)


def page_of(dataset):
    return Page(render(source_of(dataset), "set"))


def figures_of(values, role="features", with_values=True):
    dataset = mds.MultiDataSet(**{role: {"x": values}})
    return survey(source_of(dataset), with_values=with_values).fields[0]


@given(st.lists(st.lists(st.floats(width=32) | st.floats(-1e100, 1e100, width=64), max_size=9)))
@example([[1e80, -1e-300]])
def test_tallies_in_pieces_equal_those_of_the_whole(pieces):
    numbers = Numbers(np.dtype(float))
    for piece in pieces:
        numbers.add(np.array(piece, float))
    whole = np.array([value for piece in pieces for value in piece], float)
    finite = whole[np.isfinite(whole)]
    assert (numbers.nans, numbers.infinities) == (np.isnan(whole).sum(), np.isinf(whole).sum())
    assert numbers.count == len(finite)
    if len(finite):
        noise = np.abs(finite).max() * 1e-12 + 1e-150
        assert (numbers.low, numbers.high) == (finite.min(), finite.max())
        assert numbers.mean == pytest.approx(finite.mean(), abs=noise)
        assert numbers.deviation == pytest.approx(finite.std(), abs=noise)
        width = Fraction(2) ** numbers.histogram.exponent
        assert numbers.histogram.counts == Counter(Fraction(v) // width for v in finite)
        assert len(numbers.histogram.bins) <= 64


def test_a_narrow_range_far_from_zero_keeps_its_digits():
    values = figures_of(1e9 + np.tile([0.25, 0.75], 100_000)).values
    assert values.deviation == pytest.approx(0.25)
    assert words.span(values) == "1,000,000,000.25 to 1,000,000,000.75"


def test_the_extremes_of_integers_are_exact():
    values = figures_of(np.array([2**64 - 1, 2**64 - 2], np.uint64)).values
    assert (values.low, values.high) == (2**64 - 2, 2**64 - 1)


@pytest.mark.parametrize("time_axis", [1, 2])
def test_masked_values_count_for_nothing(time_axis):
    mask = np.array([[1, 0.5, 0], [2, 0, 0]])
    values = np.where(mask != 0, [[1, 2, 0], [6, 0, 0]], np.nan)[:, :, None].repeat(3, axis=2)
    values[1, 2] = 1e9
    field = mds.Field(np.moveaxis(values, 1, time_axis), mask=mask, time_axis=time_axis)
    figures = figures_of(field)
    assert (figures.values.low, figures.values.high, figures.values.mean) == (1, 6, 3)
    assert figures.values.nans == 0
    assert words.lengths(figures) == "1 to 2, mean 1.5"
    assert figures.padding == 0.5


def test_a_mask_for_each_example_gives_no_lengths():
    figures = figures_of(mds.Field([[1, 2], [8, 9]], mask=[1, 0]))
    assert (figures.lengths, figures.padding, figures.values.high) == ([], 0.5, 2)


@pytest.mark.parametrize("with_values", [False, True])
@pytest.mark.parametrize("rows", [[[1, 2, 3], [], [4]], [[[1, 2, 3], [4]], [], [[5], [], [6, 7]]]])
def test_the_padding_of_ragged_fields_is_what_padded_adds(rows, with_values):
    ragged = mds.Ragged.from_rows(rows)
    mask = mds.MultiDataSet(ragged).padded().features_masks[0]
    figures = figures_of(ragged, with_values=with_values)
    assert figures.padding == pytest.approx(1 - mask.mean())
    assert [level.high for level in figures.lengths] == list(mask.shape[1:])


def test_classes_leave_out_masked_codes_and_count_those_with_no_name():
    field = mds.Field([0, 0, 2, -1, 9, 2], mask=[1, 1, 1, 1, 1, 0], classes=[*"abc"], pad_value=9)
    balance = figures_of(field).balance
    assert (balance.counts.tolist(), balance.unnamed, balance.unused) == ([2, 0, 1], 2, 1)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.array([7, 3, 7, 7]), {3: 1, 7: 3}),
        (np.array(["b", "a", "b", "a"]), {"a": 2, "b": 2}),
        (np.eye(3, dtype=np.float32)[[2, 0, 2]], {0: 1, 1: 0, 2: 2}),
        (np.array([[1, 1], [0, 1]]), None),
        (np.array([0.5, 0.5, 0.5]), None),
        (np.arange(50), None),
        (np.arange(150_000).repeat(4), None),
    ],
)
def test_labels_without_classes_are_counted_if_they_look_like_classes(labels, expected):
    balance = figures_of(labels, "labels").balance
    assert (balance and dict(zip(balance.names, balance.counts, strict=True))) == expected


def test_without_values_only_masks_and_labels_are_read(monkeypatch):
    source, read = source_of(speech()), set()
    take = source.take
    monkeypatch.setattr(source, "take", lambda rows, keys: read.update(keys) or take(rows, keys))
    survey(source, with_values=False)
    assert read == {("mask", "audio"), ("values", "id"), ("values", "speaker")}


def test_a_report_streams(tmp_path):
    values = np.broadcast_to(np.arange(4000, dtype=np.float32), (3000, 4000))
    mds.MultiDataSet(values).save(tmp_path / "big.mds", sync=False)
    with peak_bytes() as peak:
        page = page_of(mds.open(tmp_path / "big.mds"))
    assert "0 to 3,999" in page.text
    assert peak() < values.nbytes / 3


@given(datasets())
def test_any_set_has_a_report_that_names_its_fields(dataset):
    page = page_of(dataset)
    assert f"Examples{len(dataset)}" in page.text
    assert page.tags["article"] == (len(dataset.schema) if len(dataset) else 0) + (
        min(len(dataset), 12 if ("class", "gallery") in page.attributes else 6)
    )


EXTREMES = [
    np.array([np.finfo(float).min, np.finfo(float).max, 5e-324, np.nan, np.inf]),
    np.array([5e-324, 0, -5e-324]),
    np.array([np.nan, -np.inf], np.float16),
    np.array([1, np.nan, 3e38], ml_dtypes.bfloat16),
    np.array([1.7e308 + 1.7e308j, complex(np.nan, np.inf), 1j, 2]),
    np.array([-(2**63), 2**63 - 1]),
    np.array([0, 2**64 - 1], np.uint64),
    np.array([True, False]),
    np.array([-(2**63), 1 - 2**63, 2**63 - 1]).view("M8[ns]"),
    np.array([-(2**63), -5, 2**62]).view("m8[D]"),
    np.array(["NaT"], "M8[s]"),
    np.array([b"\xff\x00a", b""]),
    np.array(["é" * 500, ""]),
    np.array(["é\0" * 500, ""], object),
    np.array([b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n", b""], object),
]


@pytest.mark.parametrize("values", EXTREMES, ids=lambda values: str(values.dtype))
def test_every_dtype_at_its_extremes_in_every_shape(values):
    shapes = [(), (0,), (1, 1), (40,), (4, 5), (4, 5, 3), (2, 6, 5), (2, 2, 3, 3)]
    fields = {str(shape): np.resize(values, (4, *shape)) for shape in shapes}
    fields["series"] = mds.Field(fields["(4, 5)"], mask=np.tri(4, k=-1), time_axis=1)
    fields["ragged"] = mds.Ragged(fields["(40,)"], [0, 0, 1, 4, 4])
    fields["nested"] = mds.Ragged(fields["ragged"], [0, 0, 3, 3, 4])
    page = page_of(mds.MultiDataSet(labels=fields))
    assert page.tags["h3"] == len(fields) + 4
    numbers = [value for name, value in page.attributes if name in ("d", "y", "height", "style")]
    assert not re.search("nan|inf", "".join(numbers))


def test_an_image_is_drawn_as_it_is_with_channels_first_or_last():
    image = np.random.RandomState(0).randint(256, size=(1, 6, 5, 3), dtype=np.uint8)
    drawn = page_of(mds.MultiDataSet([image, image.transpose(0, 3, 1, 2)])).pictures()
    np.testing.assert_array_equal(np.array(drawn)[..., :3], [image[0], image[0]])


@pytest.mark.parametrize("time_axis", [1, 2])
def test_a_spectrogram_has_time_across_and_shows_its_mask_and_its_nan(time_axis):
    values = np.arange(15.0).reshape(1, 5, 3)
    values[0, 1, 0] = np.nan
    field = mds.Field(
        np.moveaxis(values, 1, time_axis), mask=[[1, 1, 1, 0, 0]], time_axis=time_axis
    )
    page = page_of(mds.MultiDataSet({"x": field}))
    (picture,) = page.pictures()
    assert picture[:, :, 3].tolist() == [[255, 255, 255, 0, 0]] * 3
    assert picture[-1, 1].tolist() == [0, 229, 255, 255]
    assert "3 of 5 steps valid" in page.text
    assert "x holds 1 NaN." in page.text


def test_a_page_stays_small_for_many_classes_and_large_examples():
    classes = [f"class {number}" for number in range(30_000)]
    dataset = mds.MultiDataSet(
        {"image": np.random.RandomState(0).randint(256, size=(2, 1500, 1500), dtype=np.uint8)},
        {"word": mds.Field([29_000, 29_000], classes=classes)},
        metadata=["x" * 10**6] * 2,
    )
    html = render(source_of(dataset), "set")
    assert len(html) < 200_000
    assert "never uses 29,999 of its 30,000 classes" in html
    assert "<th>class 29000</th>" in html


def test_entries_show_text_as_text_and_bytes_by_kind_and_size():
    blobs = np.array(
        [[image_file(photo(2, 3)).ljust(1500), b"RIFF\n...WAVE", b"\1" * 99, b"a"]], object
    )
    words = mds.Ragged(text("a", "b"), [0, 2])
    data = mds.MultiDataSet(
        [text("é\n\x1b"), blobs, words], features_masks=[None, None, mds.Ragged([1, 0], [0, 2])]
    )
    assert list(map(str, entries(source_of(data), 0, data.schema.fields))) == [
        r"'é\n\x1b'",
        "[<PNG, 3 \N{MULTIPLICATION SIGN} 2, 1.5 kB> <WAV, 12 B> <bytes, 99 B> b'a']",
        "['a' --]",
    ]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_a_photo_is_shown_small_and_upright(kind):
    large = image_file(photo(600, 1200), kind, orientation=6)
    for data in (
        (stored := mds.from_table({"x": [large, None, b"?"]})),
        stored[:1].decode_images("x"),
    ):
        (address,) = re.findall(r'src="data:image/png;base64,(.*?)"', render(source_of(data), ""))
        assert Image.open(io.BytesIO(base64.b64decode(address))).size == (120, 240)


def test_a_player_has_the_first_30_seconds():
    samples = noise(31 * 8000)
    files = {"audio": [audio_file(samples, kind="FLAC")], "audio.rate": [8000]}
    for data in (stored := mds.from_table(files)), stored.decode_audio("audio"):
        page = render(source_of(data), "")
        (address,) = re.findall(r'src="data:audio/wav;base64,(.*?)"', page)
        heard, rate = soundfile.read(io.BytesIO(base64.b64decode(address)))
        np.testing.assert_allclose(heard, samples[: 30 * rate, 0], atol=1e-4)
        assert "first 30 seconds" in page


@pytest.mark.parametrize(("ascending", "rows"), [(False, ["3", "0"]), (True, ["2", "0"])])
def test_the_examples_with_the_highest_or_lowest_values(ascending, rows):
    data = mds.from_table({f"f{n}": [0] * 4 for n in range(20)} | {"loss": [2, None, 1, 3.25]})
    page = render(source_of(data), "", choice=Choice(2, "loss", ascending))
    assert re.findall(r"<h3>Row (\d)</h3><p><span>loss", page) == rows


def test_figures_leave_out_the_masked_steps_of_ragged_rows():
    offsets = [0, 2, 4]
    data = mds.MultiDataSet(
        mds.Ragged([1, 99, 2, 3], offsets), features_masks=mds.Ragged([1, 0, 1, 1], offsets)
    )
    (figures,) = survey(source_of(data), with_values=True).fields
    assert (figures.values.high, figures.masked_out) == (3, 0.25)


def test_entries_spell_out_classes_and_masks():
    field = mds.Field([[1, -1, 0]], mask=[[1, 1, 0]], classes=["no", "yes"])
    source = source_of(mds.MultiDataSet([field, mds.Ragged.from_rows([[[1, 2], []]])]))
    assert list(map(str, entries(source, 0, source.schema.fields))) == [
        "[yes (none) --]",
        "[[1 2] []]",
    ]


@pytest.mark.parametrize(
    "html", [lambda ds: render(source_of(ds), TEXT), mds.MultiDataSet._repr_html_]
)
def test_hostile_text_stays_text(html):
    page = Page(html(hostile()))
    assert "script" not in page.tags
    assert MARKUP in page.text
    assert page.text.replace("\n", "").isprintable()
    addresses = [value for name, value in page.attributes if name in ("src", "href")]
    assert all(address.startswith(("data:", "#")) for address in addresses)
