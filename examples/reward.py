"""A reward of your own: the right number, in few words.

vla-rl train adapter=causal_lm data=largest reward=examples/reward.py:right_and_brief lora.rank=16
"""

import re


def right_and_brief(completions, answer, log_metric):
    """Called once per group. Any column of the data, here `answer`, comes as a list with one entry per completion."""
    rewards = []
    for completion, truth in zip(completions, answer, strict=True):
        # A chat prompt is answered by a list of one message.
        text = completion if isinstance(completion, str) else completion[0]["content"]
        is_right = re.findall(r"\d+", text)[-1:] == [str(truth)]
        log_metric("right", is_right)
        rewards.append(is_right - 0.01 * len(text))
    return rewards
