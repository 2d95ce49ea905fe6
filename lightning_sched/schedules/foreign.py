"""Recognises another library's scheduler in the place of a schedule, and says what to write instead."""

import inspect
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from lightning_sched.config.errors import ConfigError, shown

_PAGE = "docs/from-torch.md"

# In the names of that scheduler's own arguments. `lr` is the optimizer's rate.
EQUIVALENTS = {
    "StepLR": "Step(lr, step_size, gamma)",
    "MultiStepLR": "MultiStep(lr, milestones, gamma)",
    "ConstantLR": "Sequential([factor * lr, lr], [total_iters])",
    "LinearLR": "Linear(start_factor * lr, end_factor * lr, total_iters)",
    "ExponentialLR": "Exponential(lr, gamma)",
    "PolynomialLR": "Polynomial(lr, power, total_iters)",
    "CosineAnnealingLR": "Cosine(lr, T_max, eta_min)",
    "CosineAnnealingWarmRestarts": "Repeat(Cosine(lr, min_lr=eta_min), T_0, T_mult)",
    "OneCycleLR": "OneCycle(max_lr, total_steps, pct_start, div_factor, final_div_factor)",
    "get_constant_schedule_with_warmup": "Warmup(lr, num_warmup_steps, initial_lr=0)",
    "get_linear_schedule_with_warmup": "Warmup(Linear(lr, 0), num_warmup_steps, initial_lr=0)",
    "get_cosine_schedule_with_warmup": "Warmup(Cosine(lr), num_warmup_steps, initial_lr=0)",
}


def refuse_foreign_scheduler(value: Any) -> None:
    name = _name_of_block(value) if isinstance(value, Mapping) else _name_of_object(value)
    if name and name.startswith("lightning_sched."):
        raise ConfigError(f"the block for {shown(name)} has not been instantiated; do that, or use the key type")
    if name:
        raise ConfigError(f"{shown(name)} is not one of our schedules; {translation(name)}")


def translation(name: str) -> str:
    """What to write in the place of the scheduler of this name."""
    name = name.rpartition(".")[2]
    if name == "ReduceLROnPlateau":
        plateau = "Plateau(monitor, factor, patience, mode, threshold, cooldown, min_scale=min_lr / lr)"
        return f"give its starting rate, lr, as the schedule, and pass plateau={plateau}"
    if name not in EQUIVALENTS:
        return f"{_PAGE} lists our equivalents of the schedulers of torch, transformers, timm and DeepSpeed"
    in_epochs = 'Step(lr, "1ep", gamma)' if name == "ExponentialLR" else 'a length of 50 as "50ep"'
    return (
        f"write {EQUIVALENTS[name]}, where lr is the optimizer's rate. A plain length counts updates, so if it was "
        f"stepped once an epoch, write {in_epochs}. For its other arguments, see {_PAGE}"
    )


def without_warmup(name: str, options: Collection[str]) -> str | None:
    """The option that a name like `cosine_with_warmup` or `linear_warmup_cosine` puts after a warmup."""
    inner = re.sub(r"^(linear_?)?warm_?up_?(?=.)|_?(with)?_?warm_?up$", "", name.lower())
    return inner if inner != name.lower() and inner in options else None


def _name_of_block(block: Mapping[Any, Any]) -> str | None:
    """Hydra's `_target_`, LightningCLI's `class_path`, DeepSpeed's `params`, or what `configure_optimizers` returns."""
    if target := block.get("_target_") or block.get("class_path"):
        return str(target)
    tag = block.get("type")
    if isinstance(tag, str) and (isinstance(block.get("params"), Mapping) and tag.endswith(("LR", "OneCycle", "Test"))):
        return f"deepspeed.{tag}"
    if isinstance(tag, str) and tag in (*EQUIVALENTS, "ReduceLROnPlateau"):
        return tag
    return None if tag else _name_of_object(block.get("scheduler"))


def _name_of_object(value: Any) -> str | None:
    """A scheduler, its class, or a function that makes one from an optimizer."""
    if hasattr(value, "optimizer") and hasattr(value, "step") and not callable(value):
        return type(value).__name__
    if callable(value):
        with suppress(TypeError, ValueError):  # not every callable has a signature
            if next(iter(inspect.signature(value).parameters), None) in ("optimizer", "optim", "opt"):
                maker = value.func if isinstance(value, partial) else value
                return getattr(maker, "__name__", type(maker).__name__)
    return None
