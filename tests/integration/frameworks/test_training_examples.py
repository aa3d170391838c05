"""The examples that train, on real data. `.ci/run` installs Debian's recordings and fortunes."""

import importlib.util
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import sysconfig
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import mds
from tests.support import ROOT
from tests.support.media import folder_of, image_file, photo

RECORDINGS = Path("/usr/share/asterisk/sounds")
FORTUNES = Path("/usr/share/games/fortunes")


def start(name, *arguments):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    environment = {
        "KERAS_BACKEND": "torch",
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        **os.environ,
    }
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment, start_new_session=True
    )


def run(name, *arguments):
    with start(name, *arguments) as process:
        lines = process.stdout.read().splitlines()
    assert process.returncode == 0
    return lines


def last_number(line):
    return float(line.split()[-1])


# The sequence model is scored at every step, even at a digit's first column.
@pytest.mark.parametrize(("name", "least"), [("train_mnist", 0.9), ("train_sequences", 0.7)])
def test_an_example_learns(samples, name, least):
    assert last_number(run(name, samples / "idx" / "mnist")[-1]) > least


def error_of_repeating_a_frame(path):
    train, test = mds.open(path).split([0.8, 0.2], group="speaker", seed=0)
    rows = mds.Normalizer.fit(train, "frames")(test).features["frames"]
    return mds.Ragged.from_rows((row[5:] - row[:-5]) ** 2 for row in rows).values.mean()


def assert_resumes_after_a_kill(name, data, work, steps, score):
    (work / "checkpoint.pt").unlink()
    with start(name, data, work) as process:
        before = [line.strip() for line in islice(process.stdout, 20)]
        os.killpg(process.pid, signal.SIGKILL)
    *after, resumed_score = run(name, data, work)
    assert before == steps[:20]
    assert 0 < len(after) <= len(steps) - 20
    assert (after, resumed_score) == (steps[-len(after) :], score)


def test_speech_learns_and_goes_on_after_a_kill(tmp_path):
    kept, *steps, score = run("speech", RECORDINGS, tmp_path)
    clean, found = (int(count.replace(",", "")) for count in re.findall(r"[\d,]+", kept))
    assert 0.9 * found < clean < found == len(list(RECORDINGS.rglob("*.wav")))
    assert not [
        key for key in mds.open(tmp_path / "ready.mds").column("path") if "/silence/" in key
    ]
    assert last_number(score) < error_of_repeating_a_frame(tmp_path / "ready.mds")
    assert_resumes_after_a_kill("speech", RECORDINGS, tmp_path, steps, score)


def test_vision_learns_and_goes_on_after_a_kill(samples, tmp_path):
    digits, pictures = mds.read_mnist(samples / "idx" / "mnist", "test")[:1500], tmp_path / "digits"
    for row, (pixels, label) in enumerate(zip(digits.features[0], digits.labels[0], strict=True)):
        (pictures / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(pictures / f"{label}/{row}.{'png' if row % 2 else 'JPG'}")
    *steps, score = run("vision", pictures, tmp_path)
    assert last_number(score) > 0.8
    assert_resumes_after_a_kill("vision", pictures, tmp_path, steps, score)


def test_folders_have_torchvisions_codes_and_nearly_its_pixels(tmp_path):
    names = ["b/1.jpg", "B/deep/2.JPG", "10/3.png", "9/4.png", "a b/5.jpeg"]
    files = {name: image_file(photo(60, 100, n), "JPEG") for n, name in enumerate(names)}
    folder = folder_of(files, tmp_path)
    theirs = ImageFolder(folder, v2.Compose([v2.Resize(30), v2.CenterCrop(30)]))
    ours = mds.read_folder(folder, labels="folder").decode_images("image", size=(30, 30)).load()
    assert (ours.schema["label"].codes, ours.labels[0].tolist()) == (
        theirs.class_to_idx,
        theirs.targets,
    )
    np.testing.assert_allclose(ours.features[0] * 1.0, [picture for picture, _ in theirs], atol=2)


def test_language_learns_from_json_lines_and_parquet(tmp_path):
    files = sorted(path.with_suffix("") for path in FORTUNES.glob("*.dat"))
    prose = [text for path in files for text in path.read_text("utf-8").split("\n%\n")]
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    code = [path.read_text("utf-8") for path in modules]
    (tmp_path / "prose.jsonl").write_text("".join(f"{json.dumps({'text': t})}\n" for t in prose))
    pq.write_table(pa.table({"text": [*code, None]}), tmp_path / "code.parquet")

    first, second, *steps = run(
        "language", tmp_path / "prose.jsonl", tmp_path / "code.parquet", tmp_path / "work"
    )
    assert len(set(prose) - {""}) < len(prose) - prose.count("")
    assert first.startswith(f"prose: kept {len(set(prose) - {''}):,} of {len(prose):,} ")
    assert second.startswith(f"code: kept {len(code)} of {len(code) + 1} ")
    assert max(map(last_number, steps[-5:])) < last_number(steps[0]) - 2


def test_finetuning_learns_only_answers_and_goes_on_after_a_kill(tmp_path):
    riddles = re.findall(r"(?s)Q:\s*(.*?)\nA:\s*(.*?)\n%", (FORTUNES / "riddles").read_text())
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in riddles
    ]
    (tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps({"messages": c}) + "\n" for c in chats)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role + eos_token + m.content + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistant' + eos_token }}{% endif %}"
    )
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
    for each in (tokenizer, transformers.GPT2LMHeadModel(config)):
        each.save_pretrained(tmp_path / "model")

    def arguments(work):
        return "finetune", tmp_path / "chats.jsonl", tmp_path / work, tmp_path / "model"

    def losses(lines):
        return re.findall(r"'loss': '?([\d.]+)", "\n".join(lines))

    whole, tokens = run(*arguments("whole")), mds.load(tmp_path / "whole/tokens.mds")
    answer = tokens.features[0][0][tokens.features_masks[0][0]]
    assert tokenizer.decode(answer) == riddles[0][1] + tokenizer.eos_token
    assert last_number(whole[-1]) < float(losses(whole)[0])
    with start(*arguments("killed")) as process:
        list(islice(process.stdout, 12))
        os.killpg(process.pid, signal.SIGKILL)
    (tmp_path / "killed/checkpoint-99").mkdir()  # As a kill in the middle of a save leaves it.
    resumed = run(*arguments("killed"))
    assert 0 < len(losses(resumed)) <= len(losses(whole)) - 10
    assert (losses(resumed), resumed[-1]) == (losses(whole)[-len(losses(resumed)) :], whole[-1])


def test_forecasting_learns_and_has_no_step_in_two_parts():
    aeon = Path(importlib.util.find_spec("aeon").origin).parent
    csv = aeon / "datasets/data/Daphnet_S06R02E0/S06R02E0.csv"
    repeating, model = map(last_number, run("forecast", csv))
    assert model < 0.7 * repeating
    example = runpy.run_path(str(ROOT / "examples/forecast.py"))
    train, test = (
        np.union1d(part.features["timestamp"][:], part.labels["timestamp.next"][:])
        for part in example["examples"](*example["series_in"](csv))
    )
    assert (len(train), len(test)) == (5632, 1408 - 64)
    assert train.max() < test.min()
