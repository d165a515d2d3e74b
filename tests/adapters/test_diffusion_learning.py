"""`diffusion_lm` on DistilBERT's real weights."""

import pytest
import torch

from tests.support import masked
from tests.support.runs import command, policy_for, rows
from vla_rl.records import Observation, Sampling

pytestmark = pytest.mark.learning

# What the prompt's own four digits earn in a random order. Any four digits earn 1/9.
SHUFFLED = 1 / 4


def test_distilbert_learns_to_reverse_digits(tmp_path):
    (result,) = command(
        "train", "config=distilbert_reverse", "reward={word_match: 1, exact_match: 0}", f"output={tmp_path}"
    )
    print(result, rows(tmp_path, "validation"))
    assert all(row["count"] == 200 for row in rows(tmp_path, "validation"))
    assert result["after"] >= max(result["before"], SHUFFLED) + 0.3
    assert max(row["logprob_gap"] for row in rows(tmp_path)) < 1e-3


def test_batched_log_probs_and_gradients_equal_a_naive_loop():
    policy = policy_for("adapter=diffusion_lm")
    adapter, plain = policy.adapter, masked.Plain(policy.adapter.config.model)
    questions = ["Reverse 9 3 8 6 to"] * 2 + ["The capital of France is"] * 2
    prompts = {question: adapter.encode(Observation.ask(question)) for question in questions}
    sampling = Sampling(range(4), max_new_tokens=4)
    decisions = policy.infer(lambda model: adapter.sample(model, [prompts[one] for one in questions], sampling))
    weights = [torch.randn(one.units, generator=torch.manual_seed(row)) for row, one in enumerate(decisions)]
    due = torch.cat(
        [plain.logprobs(text, one.action.token_ids, 4) for text, one in zip(questions, decisions, strict=True)]
    )
    (due * torch.cat(weights)).sum().backward()

    logprobs, ours = masked.scored(policy, decisions, 8, weights)
    theirs = masked.gradients(plain.model)
    assert ours.keys() == theirs.keys()
    gaps = {
        "sampled": (torch.cat([one.logprobs for one in decisions]) - due).abs().max().item(),
        "rescored": (torch.cat(logprobs) - due).abs().max().item(),
        "gradient": max((ours[name] - theirs[name]).abs().max().item() for name in theirs),
    }
    largest = max(one.abs().max().item() for one in theirs.values())
    print(gaps, {"largest gradient": largest})
    assert max(gaps["sampled"], gaps["rescored"]) < 1e-4 and gaps["gradient"] < 1e-4 * largest
