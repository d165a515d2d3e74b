import pytest

from tests.support.runs import command, refusal, write_rows


@pytest.mark.parametrize(("holdout", "count"), [(0, 0), (1, 1), (3, 3), (0.25, 5), (0.001, 1), (0.999, 19)])
def test_a_holdout_is_a_count_or_a_share(tmp_path, holdout, count):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": str(number)} for number in range(20)])
    assert command("check-data", f"data.path={path}", f"data.holdout={holdout}")[0]["held_out"] == {"rows": count}


def test_a_holdout_that_is_neither_is_refused(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "a"}])
    assert "a share below 1" in refusal("check-data", f"data.path={path}", "data.holdout=2.5")
