"""The promise, on drawn runs: each update gets the rate of an independent model of the run, whatever is said.

`make test-long` draws thousands. To look at one: `drawn_runs.draw(seed)`, and `pytest -k "[seed]"`.
"""

import os
import re
import signal
import warnings
from collections import Counter

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_sched import ConfigError, Plateau, ScheduleCallback, ScheduleWarning, param_groups

from support.drawn_runs import BATCH_HOOKS, OTHER_HOOKS, VALIDATION_HOOKS, draw, expected_rates, unbroken_events
from support.harness import Overstated, close, make_trainer, messages, stream
from support.wrappers import WRAPPERS


class Crash(Exception):
    pass


class Requeued(BaseException):
    pass


class Subject(L.LightningModule):
    """Its loss is the sum of its weights, so each update moves them by their rates."""

    def __init__(self, case, interruption=None, first_step=0):
        super().__init__()
        self.w, self.v = (torch.nn.Parameter(torch.zeros(1, dtype=torch.float64)) for _ in "wv")
        self.case, self.interruption, self.first_step = case, interruption, first_step
        self.automatic_optimization = not case.is_manual
        self.calls, self.events, self.rates = Counter(), [], []
        for hook in {*BATCH_HOOKS, *VALIDATION_HOOKS, *OTHER_HOOKS} - {"training_step"}:
            setattr(self, hook, self.interruptible(hook, getattr(self, hook)))

    @property
    def step(self):
        return self.global_step - self.first_step

    def interruptible(self, hook, method):
        def wrapped(*arguments):
            result = method(*arguments)
            self.interrupt_if_due(hook)
            return result

        return wrapped

    def interrupt_if_due(self, hook):
        self.calls[hook] += 1
        if not self.interruption or (hook, self.calls[hook] - 1) != (self.interruption.hook, self.interruption.call):
            return
        if self.interruption.kind == "sigterm":
            signal.raise_signal(signal.SIGTERM)
            return
        if self.interruption.kind == "requeue":
            self.trainer.save_checkpoint("last.ckpt")
        raise {"exception": Crash, "ctrl-c": KeyboardInterrupt, "requeue": Requeued}[self.interruption.kind]

    def configure_optimizers(self):
        rules = [{"module_type": "Subject", "match": "w", "lr": self.case.own_peak}]
        params = param_groups(self, rules)[:1] if self.case.own_peak else [self.w]
        return WRAPPERS.get(self.case.wrapper, lambda inner: inner)(torch.optim.SGD(params, lr=0.777))

    def count_tokens(self, batch):
        return self.case.size(self.current_epoch, self.trainer.fit_loop.batch_idx)

    count_samples = count_tokens

    def on_train_start(self):
        """Lightning may lose or repeat batches at a resume. The test checks that the last length is the real one."""
        self.events += [("total", int(total)) for total in re.findall(r"total_steps: \d+ -> (\d+)", self.read_log())]

    note_the_length = on_train_start

    def on_train_batch_start(self, batch, batch_idx):
        self.note_the_length()
        optimizer = self.trainer.optimizers[0]
        first = optimizer.param_groups[0]
        if self.step == self.case.added_at and len(optimizer.param_groups) == 1:
            optimizer.add_param_group({"params": [self.v], "lr_scale": 0.25})
        if self.step == self.case.rescaled_at:
            first["lr_scale"] = 0.5

    def training_step(self, batch, batch_idx):
        metric = self.case.training_metric(self.current_epoch, batch_idx)
        self.log("training", metric, on_step=True, on_epoch=True, batch_size=1)
        self.interrupt_if_due("training_step")
        loss = (self.w + self.v).sum() * (torch.nan if self.step in (self.case.poisoned or ()) else 1)
        if self.automatic_optimization:
            return loss
        self.zero_grad()
        self.manual_backward(loss)
        self.optimizer_step(0, 0, self.optimizers())
        return None

    def on_before_optimizer_step(self, optimizer):
        self.gradients = self.w.grad.item(), self.v.grad.item()

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
        before, step = (self.w.item(), self.v.item()), self.step
        optimizer.step(closure=optimizer_closure)
        self.wait(self.case.milliseconds(step) / 1000)
        moves = before[0] - self.w.item(), before[1] - self.v.item()
        self.rates.append([move and move / gradient for move, gradient in zip(moves, self.gradients)])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.events.append(("batch", self.current_epoch, batch_idx))
        self.events += [("update",)] * (len(self.rates) - self.events.count(("update",)))

    def validation_step(self, batch, batch_idx):
        self.log("validation", self.case.metric(self.step), batch_size=1)

    def on_validation_end(self):
        self.events.append(("validation",))

    def on_train_epoch_end(self):
        self.note_the_length()
        self.events.append(("epoch_end", self.current_epoch))
        self.log("epoch_end", self.case.metric(self.current_epoch))


def make_callback(case):
    plateau = case.monitor and Plateau(case.monitor, factor=0.5, patience=case.patience)
    budgets = {None: None, "time": f"{case.budget / 1000}s"}
    budget = budgets.get(case.clock, f"{case.budget} {case.clock}")
    monitoring = {"guard": case.poisoned and {"sigmas": None}, "diagnostics_every": case.diagnostics_every}
    return ScheduleCallback(case.config, plateau=plateau, budget=budget, **monitoring)


def new_trainer(case, callback, *others):
    limits = {"max_epochs": case.epochs, "max_steps": case.total}
    arguments = limits if case.limit == "both" else {case.limit: limits[case.limit]}
    arguments |= {"limit_val_batches": 0} if case.validation is None else case.validation
    trainer = make_trainer(callback, accumulate_grad_batches=case.accumulation, **arguments)
    trainer.callbacks += others  # past the constructor, which would add a ModelCheckpoint
    return trainer


def train(trainer, model, **arguments):
    size = model.case.batches
    loaders = {
        "sized": lambda: DataLoader(range(size)),
        "stateful": lambda: StatefulDataLoader(range(size)),
        "stream": lambda: stream(size),
        "overstated": lambda: DataLoader(Overstated(size, size + 2)),
    }
    trainer.fit(model, loaders[model.case.data](), DataLoader(range(2)), **arguments)


def run_with_interruptions(case):
    """Return the module of each attempt, and the last callback."""
    models, checkpoint = [], None
    for interruption in [*case.interruptions, None]:
        callback, model = make_callback(case), Subject(case, interruption)
        models.append(model)
        saves_itself = interruption is None or interruption.kind == "requeue"
        trainer = new_trainer(case, callback, *([] if saves_itself else [OnExceptionCheckpoint(".", "last")]))
        try:
            train(trainer, model, ckpt_path=checkpoint)
        except (Crash, Requeued, SystemExit):
            checkpoint = "last.ckpt"
        else:
            return models, callback
    raise AssertionError("the last run has no interruption")


def run_again(case, trainer, callback):
    if case.second_fit == "trainer":
        trainer = new_trainer(case, callback)
    else:
        trainer.fit_loop.epoch_progress.reset()
        trainer.fit_loop.epoch_loop.batch_progress.reset()
        if case.limit != "max_epochs":
            trainer.fit_loop.epoch_loop.max_steps = trainer.global_step + case.total
    model = Subject(case, first_step=trainer.global_step)
    train(trainer, model)
    return [model], callback


def is_ordinary(case, events):
    """Whether Lightning has trained the batches of the unbroken run. Then we must be silent."""
    batches, unbroken = ([each for each in run if each[0] == "batch"] for run in (events, unbroken_events(case)))
    may_lose_a_metric = case.monitor == "epoch_end" and case.interruptions
    may_lose_a_length = case.data == "overstated" and case.interruptions
    return batches == unbroken and not may_lose_a_length and not may_lose_a_metric


MOVES_A_PEAK = 3265  # a resume shifts the schedule past its highest rate, from which a group's own peak is scaled


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("DRAWN_RUNS", "150"))), MOVES_A_PEAK}))
def test_each_update_gets_its_rate(seed, caplog, clock, monkeypatch):
    monkeypatch.setattr(Subject, "wait", clock.wait, raising=False)
    case, log = draw(seed), []

    def read_log(_):
        unread = messages(caplog)[len(log) :]
        log.extend(unread)
        return "".join(unread)

    monkeypatch.setattr(Subject, "read_log", read_log, raising=False)

    def check(run):
        caplog.clear()
        log.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            models, callback = run()
        told = [str(each.message) for each in caught if each.category is ScheduleWarning]
        told += [message for message in messages(caplog) if "resumes at step" in message]
        events = [event for model in models for event in model.events]
        # So short a run may well end high, which is no fault of its rates.
        told = [message for message in told if not message.startswith("The run has missed its cooldown")]
        rates = [close(each) for model in models for each in model.rates]
        if is_ordinary(case, events):
            assert not told, case
            assert expected_rates(case, unbroken_events(case)) == rates, case
        assert expected_rates(case, events) == rates, case
        totals = [event[1] for event in events if event[0] == "total"]
        # A resume starts such data anew, so its epoch has a length that no other has shown.
        is_unforeseeable = case.data == "overstated" and case.interruptions
        assert is_unforeseeable or totals[-1:] in ([], [len(rates)]), "the new length is the real one"
        return models[-1].trainer, callback

    refusal = None
    try:
        trainer, callback = check(lambda: run_with_interruptions(case))
        if case.second_fit:
            check(lambda: run_again(case, trainer, callback))
    except ConfigError as error:
        refusal = str(error)
    if refusal:  # Lightning never validates after a loader that ends before its `__len__`, so no plateau can work
        assert "before its validation was due" in refusal
        assert (case.data, case.monitor) == ("overstated", "validation"), refusal
        assert ("validation",) not in unbroken_events(case), refusal
