"""Training runs that are drawn from a seed, and a model of their rates that shares no code with the package."""

import math
from dataclasses import dataclass, replace
from random import Random

import torch

import lightning_sched as ls

from support.wrappers import WRAPPERS

PEAK = 0.1


def _share(percent, total):
    return math.floor(percent * total / 100 + 0.5)


def _warm_cosine(t, total, warmup):
    if t < warmup:
        return PEAK * (t + 1) / warmup
    return PEAK * (1 + math.cos(math.pi * (t - warmup) / (total - warmup))) / 2


def _cooldown(t, total, warmup):
    length = _share(40, total)
    return PEAK * min((total - t) / length, 1) if length else PEAK


# Each has a config, and its rate at `t` of `total` updates, tokens, samples or milliseconds.
SCHEDULES = {
    "constant": (ls.Constant(PEAK), lambda t, total, warmup: PEAK),
    "function": (lambda t: PEAK / (1 + t), lambda t, total, warmup: PEAK / (1 + t)),
    "linear": (ls.Linear(PEAK, 0), lambda t, total, warmup: PEAK * (1 - t / total)),
    "warm cosine": (ls.Warmup(ls.Cosine(PEAK), "25%"), _warm_cosine),
    "cooldown": (ls.Cooldown(PEAK, "40%"), _cooldown),
    "by epochs": (ls.Step(PEAK, "1ep", 0.5), lambda t, total, warmup: PEAK),  # and halved in each epoch
}
ON_ANY_CLOCK = ["linear", "warm cosine", "cooldown"]

BATCH_HOOKS = [
    "on_train_batch_start",
    "training_step",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
]
VALIDATION_HOOKS = ["on_validation_start", "on_validation_batch_start", "on_validation_batch_end", "on_validation_end"]
OTHER_HOOKS = [
    "on_train_start",
    "on_train_epoch_start",
    "on_before_batch_transfer",
    "on_train_epoch_end",
    "on_train_end",
]


@dataclass(frozen=True)
class Interruption:
    hook: str
    call: int  # of that hook since the last start, from 0
    kind: str  # exception, ctrl-c, requeue (a checkpoint from a signal handler), or sigterm


@dataclass(frozen=True)
class Case:
    schedule: str
    batches: int  # that an epoch really has
    data: str  # sized, stateful, stream (without a length), or overstated (its length lies)
    accumulation: int
    epochs: int
    limit: str  # max_epochs, max_steps or both
    is_manual: bool
    wrapper: str | None
    validation: dict | None  # the Trainer's arguments
    monitor: str | None  # validation, training (a mean over the epoch), or epoch_end (logged in that hook)
    patience: int
    metrics: list[float]
    added_at: int | None  # the update before which a group is added, at a quarter of the rate
    rescaled_at: int | None  # the update before which the first group gets an lr_scale of 0.5
    interruptions: list[Interruption]
    second_fit: str | None  # fold (the same Trainer, reset) or trainer (another, with the same callback)
    clock: str | None = None  # of a budget, which the unbroken run uses up with its last update
    warmup_updates: int = 0  # before a linear schedule on that clock
    poisoned: tuple[int, ...] | None = None  # the updates whose gradient is NaN. `None` means that there is no guard
    diagnostics_every: int | None = None
    own_peak: float | None = None  # which a rule gives the first group, by its module's type

    @property
    def per_epoch(self):
        return math.ceil(self.batches / self.accumulation)

    @property
    def total(self):
        """With `max_steps`, the last epoch lacks an update if it can."""
        return self.epochs * self.per_epoch - (self.limit != "max_epochs" and self.per_epoch > 1)

    @property
    def planned_per_epoch(self):
        return self.batches + 2 if self.data == "overstated" else self.per_epoch

    @property
    def planned_total(self):
        """What the Trainer's limits and the data's stated length come to."""
        by_epochs = self.epochs * self.planned_per_epoch
        return by_epochs if self.limit == "max_epochs" else self.total

    @property
    def config(self):
        schedule = SCHEDULES[self.schedule][0]
        return ls.Warmup(schedule, self.warmup_updates) if self.warmup_updates else schedule

    @property
    def budget(self):
        return consumed(self, unbroken_events(self))[-1]

    def size(self, epoch, batch):
        """In tokens or samples."""
        return 3 + (5 * batch + 2 * epoch) % 7

    def milliseconds(self, update):
        return 10 + 7 * (update % 3)

    def metric(self, index):
        return self.metrics[index % len(self.metrics)]

    def training_metric(self, epoch, batch):
        """The last batch of an epoch says little about its mean."""
        return self.metric(epoch) + (1.2 if batch == self.batches - 1 and epoch % 2 else 0)


def draw(seed):
    random = Random(seed)
    batches, is_manual = random.randint(2, 5), random.random() < 0.2
    data = random.choice(["sized"] * 5 + ["stateful", "stream", "overstated"])
    within_epochs = {"val_check_interval": random.randint(1, batches - 1)}
    across_epochs = {"val_check_interval": random.randint(1, batches - 1), "check_val_every_n_epoch": None}
    validation = random.choice([None, None, {}, {}, {"check_val_every_n_epoch": 2}, within_epochs, across_epochs])
    monitors = [None] + ["validation"] * 2 * (validation is not None)
    if "val_check_interval" not in (validation or {}):
        monitors += ["training", "epoch_end"]
    hooks = BATCH_HOOKS + OTHER_HOOKS + (VALIDATION_HOOKS if validation is not None else [])
    kinds = ["exception", "ctrl-c", "requeue", "sigterm"]
    wrapper = random.choice([None] * 6 + list(WRAPPERS))
    # The others cannot load a group that they were not constructed with, whatever schedules them.
    can_grow = wrapper in (None, "Plain", "InContainers", "AddsToTheInner", "Subclass", "Nested")
    case = Case(
        schedule=random.choice([name for name in SCHEDULES if data != "stream" or name != "by epochs"]),
        batches=batches,
        data=data,
        accumulation=1 if is_manual or data == "overstated" else random.choice([1, 1, 2, 3]),
        epochs=random.randint(3, 5),
        limit="max_steps" if data == "stream" else random.choice(["max_epochs", "max_epochs", "max_steps", "both"]),
        is_manual=is_manual,
        wrapper=wrapper,
        validation=validation,
        monitor=random.choice(monitors),
        patience=random.choice([0, 0, 1]),
        metrics=random.sample([1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0], 7),
        added_at=random.choice([None, None, random.randint(0, 5)]) if can_grow else None,
        rescaled_at=random.choice([None, None, random.randint(0, 5)]),
        interruptions=[
            Interruption(random.choice(hooks), random.choice([0, 1, 1, 2, 3, 4, 6]), random.choice(kinds))
            for _ in range(random.choice([0, 1, 1, 2, 3]))
        ],
        second_fit=random.choice([None] * 4 + ["fold", "trainer"]),
    )
    if case.schedule in ON_ANY_CLOCK and random.random() >= 0.4:
        warmup_updates = random.choice([0, 2]) if case.schedule == "linear" else 0
        case = replace(case, clock=random.choice(["tokens", "samples", "time"]), warmup_updates=warmup_updates)
    has_a_known_peak = case.schedule != "function"
    return replace(
        case,
        poisoned=random.choice([None, tuple(random.sample(range(12), 3))]),
        diagnostics_every=random.choice([None, None, 1, 3]),
        own_peak=random.choice([None, None, 0.03]) if has_a_known_peak else None,
    )


def unbroken_events(case):
    """Lightning's events: `("batch", epoch, index)`, `("update",)`, `("validation",)` and `("epoch_end", epoch)`."""
    arguments = case.validation or {}
    interval, every = arguments.get("val_check_interval", case.batches), arguments.get("check_val_every_n_epoch", 1)
    if case.data == "overstated" and "val_check_interval" not in arguments:
        interval = math.inf  # Lightning waits for the last batch, which never comes
    events = []
    for epoch in range(case.epochs):
        for batch in range(case.batches):
            events.append(("batch", epoch, batch))
            if (batch + 1) % case.accumulation == 0 or batch == case.batches - 1:
                events.append(("update",))
            if events.count(("update",)) == case.total:
                return events
            count = epoch * case.batches + batch + 1 if every is None else batch + 1
            if case.validation is not None and count % interval == 0 and (epoch + 1) % (every or 1) == 0:
                events.append(("validation",))
        events += [("total", case.total)] * (epoch == 0 and case.data == "overstated" and not case.clock)
        events.append(("epoch_end", epoch))
    return events


def expected_rates(case, events):
    """For each update among the events, the rates of `w` and `v`. `("total", n)` is a new length of the run."""
    curve, total = _curve(case, events), case.planned_total
    warmup = _share(25, case.budget if case.clock else total)
    multiplier = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(multiplier, factor=0.5, patience=case.patience, eps=0)
    rates = []
    for event, value in _with_metrics(case, events):
        t = len(rates)
        if event == "total":
            total, warmup = value, warmup if t >= warmup else _share(25, value)
        elif event == "update":
            rate = curve(t, total, warmup)[0] * multiplier.param_groups[0]["lr"]
            rate /= 2**value if case.schedule == "by epochs" else 1
            is_rescaled, is_added = (at is not None and t >= at for at in (case.rescaled_at, case.added_at))
            rate *= t not in (case.poisoned or ())
            own = rate * (case.own_peak or PEAK) / PEAK
            rates.append([own / 2 if is_rescaled else own, rate / 4 if is_added else 0])
        elif event == case.monitor and not curve(t, total, warmup)[1]:
            plateau.step(value)
    return rates


def consumed(case, events):
    """The position on the case's clock before each update, and after the last."""
    positions, pending = [0], 0
    for event, *place in events:
        if event == "batch":
            pending += case.size(*place)
        elif event == "update":
            size = {None: 1, "time": case.milliseconds(len(positions) - 1)}.get(case.clock, pending)
            positions, pending = [*positions, positions[-1] + size], 0
    return positions


def _curve(case, events):
    """At each of those positions: the schedule's rate, and whether it has risen all the way there."""
    positions, warmup = consumed(case, events), case.warmup_updates
    start = positions[min(warmup, len(positions) - 1)]

    def rate(t, total, share):
        if not case.clock:
            return SCHEDULES[case.schedule][1](t, total, share)
        return SCHEDULES[case.schedule][1](min(t, case.budget) - start, case.budget - start, share)

    def at(update, total, share):
        if update < warmup:
            return PEAK * (update + 1) / warmup, True
        t = positions[update]
        return rate(t, total, share), t > 0 and all(rate(i, total, share) < rate(i + 1, total, share) for i in range(t))

    return at


def _with_metrics(case, events):
    """Each update, and each value of a metric. A resume may repeat a validation or an epoch's end, or add a batch."""
    updates, losses, is_validated, is_open = 0, [], False, False
    stated_batches = {"stream": math.inf, "overstated": case.batches + 2}.get(case.data, case.batches)
    epoch = 0
    for index, (event, *place) in enumerate(events):
        if losses and (event == "epoch_end" or (event == "batch" and (place[1] == 0 or place[0] != epoch))):
            yield "training", sum(losses) / len(losses)
            losses = []
        if event == "batch":
            epoch, is_validated = place[0], False
            if place[1] < stated_batches:
                losses, is_open = [*losses, case.training_metric(*place)], True
        elif event == "total":
            yield event, place[0]
        elif event == "update":
            updates += 1
            yield event, epoch
        elif event == "validation" and not is_validated:
            is_validated = True
            yield event, case.metric(updates)
        elif event == "epoch_end" and is_open:
            later = [each[2] for each in events[index:] if each[:2] == ("batch", place[0])]
            if later and 0 < later[0] < stated_batches:
                continue  # a resume goes on with this epoch
            is_open = False
            yield event, case.metric(place[0])
