"""What a Trainer's arguments and batches say: settings that would be ignored, and tokens and samples."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.controller import Controller
from lightning_sched.plan.options import Options
from lightning_sched.plan.plan import peak_rates

_IN_THE_SCHEDULE = {
    "warmup_steps": "wrap the schedule in Warmup",
    "warmup_ratio": "wrap the schedule in Warmup",
    "lr_scheduler_type": "give attach that shape",
    "lr_scheduler_kwargs": "give attach that shape",
}


def is_default(args: Any, name: str) -> bool:
    """A subclass of `TrainingArguments` may have its own defaults."""
    return any(each.name == name and each.default == getattr(args, name) for each in fields(args))


def refuse_what_is_ignored(trainer: Any, options: Options) -> None:
    args = trainer.args
    for name, fix in _IN_THE_SCHEDULE.items():
        if getattr(args, name, None) not in (None, 0, {}, "constant") and not is_default(args, name):
            raise ConfigError(f"would be ignored, since attach sets the rate; remove it, and {fix}", name)
    integrations.refuse_a_foreign_optimizer(trainer)
    if args.world_size > 1 and not torch.distributed.is_initialized():
        raise ConfigError("attach needs torch.distributed for several processes, and this Trainer does not use it")
    if options.plateau and args.eval_strategy == "no":
        raise ConfigError("reads the Trainer's evaluations, and it makes none; set eval_strategy", "plateau")


def refuse_an_ignored_rate(args: Any, controller: Controller, is_relative: bool) -> None:
    plan = controller.plan
    used = [plan.base_rate, *controller.snapshot.rates] if is_relative else peak_rates(plan)
    if not is_default(args, "learning_rate") and not any(math.isclose(args.learning_rate, each) for each in used):
        why = "the optimizer has its own" if is_relative else "the schedule sets the rate"
        fix = (
            "make a new optimizer and Trainer" if is_relative else "pass relative=True with a schedule that peaks at 1"
        )
        raise ConfigError(f"{args.learning_rate:g} would be ignored, since {why}; remove it, or {fix}", "learning_rate")


def count_tokens(batch: Any, tokenizer: Any) -> Any:
    """Those of the input, without padding."""
    entries = batch if isinstance(batch, Mapping) else {}
    tokens, mask = entries.get("input_ids"), entries.get("attention_mask")
    if not isinstance(tokens, torch.Tensor):
        raise ConfigError(
            "the batch has no input_ids; pass a function that counts its tokens to attach", "count_tokens"
        )
    if mask is not None and mask.shape == tokens.shape:
        return mask.count_nonzero()
    padding = getattr(tokenizer, "pad_token_id", None)
    return tokens.numel() if padding in (None, getattr(tokenizer, "eos_token_id", None)) else (tokens != padding).sum()


def count_samples(batch: Any, tokenizer: Any) -> Any:
    entries = batch if isinstance(batch, Mapping) else {}
    if (positions := entries.get("position_ids")) is not None and "attention_mask" not in entries:
        return (positions == 0).sum()  # the samples are packed into one row
    sizes = {len(each) for each in entries.values() if isinstance(each, torch.Tensor) and each.ndim}
    if len(sizes) != 1:
        raise ConfigError("the batch's tensors do not show its size; pass a function for it to attach", "count_samples")
    return sizes.pop()
