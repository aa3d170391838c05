"""Two Ray nodes on loopback, with an S3 server as their shared storage."""

import os
import re
import signal
import time
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import example, given

import mds
from mds.dataset.sets import in_memory, source_of
from mds.storage.shards.replacing import ReplacingJob
from tests.support import ROOT, speech, strategies
from tests.support.arguments import check_refused, parameters_of
from tests.support.servers import ray_cluster
from tests.support.shards import files, shuffled


@pytest.fixture(scope="module", autouse=True)
def ray():
    with ray_cluster.cluster(nodes=2):
        import ray

        yield ray


def mortal_job(log, nodes=1):
    """A job whose workers note their node, and one of which is killed inside its second shard.

    Shard 0 keeps its node busy until this many have had a shard, or one could take them all.
    """
    log = str(log)

    class MortalJob(ReplacingJob):
        def write_shard(self, number, schema, parts):
            import ray

            def watched():
                for part in parts:
                    yield part
                    if number == 1 and not os.path.exists(f"{log}.killed"):
                        os.mkdir(f"{log}.killed")
                        os.kill(os.getpid(), signal.SIGKILL)

            with open(log, "a") as file:
                print(number, ray.get_runtime_context().get_node_id(), file=file)
            deadline = time.monotonic() + 60
            while number == 0 and time.monotonic() < deadline:
                if len(set(Path(log).read_text().split()[1::2])) >= nodes:
                    break
                time.sleep(0.05)
            return super().write_shard(number, schema, watched())

    return MortalJob


def test_a_shuffle_outlives_a_killed_worker(bucket, tmp_path, monkeypatch):
    options = {"storage_options": bucket.options}
    parts = [speech(100, steps, first=100 * n) for n, steps in enumerate([3, 5, 4])]
    for number, part in enumerate(parts):
        part.save(f"{bucket.url}/in/{number}.mds", **options)
    monkeypatch.setattr(
        "mds.storage.shards.replacing.ReplacingJob", mortal_job(tmp_path / "log", nodes=2)
    )
    result = mds.reshard(
        f"{bucket.url}/in",
        f"{bucket.url}/out",
        shards=12,
        shuffle=True,
        seed=7,
        executor="ray",
        memory=30_000,
        **options,
    )
    shards, nodes = zip(*map(str.split, (tmp_path / "log").read_text().splitlines()), strict=True)
    assert Counter(shards)["1"] == 2
    assert len(set(nodes)) == 2
    assert sorted(result.labels["id"]) == list(range(300))
    assert result == shuffled(mds.merge(parts), 7)
    assert len(objects(bucket, "out")) == 13


def objects(bucket, folder):
    import s3fs

    return s3fs.S3FileSystem(skip_instance_cache=True, **bucket.options).find(
        f"{bucket.url}/{folder}"
    )


def test_a_shard_set_on_s3_is_replaced_whole(bucket):
    url, options = f"{bucket.url}/set", {"storage_options": bucket.options}
    speech(1).save(f"{url}/mine.mds", **options)
    old = mds.reshard(speech(12), url, shards=3, **options)
    with pytest.raises(mds.SchemaError, match=r"would not include late\.mds"):
        speech(1).save(f"{url}/late.mds", **options)
    assert old[:4] == speech(12)[:4]
    assert mds.reshard(url, url, shards=2, executor="ray", **options) == speech(12)
    assert len(objects(bucket, "set")) == 4
    with pytest.raises(mds.SourceChangedError):
        old[4:]
    with pytest.raises(FileExistsError, match="folder of its own"):
        mds.reshard(url, f"{url}/mine.mds", shards=2, **options)


def test_a_worker_s_error_arrives_as_it_is(tmp_path):
    mds.reshard(speech(12), tmp_path / "in", shards=3)
    next(tmp_path.glob("in/*/00001.mds")).unlink()
    with pytest.raises(mds.CorruptFileError, match=r"^\S+00001\.mds: this shard is missing"):
        mds.reshard(tmp_path / "in", tmp_path / "out", shards=6, executor="ray")
    assert files(tmp_path / "out") == []


def test_everything_survives_map_batches_and_a_killed_worker(bucket, tmp_path, monkeypatch):
    def louder(batch):
        return {**batch, "audio": batch["audio"] * 2}

    data, options = speech(60), {"storage_options": bucket.options}
    mds.reshard(data, f"{bucket.url}/in", shards=4, **options)
    monkeypatch.setattr("mds.storage.shards.replacing.ReplacingJob", mortal_job(tmp_path / "log"))
    dataset = mds.ray.read(f"{bucket.url}/in", **options).map_batches(louder, batch_size=7)
    result = mds.ray.write(dataset, f"{bucket.url}/out", **options)
    assert (tmp_path / "log.killed").exists()
    assert mds.diff(result, data.replace(features={"audio": data.features["audio"] * 2})) == []


def test_columns_come_and_go(tmp_path):
    def count(batch):
        utterances = [msgspec.msgpack.decode(item)["utt"] for item in batch["mds.metadata"]]
        lengths = np.array([len(row) for row in batch["tokens"]])
        return {"speaker": batch["speaker"], "utt": utterances, "length": lengths}

    data = speech(12)
    dataset = mds.ray.read(data).map_batches(count).materialize()
    assert mds.ray.write(dataset, tmp_path, labels="length", shard_rows=12) == mds.MultiDataSet(
        {"utt": [f"u{i}" for i in range(12)]},
        {"speaker": data.fields["speaker"], "length": data.features["tokens"].lengths},
        attrs=data.attrs,
    )
    assert len(list(tmp_path.glob("*/*.mds"))) == 1


def test_any_ray_dataset_can_be_written(ray, tmp_path):
    dataset = ray.data.from_items(
        [{"words": [1, 2], "y": 0}, {"words": [3], "y": 1}], override_num_blocks=1
    )
    labels = {"y": mds.Field([0, 1], classes=["no", "yes"])}
    expected = mds.MultiDataSet({"words": mds.Ragged.from_rows([[1, 2], [3]])}, labels)
    assert mds.ray.write(dataset, tmp_path, like=mds.MultiDataSet(labels=labels)) == expected


def test_no_rows_keep_their_schema(tmp_path):
    assert mds.ray.write(mds.ray.read(speech(3)[:0]), tmp_path) == speech(3)[:0]


def test_a_refused_write_leaves_the_earlier_set(ray, tmp_path):
    def coded(*classes):
        return mds.MultiDataSet(labels={"y": mds.Field([0, 1], classes=classes)})

    mds.reshard(speech(12), tmp_path, shards=2)
    before = files(tmp_path)
    mixed = mds.ray.read(coded("a", "b")).union(mds.ray.read(coded("b", "a")))
    with pytest.raises(mds.SchemaError, match="another schema"):
        mds.ray.write(mixed, tmp_path)
    uneven = ray.data.from_numpy([np.zeros((2, 3)), np.zeros((2, 4))])
    with pytest.raises(mds.SchemaError, match=r"the shape is .* in shard"):
        mds.ray.write(uneven, tmp_path)
    assert files(tmp_path) == before
    assert mds.open(tmp_path) == speech(12)


@given(strategies.datasets().filter(len))
@example(mds.MultiDataSet(mds.Ragged(np.array([], "U2"), [0, 0])))
def test_every_kind_of_field_survives_ray_s_conversions(data):
    from ray.data.block import BlockAccessor

    from mds.ray.batches import Template, from_batch, to_block

    block = to_block(source_of(data))
    for _ in range(2):
        batch = BlockAccessor.for_block(block).to_numpy()
        rows = from_batch(batch, Template(data.schema, frozenset(), None))
        assert mds.diff(in_memory(rows), data) == []
        block = BlockAccessor.batch_to_block(batch)


def test_the_manual_s_examples_run(tmp_path, monkeypatch):
    """Those that need a cluster too, which the test of all pages leaves out."""
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/scaling.md").read_text()
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert names["result"].schema == mds.open("train").schema


@parameters_of("mds.ray.")
def test_a_wrong_argument_is_named(tmp_path, name, parameter):
    good = {"sources": speech()}
    if name == "mds.ray.write":
        good = {"dataset": mds.ray.read(**good), "folder": tmp_path}
    check_refused(getattr(mds.ray, name.removeprefix("mds.ray.")), good, name, parameter)


def test_strings_and_loss_masks_survive_map_batches(tmp_path):
    data = mds.load(ROOT / "fixtures/v1_1/strings.mds")
    data = data.replace(labels=dict(mds.load(ROOT / "fixtures/v1_1/ragged-masks.mds").fields))
    dataset = mds.ray.read(data).map_batches(lambda batch: batch, batch_size=2)
    assert mds.diff(mds.ray.write(dataset, tmp_path, block_bytes=16), data) == []


def test_text_of_fixed_width_keeps_its_width(tmp_path):
    words = np.array([["a", "bc"], ["def", ""]])
    data = mds.MultiDataSet({"words": words, "lists": mds.Ragged(words.ravel(), [0, 1, 4])})
    dataset = mds.ray.read(data).map_batches(lambda batch: batch)
    assert mds.diff(mds.ray.write(dataset, tmp_path), data) == []


def test_a_task_with_no_items_takes_the_others_type(ray, tmp_path):
    def boxes(batch):
        column = np.empty(len(batch["id"]), object)
        column[:] = [np.arange(i // 2, dtype=np.int32).tolist() for i in batch["id"]]
        return {"id": batch["id"], "boxes": column}

    dataset = ray.data.range(4, override_num_blocks=2).map_batches(boxes, batch_size=None)
    written = mds.ray.write(dataset, tmp_path).load()
    written = written[written.features["id"].argsort()]
    assert written.features["boxes"] == mds.Ragged.from_rows([[], [], [0], [0]])
    assert b'"itemless-parts"' in (tmp_path / "mds-shards.json").read_bytes()


def test_map_goes_on_after_an_error_and_a_killed_worker(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("ray.cancel", lambda *_: pytest.fail("it can abort the driver"))
    options, marks = {"storage_options": bucket.options}, str(tmp_path)
    lazy = mds.reshard(speech(40), f"{bucket.url}/in", shards=3, **options)

    def counted(batch):
        first = batch.labels["id"][0]
        if first in (10, 30) and not os.path.exists(mark := f"{marks}/{first}"):
            os.mkdir(mark)
            os.kill(os.getpid(), signal.SIGKILL) if first == 10 else int("thirty")
        return {"count": batch.features["tokens"].lengths}

    options |= {"batch_size": 5, "out": f"{bucket.url}/out.mds", "executor": "ray"}
    with pytest.raises(ValueError, match=r"(?s)thirty.*on rows 30-34"):
        lazy.map(counted, **options)
    result = lazy.map(counted, resume=True, **options)
    assert result == mds.MultiDataSet({"count": np.arange(40) % 4})
    assert (tmp_path / "10").exists()
    assert list((tmp_path / "cache/mds").iterdir()) == []
