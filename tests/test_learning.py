"""The shipped recipes on real weights. They download their models, and take up to 20 minutes each on 2 cores."""

import pytest

from tests.support.runs import command, rows


@pytest.mark.learning
@pytest.mark.parametrize(("recipe", "gain"), [("smollm2_text", 0.3), ("smolvlm_count", 0.2)])
def test_a_recipe_raises_held_out_reward(tmp_path, recipe, gain):
    (result,) = command("train", f"config={recipe}", f"output={tmp_path}")
    print(result)
    assert all(row["count"] >= 100 for row in rows(tmp_path, "validation"))
    assert result["after"] >= result["before"] + gain
    assert max(row["logprob_gap"] for row in rows(tmp_path)) < 1e-3
