"""Adan, which torch lacks."""

import math

import torch

from lightning_sched.optim.batch import Batch, Group, Rule

_MOMENTS = ("exp_avg", "exp_avg_diff", "exp_avg_sq", "previous_grad")


def _adan(batch: Batch, group: Group, lr: float) -> None:
    torch._foreach_add_(batch.steps, 1)
    by_count: dict[float, list[int]] = {}
    for index, count in enumerate(torch.stack(batch.steps).tolist()):
        by_count.setdefault(count, []).append(index)

    (beta_1, beta_2, beta_3), decay = group["betas"], lr * group["weight_decay"]
    columns = [batch.params, batch.grads, *(batch.moments[name] for name in _MOMENTS)]
    for count, indices in by_count.items():
        bias_1, bias_2, root_bias_3 = 1 - beta_1**count, 1 - beta_2**count, math.sqrt(1 - beta_3**count)
        alike = [[column[index] for index in indices] for column in columns]
        for params, grads, means, changes, squares, previous in batch.blocks(*alike):
            scratch = torch._foreach_sub(grads, grads if batch.is_first else previous)
            torch._foreach_copy_(previous, grads)
            torch._foreach_lerp_(means, grads, 1 - beta_1)
            torch._foreach_lerp_(changes, scratch, 1 - beta_2)
            scratch = torch._foreach_add(grads, scratch, alpha=beta_2)
            torch._foreach_mul_(squares, beta_3)
            torch._foreach_addcmul_(squares, scratch, scratch, value=1 - beta_3)
            # The bias corrections are folded into the scalars, which saves three passes.
            scales = torch._foreach_sqrt(squares)
            torch._foreach_add_(scales, group["eps"] * root_bias_3)
            scratch = torch._foreach_add(means, changes, alpha=beta_2 * bias_1 / bias_2)
            if decay and group["no_prox"]:
                torch._foreach_mul_(params, 1 - decay)
            torch._foreach_addcdiv_(params, scratch, scales, value=-lr * root_bias_3 / bias_1)
            if decay and not group["no_prox"]:
                torch._foreach_div_(params, 1 + decay)


ADAN = Rule(lambda group: _MOMENTS, _adan)
