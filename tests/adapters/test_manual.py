import re
from pathlib import Path

from tests.support.runs import rows, train


def test_the_adapter_in_the_manual_trains(tmp_path):
    page = (Path(__file__).parents[2] / "docs/adapters.md").read_text()
    (tmp_path / "digit.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    metrics = rows(train(tmp_path / "run", f"adapter={tmp_path}/digit.py:Digit", "data=count", "steps=5"))
    assert max(row["logprob_gap"] for row in metrics) < 1e-4 < max(row["grad_norm"] for row in metrics)
