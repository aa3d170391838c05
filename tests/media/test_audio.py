"""`decode_audio`, held to soundfile's and soxr's samples."""

import io
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds.media import audio
from mds.storage.read.stored import Stored
from tests.support.media import audio_file, folder_of, noise

RATES = st.sampled_from([8000, 11025, 16000, 22050, 44100, 48000, 8001])


def stored(*files):
    return mds.from_table({"audio": list(files)})


def decoded(*files, **options):
    return stored(*files).decode_audio("audio", **options).features["audio"]


def test_real_recordings(samples):
    clips = mds.read_folder(samples / "audio")
    assert clips.column("audio.frames").tolist() == [5148, 3142, 40896, 4138, 1886, 3457, 3428]
    with pytest.raises(mds.SchemaError, match="8000 in row 0, 16000 in row 2; pass rate="):
        clips.decode_audio("audio")
    heard = clips.decode_audio("audio", rate=16000)
    assert set(heard.column("audio.rate")) == {16000}
    assert heard.column("audio.frames").tolist() == heard.features["audio"].lengths.tolist()
    for path, ours in zip(clips.column("path"), heard.features["audio"], strict=True):
        own, rate = soundfile.read(samples / "audio" / path, dtype="float32", always_2d=True)
        theirs = soxr.resample(own.mean(axis=1), rate, 16000)
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@given(RATES, RATES, st.floats(0, 2.5), st.floats(0, 1), st.floats(0, 1))
def test_resampling_is_soxrs_and_a_crop_is_exactly_a_part_of_it(own, rate, seconds, low, high):
    samples = noise(int(seconds * own))[:, 0]
    rows = decoded(audio_file(samples, own), rate=rate)
    whole, theirs = rows[0], soxr.resample(samples, own, rate)
    assert len(whole) == rows.lengths[0] == pytest.approx(len(theirs), abs=1)
    np.testing.assert_allclose(whole[: len(theirs)], theirs[: len(whole)], atol=1e-5)
    crop = slice(int(low * len(whole)), int(high * len(whole)))
    np.testing.assert_array_equal(rows[0, crop], whole[crop])


@pytest.mark.parametrize("rate", [None, 8000])
@pytest.mark.parametrize(
    ("kind", "subtype"),
    [
        *(("WAV", each) for each in ("PCM_24", "FLOAT", "ULAW", "IMA_ADPCM", "GSM610")),
        *(("FLAC", None), ("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", None), ("NIST", None)),
    ],
)
def test_windows_of_every_encoding_are_those_of_the_whole(kind, subtype, rate):
    content = audio_file(noise(40_000), 16000, kind, subtype=subtype)
    clips = stored(content).decode_audio("audio", rate=rate)
    whole = clips.load()
    if rate is None:
        theirs = soundfile.read(io.BytesIO(content), 10**5, dtype="float32")[0]
        np.testing.assert_allclose(whole.features[0][0], theirs, atol=1e-6)
    ours, expected = (each.windows("audio", 3000).shuffle(0) for each in (clips, whole))
    assert ours.load() == expected.load()


def test_an_mp3_that_states_no_length_has_its_exact_one():
    fading = noise(80_000) * np.linspace(0, 1, 80_000)[:, None]
    content = audio_file(fading, 16000, "MP3", bitrate_mode="VARIABLE", compression_level=0.5)
    content = content[content.index(b"\xff\xf3", 100) :]  # Without the frame that has the length.
    rows = mds.read_folder(folder_of({"a.mp3": content})).decode_audio("audio").features[0]
    assert soundfile.info(io.BytesIO(content)).frames > 90_000 > len(rows[0]) == rows.lengths[0]


def test_channels():
    mono, stereo = noise(9), noise(7, 2, seed=1)
    files = audio_file(mono), None, audio_file(stereo)
    mixed, both = decoded(*files)[:], decoded(*files, channels=2)[:]
    assert (mixed.shape, mixed.dtype, both.shape) == ((3, None), np.float32, (3, None, 2))
    np.testing.assert_array_equal(mixed.values, [*mono[:, 0], *stereo.mean(axis=1)])
    np.testing.assert_array_equal(both.values, [*mono.repeat(2, axis=1), *stereo])
    np.testing.assert_array_equal(decoded(files[2], channels=None)[0], stereo)
    for channels, problem in (None, "1 in row 0, 2 in row 2"), (3, "row 2 has 2 channels"):
        with pytest.raises(mds.SchemaError, match=f"{problem}.*channels=1"):
            decoded(*files, channels=channels)


@pytest.fixture(params=["WAV", "FLAC"])
def long_clip(request):
    samples = noise(4_000_000)
    folder_of({"long.wav": audio_file(samples, kind=request.param)})
    return samples[:, 0], mds.read_folder("folder", out="long.mds", sync=False)


def test_a_crop_reads_and_decodes_only_its_part(long_clip, monkeypatch):
    (samples, clips), fetched = long_clip, []
    take_steps = Stored.take_steps
    rows = clips.decode_audio("audio").features["audio"]
    monkeypatch.setattr(
        Stored, "take_steps", lambda *a: fetched.append(a[1].counts.sum()) or take_steps(*a)
    )
    np.testing.assert_array_equal(rows[0, 3_000_000:3_008_000], samples[3_000_000:3_008_000])
    assert 0 < sum(fetched) < len(clips.features["audio"][0]) / 10
    mixed = mds.open([clips, clips.load()]).decode_audio("audio").features["audio"]
    np.testing.assert_array_equal(mixed[1, -9:], samples[-9:])


def test_damage_under_a_crop_is_raised_as_it_is(long_clip):
    long_clip[1].close()
    data = bytearray(Path("long.mds").read_bytes())
    data[len(data) // 2] ^= 1
    Path("long.mds").write_bytes(data)
    with pytest.raises(mds.CorruptFileError, match=r"row 0 \(long.wav\): .*long.mds: damage in"):
        mds.open("long.mds").decode_audio("audio").features["audio"][0, 1_900_000:2_100_000]


def test_a_cut_flac_names_its_row_and_path():
    folder_of({"a.wav": audio_file(), "b.flac": audio_file(noise(20_000), kind="FLAC")[:20_000]})
    with pytest.raises(mds.CorruptFileError, match=r"'audio', row 1 \(b\.flac\): .*on_damage"):
        mds.read_folder("folder").decode_audio("audio").load()


def test_size_fields_that_are_out_of_date():
    clips = mds.read_folder(folder_of({"a.wav": audio_file()}))
    with pytest.raises(mds.SchemaError, match=r"rate is 8000, but 'audio\.rate' says 16000"):
        clips.replace(features={"audio.rate": [16000]}).decode_audio("audio").load()


def test_too_many_samples(monkeypatch):
    monkeypatch.setattr(audio, "MOST_SAMPLES", 799)
    with pytest.raises(mds.LimitError, match="past the limit of 799 samples"):
        decoded(audio_file())[0]
