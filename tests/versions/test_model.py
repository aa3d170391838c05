"""Random commits, appends, updates, views and prunes, against lists of dicts.

Every value is a token that is never used again, so a search of the folder's bytes tells what is
stored, and how often.
"""

import itertools
import random
import re
from collections import Counter

import numpy as np
import pytest

import mds
from tests.support import sampled

TOKEN = re.compile(rb"<[a-z]+[0-9]{5}>")


def to_set(rows, names=("audio", "text", "speaker")):
    speakers = sorted({row["speaker"] for row in rows if "speaker" in names} - {None})
    fields = {"id": np.array([row["id"] for row in rows], "S9")}
    for name in names:
        values = [row[name] for row in rows]
        mask = [each is not None for each in values] if None in values else None
        if name == "audio":
            samples = [np.frombuffer(each.encode(), np.uint8) for each in values]
            fields[name] = mds.Ragged.from_rows(samples, np.uint8)
        elif name == "speaker":
            codes = [speakers.index(each) if each else -1 for each in values]
            fields[name] = mds.Field(np.array(codes, int), classes=speakers)
        else:
            texts = np.array([each or "" for each in values], np.dtypes.StringDType())
            fields[name] = mds.Field(texts, mask=mask)
    return mds.MultiDataSet(fields, metadata=[row.get("note") for row in rows])


def to_rows(data):
    data = data.copy()
    columns = {name: data.column(name) for name in data.schema if name != "audio"}
    columns = {name: each.tolist() for name, each in columns.items()}
    columns["id"] = [each.decode() for each in columns["id"]]
    columns["audio"] = [each.tobytes().decode() for each in data.features["audio"]]
    columns["note"] = list(data.metadata)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class Machine:
    def __init__(self, folder, seed):
        self.folder, self.random, self.tokens = (
            folder / "corpus",
            random.Random(seed),
            itertools.count(),
        )
        self.versions, self.names, self.views, self.speakers = {}, {}, {}, []
        self.has_copies = False
        if seed % 2:
            mds.reshard(to_set(rows := self.new_rows()), self.folder, shards=2, sync=False)
            self.note(mds.open(self.folder), rows)
        else:
            self.note(mds.append(self.folder, to_set(rows := self.new_rows()), sync=False), rows)

    def token(self, kind):
        return f"<{kind}{next(self.tokens):05}>"

    def value(self, name):
        if name == "speaker" and self.speakers and self.random.random() < 0.6:
            return self.random.choice([*self.speakers[-3:], None])
        if name == "speaker":
            self.speakers.append(self.token(name))
            return self.speakers[-1]
        return None if name == "text" and self.random.random() < 0.1 else self.token(name)

    def new_rows(self):
        names = ["id", "audio", "text", "speaker", "note", *self.extra_fields()]
        return [{n: self.value(n) for n in names} for _ in range(self.random.randint(1, 5))]

    def extra_fields(self):
        return ["extra"] if self.versions and "extra" in self.open().schema else []

    def some(self, rows):
        return sorted(self.random.sample(range(len(rows)), self.random.randint(1, len(rows))))

    @property
    def rows(self):
        return self.versions[max(self.versions)]

    def open(self):
        return mds.open(self.folder)

    def note(self, committed, rows):
        number = max(self.versions, default=0) + 1
        self.versions[number], self.names[number] = rows, committed.version
        assert to_rows(committed) == rows

    def commit(self, data, rows):
        self.note(data.commit(self.folder, sync=False), rows)

    def append(self):
        data = to_set(rows := self.new_rows(), ["audio", "text", "speaker", *self.extra_fields()])
        self.note(mds.append(self.folder, data, sync=False), self.rows + rows)

    def merge(self):
        data = to_set(rows := self.new_rows(), ["audio", "text", "speaker", *self.extra_fields()])
        self.commit(mds.open([data, self.open()]), rows + self.rows)

    def update(self):
        data, rows = self.open(), list(self.rows)
        for _ in range(self.random.choice([1, 1, 2, 20])):  # So many are flattened.
            names = self.random.sample(["audio", "text", "speaker"], self.random.randint(1, 2))
            for number in (chosen := self.some(rows)[:3]):
                rows[number] = rows[number] | {name: self.value(name) for name in names}
            data = data.update(to_set([rows[n] for n in chosen], names).shuffle(0), on="id")
        self.commit(data, rows)

    def drop(self):
        kept = self.some(self.rows)
        self.commit(self.open().select(kept), [self.rows[n] for n in kept])

    def shuffle(self):
        order = self.random.sample(range(len(self.rows)), len(self.rows))
        self.commit(self.open().select(order), [self.rows[n] for n in order])

    def trim(self):
        self.commit(trimmed := self.open().trim_classes(), self.rows)
        assert set(trimmed.fields["speaker"].classes) == {r["speaker"] for r in self.rows} - {None}

    def add_or_remove_a_field(self):
        if self.extra_fields():
            rows = [{k: v for k, v in row.items() if k != "extra"} for row in self.rows]
            self.commit(self.open().replace(features={"extra": None}), rows)
            return
        rows = [row | {"extra": self.token("extra")} for row in self.rows]
        self.commit(self.open().join(to_set(rows, ["extra"]).shuffle(1), on="id"), rows)

    def swap_names(self):
        if self.extra_fields():
            rows = [row | {"text": row["extra"], "extra": row["text"]} for row in self.rows]
            self.commit(self.open().rename({"text": "extra", "extra": "text"}), rows)

    def restore(self):
        number = self.random.choice(list(self.versions))
        self.commit(mds.open(self.folder, version=number), self.versions[number])

    def compact(self):
        if max(self.versions) > 1:
            self.note(mds.reshard(self.folder, self.folder, shards=2, sync=False), self.rows)
            self.has_copies = True

    def save_view(self):
        chosen, path = self.some(self.rows), self.folder.with_name(f"{len(self.views)}.view")
        self.open().select(chosen).save_view(path, sync=False)
        self.views[path] = [self.rows[n] for n in chosen], False

    def prune(self):
        mds.prune(self.folder, keep=(keep := self.random.randint(1, 3)))
        self.versions = dict(list(self.versions.items())[-keep:])
        self.views = {path: (rows, True) for path, (rows, _) in self.views.items()}
        self.has_copies &= keep > 1
        allowed = {
            value for rows in self.versions.values() for row in rows for value in row.values()
        }
        for number in self.versions:
            allowed.update(mds.open(self.folder, version=number).fields["speaker"].classes)
        assert set(self.stored()) == allowed - {None}

    def stored(self):
        files = (path.read_bytes() for path in self.folder.rglob("*") if path.is_file())
        return Counter(token.decode() for data in files for token in TOKEN.findall(data))

    def check(self):
        listed = [(each.number, each.version, each.rows) for each in mds.versions(self.folder)]
        assert listed == [(n, self.names[n], len(rows)) for n, rows in self.versions.items()]
        for number, rows in self.versions.items():
            assert to_rows(mds.open(self.folder, version=number)) == rows
        assert to_rows(mds.open(self.folder, version=self.open().version)) == self.rows
        for path, (rows, may_be_pruned) in self.views.items():
            try:
                assert to_rows(mds.open(path)) == rows
            except mds.SourceChangedError as error:
                assert may_be_pruned and "pruned" in str(error)  # noqa: PT017, PT018
        copied = {token for token, count in self.stored().items() if count > 1}
        assert self.has_copies or all(token.startswith("<speaker") for token in copied)


@pytest.mark.parametrize("seed", sampled(range(12), every=6))
def test_every_version_that_is_left_is_right(tmp_path, seed):
    machine = Machine(tmp_path, seed)
    steps = [machine.append, machine.update, machine.prune] * 2
    steps += [machine.merge, machine.drop, machine.shuffle, machine.trim, machine.restore]
    steps += [machine.add_or_remove_a_field, machine.swap_names, machine.compact, machine.save_view]
    for step in machine.random.choices(steps, k=25):
        step()
        machine.check()
    mds.verify(machine.folder)
