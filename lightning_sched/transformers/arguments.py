"""What a Trainer's arguments and batches say: settings that would be ignored, and tokens and samples."""

import math
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from transformers import Trainer, TrainingArguments

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, Messages
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.ranks import GroupRanks, Ranks
from lightning_sched.plan.options import Options
from lightning_sched.plan.plan import peak_rates, rate_meant
from lightning_sched.schedules.durations import Clock

_ENDLESS_EPOCHS = 10**6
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


def refuse_its_own_scheduler(trainer: Any) -> None:
    if trainer._created_lr_scheduler:
        raise ConfigError("this Trainer has made its own scheduler already; attach to a new Trainer")
    if trainer.lr_scheduler is not None or type(trainer).create_scheduler is not Trainer.create_scheduler:
        raise ConfigError("the Trainer has a scheduler of its own, which attach would replace; remove that")


def refuse_a_layerwise_optimizer(optimizer: Any) -> None:
    if integrations.is_a(optimizer, "LayerWiseDummyOptimizer"):
        raise ConfigError("a layerwise optimizer steps within the backward pass, out of reach; choose another", "optim")


def refuse_an_ignored_rate(args: Any, controller: Controller, is_relative: bool) -> None:
    plan = controller.plan
    used = [plan.base_rate, *controller.snapshot.rates] if is_relative else peak_rates(plan)
    is_used = any(math.isclose(args.learning_rate, each) for each in used)
    is_written = not is_relative and rate_meant(plan, [args.learning_rate])
    if not (is_default(args, "learning_rate") or is_used or is_written):
        why = "the optimizer has its own" if is_relative else "the schedule sets the rate"
        fix = (
            "make a new optimizer and Trainer" if is_relative else "pass relative=True with a schedule that peaks at 1"
        )
        raise ConfigError(f"{args.learning_rate:g} would be ignored, since {why}; remove it, or {fix}", "learning_rate")


def for_a_budget(args: Any, messages: Messages) -> Any:
    """Only the default's very object shows that nobody has set a limit. A 3 from a command line is 3.0 too."""
    if args.max_steps > 0 or args.num_train_epochs is not TrainingArguments.num_train_epochs:
        return args
    for kind in ("logging", "eval", "save"):
        if getattr(args, f"{kind}_strategy") == "steps" and 0 < getattr(args, f"{kind}_steps") < 1:
            problem = "is a share of the run's updates, and under a budget their number is unknown"
            raise ConfigError(f"{problem}; give a count", f"{kind}_steps")
    messages.announce("The budget ends the run, in the place of the default of 3 epochs.")
    endless = copy(args)  # another Trainer may have the same arguments
    endless.num_train_epochs = _ENDLESS_EPOCHS
    return endless


def ranks_of(trainer: Any) -> Ranks:
    ranks = GroupRanks() if trainer.args.world_size > 1 else Ranks()
    batch_size = trainer._train_batch_size * trainer.args.gradient_accumulation_steps
    ranks.replicas = trainer.get_total_train_batch_size(trainer.args) // batch_size
    return ranks


def counters_of(trainer: Any) -> dict[Clock, Callable[[Any], Any]]:
    return {"tokens": partial(_count_tokens, tokenizer=trainer.processing_class), "samples": _count_samples}


def _count_tokens(batch: Any, tokenizer: Any) -> Any:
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


def _count_samples(batch: Any) -> Any:
    entries = batch if isinstance(batch, Mapping) else {}
    if (positions := entries.get("position_ids")) is not None and "attention_mask" not in entries:
        return (positions == 0).sum()  # the samples are packed into one row
    sizes = {len(each) for each in entries.values() if isinstance(each, torch.Tensor) and each.ndim}
    if len(sizes) != 1:
        raise ConfigError("the batch's tensors do not show its size; pass a function for it to attach", "count_samples")
    return sizes.pop()
