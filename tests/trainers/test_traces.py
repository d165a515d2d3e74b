"""GRPO from recorded traces, against the same update written out with plain transformers."""

import json
import re

import pytest
import torch
import transformers

from tests.support.runs import STEADY, TOYS, assert_same_run, command, in_process, refusal, rows, train, write_rows


def trace(group, reward, *replies, **extra):
    messages = []
    for reply in replies:
        messages += [{"role": "user", "content": f"Ask {group}"}, {"role": "assistant", "content": reply, **extra}]
    return {"messages": messages, "reward": reward, "group": group}


def plain_logprobs(network, words, row):
    """Of each assistant turn and its end token, from one pass over the whole conversation."""
    ids, trained = [], []
    for message in row["messages"]:
        head, body = (words.encode(text) for text in (f"<|im_start|>{message['role']}\n", message["content"]))
        ids += [*head, *body, *words.encode("<|im_end|>\n")]
        trained += [False] * len(head) + [message["role"] == "assistant"] * (len(body) + 1) + [False]
    ids = torch.tensor(ids)
    logprobs = network(ids[None]).logits[0, :-1, : len(words)].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return logprobs[torch.tensor(trained[1:])]


@pytest.mark.parametrize("ratio", ["token", "trace"])
@pytest.mark.parametrize("recorded", [False, True])
def test_the_loss_and_gradient_are_the_formula_s(model, model_folder, tmp_path, ratio, recorded):
    network = transformers.AutoModelForCausalLM.from_pretrained(model_folder("llama"))
    words = transformers.AutoTokenizer.from_pretrained(model_folder("llama"))
    traces = [trace(1, 1.0, "yes", "and so"), trace(1, 0.0, "no"), trace(1, 0.25, "yes", "but")]
    rewards, losses = torch.tensor([one["reward"] for one in traces]), []
    for row, advantage in zip(traces, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
        now = plain_logprobs(network, words, row)
        old = now.detach() + recorded * 0.4 * torch.arange(len(now)).cos()
        turns = row["messages"][1::2]
        for turn, part in zip(turns, old.split([len(one["content"]) + 1 for one in turns]), strict=True):
            turn |= {"logprobs": part.tolist()} if recorded else {}
        r = (now - old if ratio == "token" else (now - old).mean()).exp()
        losses.append(-torch.minimum(r * advantage, r.clamp(0.8, 1.2) * advantage).mean())
    loss = torch.stack(losses).mean()
    loss.backward()

    path = write_rows(tmp_path / "traces.jsonl", traces)
    settings = ["data=traces", f"data.path={path}", "steps=1", "rollout.groups=1", "micro_batch=2"]
    settings += ["loss.ratio=sample_mean"] if ratio == "trace" else []
    (metrics,) = rows(train(tmp_path / "run", *model("llama"), *settings))
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in network.parameters()])
    assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3, abs=1e-5)
    assert (metrics["trace_drift"] > 0.1) == recorded
    assert (metrics["clip_share"] > 0) == (recorded and ratio == "token")


@pytest.fixture
def pairs(tmp_path):
    traces = [trace(group, float(reply == "good"), reply, "ok") for group in range(3) for reply in ("good", "poor!")]
    return ["data=traces", f"data.path={write_rows(tmp_path / 'pairs.jsonl', traces)}", "rollout.groups=3", STEADY]


def test_old_logprobs_that_are_absent_stay_the_starting_policy_s_through_a_resume(model, pairs, tmp_path):
    settings = [*model("llama"), *pairs, "optim.lr=1e-3", "micro_batch=3"]
    whole = train(tmp_path / "whole", *settings, "steps=4")
    drift = [row["trace_drift"] for row in rows(whole)]
    assert drift[0] < 1e-5 and min(drift[1:]) > 0.1 and rows(whole)[-1]["clip_share"] > 0
    assert_same_run(whole, train(train(tmp_path / "cut", *settings, "steps=2"), *settings, "steps=4"))
    assert_same_run(whole, train(tmp_path / "ranks", *settings, "steps=4", "parallel=fsdp", ranks=2))


@pytest.mark.parametrize(
    ("name", "env"), [("qwen2_5_vl", ["env=grid", "env.image_size=28"]), ("llama", [f"env={TOYS}:Talk"])]
)
def test_a_policy_s_own_recorded_episodes_score_as_they_were_drawn(model, tmp_path, name, env):
    sampling = ["rollout.max_new_tokens=4", "validation.temperature=1", "record.samples=3", "record.episodes=6"]
    (recorded,) = command("record", *model(name), *env, "env.max_steps=3", *sampling, f"output={tmp_path}/traces")
    traces = rows(tmp_path / "traces", "episodes")
    assert [row["group"] for row in traces] == [0, 0, 0, 1, 1, 1] and "logprobs" in traces[0]["completion"][0]
    path = write_rows(tmp_path / "traces" / "varied.jsonl", [row | {"reward": n} for n, row in enumerate(traces)])
    run = train(tmp_path / "run", *model(name), "data=traces", f"data.path={path}", "steps=1", "rollout.groups=2")
    (metrics,) = rows(run)
    assert recorded["episodes"] == metrics["samples"] == 6 and metrics["trace_drift"] < 1e-5 < metrics["grad_norm"]
    assert metrics["tokens"] == sum(len(turn.get("token_ids", ())) for row in traces for turn in row["completion"])


def test_traces_that_teach_nothing_are_named_and_counted(model, tmp_path):
    good = [trace(group, reward, "a" * reward) for group in (7, "8") for reward in (1, 2)]
    good += [trace("7", 3, "c"), trace(8.0, 3, "c"), trace(8, 4, "long " * 300)]
    bad = [trace(9, 1, "alone"), trace(7, None, "b"), {"messages": good[0]["messages"][:1], "reward": 1, "group": 7}]
    path = write_rows(tmp_path / "traces.jsonl", good + bad)
    settings = ["data=traces", f"data.path={path}", "steps=1", "rollout.groups=2"]
    code, _, log = in_process("train", *model("llama"), *settings, f"output={tmp_path}/run")
    (metrics,) = rows(tmp_path / "run")
    assert (code, metrics["skipped_traces"], metrics["failed"], metrics["reward"]) == (0, 3, 1, 2)
    for line, reason in ((7, "1501 tokens|context"), (8, "alone"), (9, "no reward"), (10, "no assistant turn")):
        assert re.search(rf"line {line}\b.*({reason})", log)


def test_malformed_calls_in_traces_are_counted(model, tmp_path):
    calls = [{"name": "go"}, {"name": "fly"}, {"name": "go", "arguments": "{oops"}]
    traces = [trace(1, n, "", tool_calls=[call]) for n, call in enumerate(calls)] + [trace(1, 0, "<tool_call>{oops")]
    path = write_rows(tmp_path / "traces.jsonl", [row | {"tools": [{"name": "go"}]} for row in traces])
    settings = ["data=traces", f"data.path={path}", "steps=1", "rollout.groups=1"]
    (metrics,) = rows(train(tmp_path / "run", *model("llama"), *settings))
    assert (metrics["tool_calls"], metrics["malformed_tool_calls"], metrics["skipped_traces"]) == (1, 2, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: row.update(group=json.dumps(row)), "alone in the group"),
        (lambda row: row.pop("group"), "line 1: no group"),
        (lambda row: row.update(reward="high"), "line 1: reward must be a finite number"),
        (lambda row: row["messages"][1].update(logprobs=[-1.0]), "has 1 logprobs, but 2 tokens"),
        (lambda row: row["messages"][1].update(logprobs=[0.5, 0.5]), "up to 0"),
        (lambda row: row["messages"][1].update(token_ids=[9, 258]), "do not spell"),
        (lambda row: row["messages"][1].update(token_ids=[10**6]), "do not spell"),
        (lambda row: row["messages"][1].update(tool_calls=[{"name": "f", "arguments": "{"}]), "line 1: a tool call"),
    ],
)
def test_a_file_that_cannot_be_learned_from_is_refused(model, tmp_path, change, message):
    traces = [trace(1, 0, "a"), trace(1, 1, "b")]
    for row in traces:
        change(row)
    path = write_rows(tmp_path / "traces.jsonl", traces)
    assert message in refusal("train", *model("llama"), "data=traces", f"data.path={path}", f"output={tmp_path}/run")
