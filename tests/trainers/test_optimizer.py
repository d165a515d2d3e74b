import copy

import pytest
import torch

from tests.support.runs import TOYS, policy_for
from vla_rl import UserError
from vla_rl.config.schema import OptimConfig
from vla_rl.trainers.optimizer import Optimizer, lr_share


def test_the_rate_warms_up_decays_and_then_stays():
    config = OptimConfig(warmup_steps=2, decay_steps=6, final_lr_share=0.2, decay="linear")
    assert [lr_share(config, step) for step in range(1, 8)] == pytest.approx([0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2])
    config.decay = "cosine"
    assert [lr_share(config, step) for step in (3, 4, 6)] == pytest.approx([0.88284, 0.6, 0.2], abs=1e-5)


def test_groups_step_as_plain_adamw_does_with_their_own_rates_and_limits():
    policy = policy_for(f"adapter={TOYS}:Flow")
    plain = copy.deepcopy(policy.model)
    config = OptimConfig(lr=0.1, group_lr={"expert": 0.01}, group_max_grad_norm={"encoder": 0.5}, eps=0.1)
    optimizer = Optimizer(policy, config)
    groups = [{"params": plain["encoder"].parameters()}, {"params": plain["expert"].parameters(), "lr": 0.01}]
    adamw = torch.optim.AdamW(groups, lr=0.1, eps=0.1, weight_decay=0)
    for step in (1, 2):
        for ours, theirs in zip(policy.model.parameters(), plain.parameters(), strict=True):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.clone()
        encoder_norm = torch.nn.utils.clip_grad_norm_(plain["encoder"].parameters(), 0.5)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        adamw.step()
        assert optimizer.step(step)["encoder"] == pytest.approx(encoder_norm.item())
    torch.testing.assert_close(policy.model.state_dict(), plain.state_dict())


def test_an_unknown_group_is_refused():
    with pytest.raises(UserError, match="Did you mean 'expert'"):
        Optimizer(policy_for(f"adapter={TOYS}:Flow"), OptimConfig(group_lr={"exprt": 1.0}))
