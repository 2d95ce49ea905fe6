"""Adan, which torch lacks."""

import math

import torch

from lightning_sched.optim.batch import Batch, Group, Path, UpdateRule
from lightning_sched.optim.rules.kernel import fused_step, plain_step

_MOMENTS = ("exp_avg", "neg_exp_avg_diff", "exp_avg_sq", "previous_grad")


def _adan(batch: Batch, group: Group, lr: float) -> None:
    batch.count_update()
    by_count: dict[float, list[int]] = {}
    for index, count in enumerate(torch.stack(batch.steps).tolist()):
        by_count.setdefault(count, []).append(index)

    (beta_1, beta_2, beta_3), decay = group["betas"], lr * group["weight_decay"]
    keep, lr = (1 - decay, lr) if group["no_prox"] else (1 / (1 + decay), lr / (1 + decay))
    columns = [batch.params, batch.grads, *(batch.moments[name] for name in _MOMENTS)]
    for count, indices in by_count.items():
        # The bias corrections are folded into the scalars, which saves three passes.
        bias_1, bias_2, root_bias_3 = 1 - beta_1**count, 1 - beta_2**count, math.sqrt(1 - beta_3**count)
        rate, eps = lr * root_bias_3 / bias_1, group["eps"] * root_bias_3
        alike = [[column[index] for index in indices] for column in columns]
        for params, grads, means, drops, squares, previous in batch.blocks(*alike):
            # `previous` is the scratch space: first for minus the difference, then for the sample to square.
            if batch.is_first:
                torch._foreach_copy_(previous, grads)
            torch._foreach_sub_(previous, grads)
            torch._foreach_lerp_(drops, previous, 1 - beta_2)
            torch._foreach_mul_(previous, -beta_2)
            torch._foreach_add_(previous, grads)
            torch._foreach_lerp_(means, grads, 1 - beta_1)
            numerators = list(torch._foreach_sub(means, drops, alpha=beta_2 * bias_1 / bias_2))
            finish = fused_step if batch.path is Path.CPU else plain_step
            finish(params, numerators, squares, previous, beta=beta_3, eps=eps, keep=keep, rate=rate)
            torch._foreach_copy_(previous, grads)
            del numerators  # so that the next block gets their memory


ADAN = UpdateRule(lambda group: _MOMENTS, _adan)
