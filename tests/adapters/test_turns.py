"""Episodes of many turns: each token is trained under the context it was drawn in, and a history is computed once."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.adapters.test_scoring import VLMS, gradients, rescore
from tests.support import tiny
from tests.support.robots import pool
from tests.support.runs import TOYS, end_often, policy_for
from vla_rl import Env, Observation, Sampling, Task, Transition, UserError
from vla_rl.envs.grid import Grid
from vla_rl.rollout.collector import Collector

GRID = ["env=grid", "env.image_size=56"]
# SmolVLM's form: a space that is the model's to write, and no space before a picture.
SPACED = (
    "{% for message in messages %}{{ message.role | capitalize }}"
    "{{ ':' if message.content[0].type == 'image' else ': ' }}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Qwen3's form: the opening of a new reply is not that of a past one.
THINKING = tiny.TEMPLATE.replace("assistant{{ '\\n' }}{% endif %}", "assistant{{ '\\n' }}<think>{% endif %}")


class Forgetful(Grid):
    """Shows the last two turns only."""

    def step(self, action):
        moved = super().step(action)
        seen = moved.observation
        return moved._replace(observation=replace(seen, messages=seen.messages[-3:], images=seen.images[-2:]))


class Uneven(Env):
    """What it says, and for how long, depends on the replies."""

    in_process = True

    def reset(self, seed):
        self.seen = Observation.ask(f"Start {seed}")
        return self.seen

    def step(self, action):
        self.seen = self.seen.answered(action).then("On" * (1 + action.token_ids[0] % 3))
        return Transition(self.seen, len(action), action.token_ids[0] % 3 == 0 or len(self.seen.messages) > 8)


def play(policy, *env, tasks=2, size=3, **sampling):
    collector = Collector(policy.adapter, 64, envs=pool(*env))
    starts = {draw: Task(f"start {draw}", seed=draw) for draw in range(tasks)}
    settings = Sampling(**{"max_new_tokens": 5, "temperature": 0.8} | sampling)
    groups = policy.infer(lambda model: collector.act(model, starts, size, settings, 0))
    episodes = [episode for group in groups for episode in group.episodes]
    assert not any(episode.error for episode in episodes)
    return episodes


def decisions_of(episodes):
    return [decision for episode in episodes for decision in episode.decisions]


def assert_equals_plain_rows(settings, env, shared=True, **sampling):
    plain, fast = (end_often(policy_for(*settings, "lora.rank=0", f"adapter.packing={on}")) for on in (False, True))
    expected, found = (decisions_of(play(policy, *env, **sampling)) for policy in (plain, fast))
    assert [one.action.token_ids for one in found] == [one.action.token_ids for one in expected]
    assert [one.prompt.length for one in found] == [len(one.prompt.ids) for one in expected]
    assert any(one.prompt.after for one in found) == shared
    sampled = torch.cat([one.logprobs for one in expected])
    for logprobs in (torch.cat([one.logprobs for one in found]), rescore(fast, found).logprobs):
        torch.testing.assert_close(logprobs, sampled, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients(fast, found), gradients(plain, expected), atol=2e-5, rtol=1e-3)
    return found


def with_template(folder, template, copy):
    (shutil.copytree(folder, copy) / "chat_template.jinja").write_text(template)
    return f"adapter.model={copy}"


@pytest.mark.parametrize("name", VLMS)
def test_a_shared_history_with_images_equals_plain_rows(model, name):
    found = assert_equals_plain_rows(model(name), [*GRID, "env.max_steps=3"])
    assert {one.truncated for one in found} == {True, False} and any(one.units == 1 for one in found)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_episodes_of_uneven_length_equal_plain_rows(model, name):
    assert_equals_plain_rows(model(name), [f"env={TOYS}:Talk"])


@pytest.mark.parametrize("sampling", [{}, {"top_k": 2, "max_new_tokens": 2}])
def test_siblings_that_part_late_equal_plain_rows(model, sampling):
    assert_equals_plain_rows(model("llama"), [f"env={__file__}:Uneven"], size=6, **sampling)


def test_a_template_that_puts_a_space_before_a_reply_is_shared_too(model_folder, tmp_path):
    settings = ["adapter=vlm", with_template(model_folder("idefics3"), SPACED, tmp_path / "model")]
    assert_equals_plain_rows(settings, [*GRID, "env.max_steps=3"])


def test_a_template_that_rewrites_the_past_is_scored_as_it_was_sampled(model_folder, tmp_path):
    settings = ["adapter=causal_lm", with_template(model_folder("llama"), THINKING, tmp_path / "model")]
    assert_equals_plain_rows(settings, [f"env={TOYS}:Talk"], shared=False)


def test_an_env_that_forgets_is_scored_as_it_was_sampled(model):
    found = assert_equals_plain_rows(model("qwen2_5_vl"), [f"env={__file__}:Forgetful", GRID[1], "env.max_steps=4"])
    assert found[1].prompt.after and not found[2].prompt.after


def test_only_sampled_tokens_are_scored_and_as_plain_transformers_scores_them(model, model_folder):
    policy = policy_for(*model("llama"))
    (episode,) = play(policy, f"env={TOYS}:Talk", tasks=1, size=1, temperature=1.0)
    first, second = (list(one.action.token_ids) for one in episode.decisions)
    words = transformers.AutoTokenizer.from_pretrained(model_folder("llama"))
    opening = words.encode("<|im_start|>user\nStart 0<|im_end|>\n<|im_start|>assistant\n")
    between = words.encode("<|im_end|>\n<|im_start|>user\nMore<|im_end|>\n<|im_start|>assistant\n")
    ids = torch.tensor(opening + first + between + second)
    sampled = torch.tensor([0] * len(opening) + [1] * len(first) + [0] * len(between) + [1] * len(second)).bool()
    logits = transformers.AutoModelForCausalLM.from_pretrained(model_folder("llama"))(ids[None]).logits[0, :-1]
    plain = logits[:, : len(words)].log_softmax(-1).gather(1, ids[1:, None])[sampled[1:], 0]
    torch.testing.assert_close(rescore(policy, episode.decisions).logprobs, plain, atol=1e-4, rtol=0)


def test_each_token_and_picture_of_an_episode_goes_through_the_model_once(model):
    policy, fed, pictures = policy_for(*model("qwen2_5_vl"), "lora.rank=0"), [], []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: fed.append(ids[0].numel()))
    policy.model.model.visual.register_forward_hook(lambda _, patches, __: pictures.append(len(patches[0]) // 16))
    decisions = play(policy, *GRID, tasks=1, size=1)[0].decisions
    whole = decisions[-1].prompt.length + decisions[-1].units - 1
    assert (len(decisions), sum(fed), pictures) == (8, whole, [1] * 8)
    assert not any(one.memory for one in decisions), "keys and values must not outlive the episode"
    fed.clear(), pictures.clear()
    assert [list(one.rows) for one in policy.adapter.plan(decisions, 1)] == [list(range(8))]
    gradients(policy, decisions)
    assert (fed, pictures) == ([whole], [8])


def test_eight_turns_cost_the_update_about_one_pass_over_the_final_context(model):
    flops = {}
    for packing in (True, False):
        policy = policy_for(*model("qwen2_5_vl"), "lora.rank=0", f"adapter.packing={packing}")
        decisions = play(policy, *GRID, tasks=1, size=1)[0].decisions
        assert len(decisions) == 8
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            gradients(policy, decisions if packing else decisions[-1:])
        flops[packing] = counter.get_total_flops()
    print(flops)
    assert flops[True] < 1.1 * flops[False]


def test_plain_rows_refuse_a_turn_that_holds_only_what_is_new(model):
    decisions = decisions_of(play(policy_for(*model("qwen2_5_vl")), *GRID, tasks=1, size=1))
    with pytest.raises(UserError, match="sampled with packing"):
        rescore(policy_for(*model("qwen2_5_vl"), "adapter.packing=false"), decisions)
