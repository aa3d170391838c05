"""The report and the notebook table in a real Chromium."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import mds
from mds.cli import main
from tests.support import speech
from tests.support.hostile import FILE_NAME, MARKUP, hostile
from tests.support.media import audio_file, noise

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
PIXELS = """image => {
    const context = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
    context.drawImage(image, 0, 0);
    return [...context.getImageData(0, 0, image.naturalWidth, image.naturalHeight).data];
}"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser):
    """A tab in which any dialog, error or request for another file fails the test."""
    page, events, requests = browser.new_page(), [], []
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: events.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    page.close()
    assert not events
    assert [url for url in requests if not url.endswith("/report.html")] == []


@pytest.fixture
def show(page, tmp_path):
    def show(dataset, name="set.mds", *options):
        dataset.save(tmp_path / name)
        assert (
            main(["report", str(tmp_path / name), "-o", str(tmp_path / "report.html"), *options])
            == 0
        )
        page.goto((tmp_path / "report.html").as_uri())

    return show


def test_the_browser_decodes_an_image_to_its_pixels(show, page):
    images = np.random.RandomState(0).randint(256, size=(2, 7, 5, 3), dtype=np.uint8)
    show(mds.MultiDataSet(images))
    drawn = np.reshape(page.locator("img").last.evaluate(PIXELS), (7, 5, 4))
    np.testing.assert_array_equal(drawn[:, :, :3], images[1])


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_the_browser_shows_a_photo_that_is_stored_as_bytes(show, page, kind):
    Image.new("RGB", (7, 5), (200, 100, 0)).save(file := io.BytesIO(), kind)
    show(mds.from_table({"photo": [file.getvalue()]}))
    drawn = np.reshape(page.locator("img").evaluate(PIXELS), (5, 7, 4))
    assert drawn[0, 0] == pytest.approx([200, 100, 0, 255], abs=3)
    assert f"<{kind}, 7 \N{MULTIPLICATION SIGN} 5," in page.locator("#examples").inner_text()


PLAY = """async player => {
    player.muted = true;
    const ended = new Promise(resolve => player.addEventListener("ended", resolve));
    await player.play();
    await ended;
    return player.currentTime;
}"""


def test_the_worst_clips_can_be_heard(show, page):
    kinds = {"FLAC": 800, "WAV": 1600, "NIST": 2400}
    clips = [audio_file(noise(frames), kind=kind) for kind, frames in kinds.items()]
    scored = mds.from_table({"audio": clips, "loss": [5.0, 1.0, 9.0]})
    show(scored, "set.mds", "--sort", "loss", "-n", "2")
    played = [player.evaluate(PLAY) for player in page.locator("audio").all()]
    assert played == pytest.approx([0.3, 0.1], abs=0.01)


def test_bars_are_as_long_as_their_counts(show, page):
    show(mds.MultiDataSet(labels=mds.Field([0] * 8 + [1] * 2, classes=["cat", "dog"])))
    cat, dog = (bar.bounding_box()["width"] for bar in page.locator(".bar i").all())
    assert cat / dog == pytest.approx(4, rel=0.01)


def test_the_schema_links_to_each_field(show, page):
    show(speech())
    page.get_by_role("link", name="tokens").click()
    assert page.locator(":target h3").inner_text() == "tokens"
    bars = page.locator(":target svg[aria-label=Lengths] rect")
    assert bars.all_text_contents() == ["0: 3", "1: 3", "2: 3", "3: 3"]


@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.parametrize(
    "dataset",
    [speech(), hostile(), mds.MultiDataSet(np.arange(64).astype("M8[ns]"))],
    ids=["speech", "long names", "long ticks"],
)
def test_nothing_sticks_out_of_the_window(show, page, dataset, width):
    page.set_viewport_size({"width": width, "height": 800})
    show(dataset)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_hostile_text_stays_text_in_the_report(show, page):
    show(hostile(), FILE_NAME)
    assert page.locator("script, [onerror]").count() == 0
    assert page.locator("h1").inner_text().endswith("<img src=x onerror=alert(1)>.mds")
    for section in ("schema", "examples", "fields", "attrs"):
        assert MARKUP[2:30] in page.locator(f"#{section}").inner_text()


def test_hostile_text_stays_text_in_a_notebook(page):
    page.set_content(hostile()._repr_html_())
    assert page.locator("script").count() == 0
    assert page.locator("tbody tr").count() == 4
    assert MARKUP in page.locator("table").inner_text()
