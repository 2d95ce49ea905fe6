"""A fit's state belongs to one Trainer and one module, and ends on every way out."""

import gc
import weakref

import lightning as L
import pytest
import schedulefree
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.utils.data import DataLoader

from lightning_sched import Cosine, Linear, Plateau, ScheduleCallback

from support.harness import ManualProbe, Probe, RaisesAt, close, cosine, fit, make_trainer, messages

HALVES = Plateau("metric", factor=0.5, patience=0)


class Configures(Probe):
    def __init__(self, callback):
        super().__init__()
        self.callback = callback

    def configure_callbacks(self):
        return self.callback

    def predict_step(self, batch):
        return batch

    def test_step(self, batch):
        pass


class Between(L.Callback):
    def __init__(self, action, step=2):
        self.action, self.step = action, step

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.action(module)
            module.trainer = trainer


@pytest.mark.parametrize("call", ["predict", "validate", "test"])
@pytest.mark.parametrize("ckpt_path", [None, "1.ckpt"])
def test_another_trainer_may_evaluate_in_mid_fit(call, ckpt_path):
    def evaluate(module):
        getattr(make_trainer(inference_mode=False), call)(module, DataLoader(range(2)), ckpt_path=ckpt_path)

    model = Configures(ScheduleCallback(Cosine(0.1), plateau=HALVES))
    fit(None, model, validate=True, max_epochs=1, callbacks=[Between(evaluate)], save=True)
    assert model.rates == close(cosine(0.1, 8))
    assert fit(None, Configures(ScheduleCallback(Cosine(0.1))), max_steps=8, ckpt=4).rates == close(cosine(0.1, 8, 4))


def test_another_trainer_may_fit_with_the_same_callback_in_mid_fit():
    callback, inner = ScheduleCallback(Cosine(0.1)), Probe()
    outer = fit(callback, max_steps=8, callbacks=[Between(lambda _: fit(callback, inner, max_steps=3))])
    assert (outer.rates, inner.rates) == (close(cosine(0.1, 8)), close(cosine(0.1, 3)))
    for model in (outer, inner):
        model.trainer.save_checkpoint("end.ckpt")
        saved = torch.load("end.ckpt")["callbacks"][callback.state_key]["optimizers"][0]
        assert saved["step"] == saved["plan"]["total_steps"] == len(model.rates)


def hooks_of(optimizer):
    return [hook for name, hooks in vars(optimizer).items() if name.endswith("_hooks") for hook in hooks]


@pytest.mark.parametrize("exception", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize(
    ("hook", "step"), [("on_fit_start", 0), ("on_train_start", 0), ("on_before_optimizer_step", 4), ("on_train_end", 8)]
)
@pytest.mark.parametrize("is_same_callback", [False, True])
def test_an_interrupted_fit_leaves_nothing_on_the_optimizers(exception, hook, step, is_same_callback):
    model, callback = ManualProbe(), ScheduleCallback(Cosine(0.1))
    optimizers = model.configure_optimizers()
    model.make_optimizer = lambda _: optimizers
    with pytest.raises((SystemExit, RuntimeError)):
        fit(callback, model, 4, max_epochs=1, callbacks=[RaisesAt(hook, step, exception)])
    assert [hooks_of(optimizer) for optimizer in optimizers] == [[], []]
    model.moves.clear()
    fit(callback if is_same_callback else Cosine(0.1), model, 4, max_epochs=1)
    assert model.moves == {"w": close(cosine(0.1, 4)), "v": close(cosine(0.1, 4))}


def test_a_fit_ends_even_if_our_exception_hook_is_never_reached():
    class RaisesAgain(L.Callback):
        def on_train_start(self, trainer, module):
            trainer.callbacks = [self, *trainer.callbacks]

        def on_exception(self, trainer, module, exception):
            raise OSError("the disk is full")

    callback, model = ScheduleCallback(Linear(0.4, 0)), ManualProbe()
    optimizers = model.configure_optimizers()
    model.make_optimizer = lambda _: optimizers
    with pytest.raises(OSError, match="disk"):
        fit(callback, model, 4, max_epochs=1, callbacks=[RaisesAgain(), RaisesAt("on_train_batch_start", 4)])
    model.moves.clear()
    assert fit(callback, model, 4, max_epochs=1).rates == close([0.4, 0.3, 0.2, 0.1])


def test_a_callback_keeps_no_interrupted_fit_alive():
    callback, model = ScheduleCallback(Cosine(0.1)), Probe()
    with pytest.raises(SystemExit):
        fit(callback, model, max_steps=4, callbacks=[RaisesAt("on_train_batch_start", 2, KeyboardInterrupt)])
    references = weakref.ref(model), weakref.ref(model.trainer)
    del model, callback.log, callback.log_dict  # Lightning gives each callback these methods of the module
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_after_backward"])
def test_ctrl_c_leaves_a_schedule_free_optimizer_at_its_average(hook):
    def probe():
        return Probe(lambda module: schedulefree.SGDScheduleFree(module.parameters()))

    averaged, model = fit(0.1, probe(), max_steps=4).w.item(), probe()
    with pytest.raises(SystemExit):
        fit(0.1, model, max_steps=8, callbacks=[OnExceptionCheckpoint("."), RaisesAt(hook, 4, KeyboardInterrupt)])
    assert model.w.item() == close(averaged)
    assert torch.load("on_exception.ckpt")["state_dict"]["w"].item() == close(averaged)


def test_the_folds_of_one_trainer_are_equal(caplog):
    trainer, folds = make_trainer(ScheduleCallback(Linear(1.0, 0), plateau=HALVES), max_epochs=4), [Probe(), Probe()]
    for model in folds:
        trainer.fit_loop.epoch_progress.reset()
        trainer.fit(model, DataLoader(range(1)), DataLoader(range(1)))
    assert [model.rates for model in folds] == [close([1, 0.75, 0.25, 0.0625])] * 2
    assert messages(caplog) == ["The Trainer's progress was reset, so the schedule starts over."]


def test_a_later_fold_resumes_on_its_own_clock():
    trainer = fit(Linear(1.0, 0), data=2, max_epochs=2, save=True).trainer
    trainer.fit_loop.epoch_progress.reset()
    trainer.fit(Probe(), DataLoader(range(2)))
    assert fit(Linear(1.0, 0), data=2, max_epochs=2, ckpt=5).rates == close([0.75, 0.5, 0.25])


def test_another_module_does_not_inherit_the_cuts_of_the_last(caplog):
    trainer, model = fit(ScheduleCallback(0.1, plateau=HALVES), data=1, validate=True, max_epochs=4).trainer, Probe()
    trainer.fit_loop.max_epochs = 5
    trainer.fit(model, DataLoader(range(1)), DataLoader(range(1)))
    assert model.rates == close([0.1])
    assert "this Trainer's fit of another module" in messages(caplog)[-1]


def test_a_second_fit_may_have_another_type_of_optimizer():
    model = fit(lambda t: 0.1 / (t + 1), max_steps=2)
    model.make_optimizer = lambda module: torch.optim.Adamax(module.parameters())
    model.trainer.fit_loop.epoch_loop.max_steps = 4
    model.trainer.fit(model, torch.utils.data.DataLoader(range(8)))
    assert model.rates == pytest.approx([0.1 / t for t in (1, 2, 3, 4)])


def test_a_callback_that_the_module_makes_anew_for_each_call_goes_on_with_the_trainers_run():
    class Configures(Probe):
        def configure_callbacks(self):
            return ScheduleCallback(Linear(1, 1, self.trainer.max_epochs), plateau=Plateau("metric", 0.5, 0))

    model, trainer, data = Configures(), make_trainer(max_epochs=3), DataLoader(range(1))
    trainer.fit(model, data, data)
    trainer.validate(model, data, verbose=False)
    trainer.save_checkpoint("validated.ckpt")
    trainer.fit_loop.max_epochs = 5
    trainer.fit(model, data, data)
    make_trainer(max_epochs=5).fit(resumed := Configures(), data, data, ckpt_path="validated.ckpt")
    assert (model.rates, resumed.rates) == ([1, 1, 0.5, 0.25, 0.125], [0.25, 0.125])


@pytest.mark.parametrize(
    ("first", "edit", "second", "rates"),
    [
        (1.0, ("scale", 0.5), 0.25, [0.5, 0.5, 0.25, 0.25]),
        (lambda t: 1.0, ("scale", 0.5), lambda t: 0.25, [0.5, 0.5, 0.25, 0.25]),
        (Linear(1, 0, 2), ("cool_down", 2), Linear(1, 0, 4), [1, 0.5, 0.5, 0.25]),
    ],
)
def test_a_callback_with_other_rates_or_after_a_cooldown_is_a_new_stage(first, edit, second, rates):
    steers = L.Callback()
    steers.on_train_start = lambda trainer, _: getattr(trainer.callbacks[0], edit[0])(edit[1])
    trainer = fit(first, model := Probe(), max_steps=2, callbacks=[steers]).trainer
    trainer.callbacks, trainer.should_stop = [ScheduleCallback(second)], False
    trainer.fit_loop.epoch_loop.max_steps = 4
    trainer.fit(model, DataLoader(range(9)))
    assert model.rates == close(rates)
