"""GRPO on a masked LM with plain transformers: one pass over the group per position, in each of the three phases."""

import copy
import statistics
import time

import torch
import transformers

from tools.bench.workloads import KL, SAMPLES, WORKLOADS, peak_memory_gb, random_reward


def measure(name, folder, options):
    workload = WORKLOADS[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    model = transformers.AutoModelForMaskedLM.from_pretrained(workload.model, dtype=torch.float32).eval()
    reference, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    steps = []
    for text, _ in workload.questions(options.steps + 1):
        *prompt, closing = tokenizer.encode(text)
        masked = torch.tensor([*prompt, *[tokenizer.mask_token_id] * workload.reply_tokens, closing]).repeat(SAMPLES, 1)
        steps.append(_step(model, reference, optimizer, masked, range(len(prompt), masked.shape[1] - 1)))
    return {
        "seconds": [sum(phases.values()) for phases in steps[1:]],
        "memory": peak_memory_gb(),
        "phases": {name: statistics.median(phases[name] for phases in steps[1:]) for name in steps[0]},
        "prompt_tokens": len(prompt),
    }


def _step(model, reference, optimizer, masked, places):
    written, times = masked.clone(), [time.perf_counter()]

    def logprobs(network, place):
        ids = torch.cat([written[:, :place], masked[:, place:]], dim=1)
        return network(ids).logits[:, place].log_softmax(-1).gather(1, written[:, place, None])[:, 0]

    with torch.no_grad():
        for place in places:
            written[:, place] = model(written).logits[:, place].softmax(-1).multinomial(1)[:, 0]
        times.append(time.perf_counter())
        anchors = [logprobs(reference, place) for place in places]
        times.append(time.perf_counter())
    rewards = torch.tensor(random_reward(written))
    advantages = (rewards - rewards.mean()) / rewards.std()
    for place, anchor in zip(places, anchors, strict=True):
        own = logprobs(model, place)
        losses = -advantages * (own - own.detach()).exp() + KL * ((anchor - own).exp() - (anchor - own) - 1)
        (losses.mean() / len(places)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    times.append(time.perf_counter())
    return {name: times[index + 1] - times[index] for index, name in enumerate(("sample", "reference", "update"))}
