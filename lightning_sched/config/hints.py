"""Hints for a field that a config lacks. Following one must give the run that was meant.

So a name from another library is translated, and never matched by its spelling: `min_lr` is not `min_scale`.
"""

from collections.abc import Collection

from lightning_sched.config.errors import suggest

PEAK_NAMES = "lr learning_rate base_lr peak_lr max_lr"
_FLOOR = "min_lr eta_min lr_min end_lr lr_end final_lr"
_WARMUP = "warmup warmup_steps num_warmup_steps warmup_iters warmup_epochs warmup_ratio"
_WRAPS_THE_SCHEDULE = "a warmup wraps the schedule: Warmup(schedule, length), or warmup= for the command"

# The foreign names, the field by which the config is recognised, and the fix. The first row that fits is used.
_TRANSLATIONS = [
    (_FLOOR, "min_scale", "its floor is a share of the schedule: set min_scale to the floor divided by the rate"),
    (_FLOOR, "min_lr", "write min_lr"),
    (_FLOOR, "final_lr", "write final_lr"),
    (_FLOOR, "final_div_factor", "it ends at max_lr / div_factor / final_div_factor; set the last of these"),
    ("initial_lr", "div_factor", "it starts at max_lr / div_factor; set max_lr for the peak, and then div_factor"),
    ("base_lr", "period", "the rates belong to the schedule under scheduler; docs/from-torch.md has CyclicLR's"),
    (PEAK_NAMES, "scheduler", "the peak rate belongs to the schedule within it, under scheduler"),
    (PEAK_NAMES, "max_lr", "write max_lr, the peak rate"),
    (PEAK_NAMES, "initial_lr", "write initial_lr"),
    (f"{PEAK_NAMES} initial_lr", "lr", "write lr"),
    (PEAK_NAMES, "model_size", "set factor: the peak rate is factor / sqrt(model_size * warmup_steps)"),
    (PEAK_NAMES, "epsilon", "the rate belongs to the schedule, not to the optimizer"),
    (PEAK_NAMES, "lr_scale", "set lr_scale, a multiple of the main schedule, or give the group a schedule"),
    ("T_max total_iters total_steps", "num_iters", 'write num_iters, which counts updates; for epochs write "30ep"'),
    ("T_0", "period", 'write period, which counts updates; for epochs write "30ep"'),
    ("T_mult", "period_mult", "write period_mult"),
    ("betas", "beta_3", "give the three as beta_1, beta_2 and beta_3"),
    ("betas", "beta_2", "give the two as beta_1 and beta_2"),
    ("params", "weight_decay", "write its settings beside type, and give the rate to the schedule"),
    ("eps", "epsilon", "write epsilon"),
    ("budget", "cooldown_from_checkpoint", "write budget=, which is a key of its own"),
    (_WARMUP, "cooldown_from_checkpoint", _WRAPS_THE_SCHEDULE),
    (_WARMUP, "warmup", 'write warmup=, with a length like 1000, "5%" or "2ep"'),
    (_WARMUP, "warmup_steps", "write warmup_steps"),
    (_WARMUP, "pct_start", "write pct_start, the share of the cycle that it rises for"),
    (_WARMUP, "scheduler", "the length of a warmup is the num_iters of a schedule of the type warmup"),
    (_WARMUP, "initial_lr", _WRAPS_THE_SCHEDULE),
]


def field_hint(name: object, fields: Collection[str]) -> str:
    """The fix for a `name` that is not among `fields`."""
    if str(name).isdigit():  # `{lr: 0,001}` is valid YAML, with a key named 001
        return "write decimals with a point, not a comma"
    fixes = (fix for names, field, fix in _TRANSLATIONS if name in names.split() and field in fields)
    return next(fixes, None) or suggest(name, fields)
