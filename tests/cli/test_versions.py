"""The commands for a history."""

import re
from pathlib import Path

import mds
from tests.support import flip, speech


def test_append_log_and_prune(run):
    assert (
        run("append corpus a.mds --compression zstd").out == "corpus: version 1 has 12 examples\n"
    )
    assert run("append corpus a.mds a.mds -m", "More\x1b[2J").out.endswith("2 has 36 examples\n")
    first, second = mds.versions("corpus")
    lines = re.sub(" +", " ", run("log corpus").out).splitlines()
    assert lines[0] == "number version time (UTC) rows message"
    assert lines[2] == f"2 {second.version} {second.time:%Y-%m-%d %H:%M:%S} 36 More\\x1b[2J"
    assert run("log corpus --json").json()["versions"][0] == {
        "number": 1,
        "version": first.version,
        "time": first.time.isoformat(),
        "rows": 12,
        "message": None,
    }
    assert run("verify corpus").out == "ok: 36 stored rows in 2 files, no damage\n"
    run("reshard corpus -o corpus --shards 1 --force")
    assert run("info corpus --json").json()["compressions"] == ["zstd"]
    assert run("prune corpus").out == "corpus: deleted 2 versions, kept 1\n"
    assert "version 1 was pruned" in run("info corpus --version 1", code=1).err
    assert "only a shard set has versions" in run("log a.mds", code=1).err


def test_commands_that_read_take_a_version(run):
    name = speech(3).commit("corpus").version
    mds.append("corpus", speech(4))
    assert f"version {name}, number 1" in re.sub(" +", " ", run("info corpus --version 1").out)
    found = run(f"info corpus --version {name} --json").json()
    assert (found["examples"], found["version"], found["version_number"]) == (3, name, 1)
    run("convert corpus --version 1 -o old.mds")
    assert mds.load("old.mds") == speech(3)
    assert "row 3" not in run("head corpus --version 1").out


def test_diff_compares_two_versions(run):
    fix = mds.MultiDataSet({"id": [2], "speaker": ["ann"]})
    speech(4).commit("corpus").select([3, 2, 1]).update(fix, on="id").commit("corpus")
    assert run("diff corpus --version 1", code=1).out == "examples: 4 != 3\n"
    assert run("diff corpus --version 1 --version 2 --key utt", code=1).out.splitlines() == [
        "only in the first: 1 row: 'u0'",
        "field 'speaker': 1 of 3 rows differ, first at key 'u2': 2 != 0",
    ]
    assert run("diff corpus --version 2").out.startswith("equal")
    for line in ("diff corpus", "diff corpus --version 1 --version 1 --version 1"):
        assert "two sets, or one or two versions" in run(line, code=2).err


def test_verify_goes_on_past_a_damaged_manifest_and_speaks_the_shell(run):
    for _ in range(3):
        mds.append("corpus", speech(2))
    flip(Path("corpus/mds-versions/00000002.json"), 400)
    result = run("verify corpus", code=1)
    assert (result.out, "opens with --version 1" in result.err) == ("1 failed, 3 intact\n", True)
