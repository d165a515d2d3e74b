"""`log.profile` traces the named steps on every rank."""

import gzip
import json

import pytest

from tests.support.runs import DIGITS, assert_same_run, refusal, train


def ranges(path):
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    assert any(event["name"] == "aten::addmm" for event in events)
    return [event["name"] for event in events if event.get("cat") == "user_annotation"]


def test_only_the_named_steps_are_traced_and_the_run_is_the_same(tmp_path):
    run = train(tmp_path / "traced", *DIGITS, "steps=4", "log.profile=[2,3,9]")
    traces = sorted((run / "profile").iterdir())
    assert [path.name for path in traces] == ["step-2-rank-0.json.gz", "step-3-rank-0.json.gz"]
    for names in map(ranges, traces):
        assert [names.count(phase) for phase in ("step", "sample", "reward", "update")] == [1] * 4
    assert_same_run(run, train(tmp_path / "plain", *DIGITS, "steps=4"))


def test_samplers_are_traced_under_their_rank_in_the_job(tmp_path):
    run = train(tmp_path, *DIGITS, "steps=2", "rollout.workers=1", "log.profile=[2]", ranks=2)
    learner, sampler = (set(ranges(run / "profile" / f"step-2-rank-{rank}.json.gz")) for rank in range(2))
    assert {"learner_idle", "update"} <= learner - sampler
    assert {"sampler_idle", "sample"} <= sampler - learner


@pytest.mark.parametrize("steps", ["[0]", "[3,-1]"])
def test_steps_below_one_are_refused(tmp_path, steps):
    assert "start at 1" in refusal("train", f"output={tmp_path}/run", *DIGITS, f"log.profile={steps}")
    assert not (tmp_path / "run").exists()


def test_a_trace_that_cannot_be_written_is_a_message(tmp_path):
    run = train(tmp_path, *DIGITS, "steps=1")
    (run / "profile").touch()
    assert "Cannot write" in refusal("train", f"output={run}", *DIGITS, "steps=2", "log.profile=[2]")
