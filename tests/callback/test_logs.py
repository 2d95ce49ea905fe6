import logging
import sys
import tracemalloc

import lightning as L
import pytest
from lightning.pytorch.callbacks import LearningRateMonitor, RichProgressBar, TQDMProgressBar

from lightning_sched import Cosine, ParamGroup, ScheduleCallback, ScheduleWarning, SgdConfig

from support.harness import Memory, Probe, close, cosine, fit


def grouped():
    rule = ParamGroup(name="slow", match="v", lr_scale=0.1, weight_decay=0.25)
    return Probe(lambda module: SgdConfig().init(module, groups=[rule]), ("w", "v"))


@pytest.mark.parametrize(("every", "accumulate"), [(1, 1), (3, 1), (2, 3)])
def test_every_logger_gets_the_used_rate_at_the_step_of_the_loss(every, accumulate):
    loggers = [Memory(), Memory()]
    arguments = {"logger": loggers, "log_every_n_steps": every, "accumulate_grad_batches": accumulate}
    model = fit(Cosine(0.1), max_steps=9, **arguments)
    for logger in loggers:
        assert logger.series["lr"] == close({step: model.rates[step] for step in logger.series["loss"]})
        assert logger.series.keys() == {"lr", "loss", "epoch"}


def test_a_batch_that_stops_the_run_is_logged_like_its_loss():
    class Stops(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 3

    logger = Memory()
    fit(0.1, max_steps=9, logger=logger, callbacks=[Stops()])
    assert logger.series["lr"].keys() == logger.series["loss"].keys() == {2}


def test_groups_are_shown_and_logged_by_name(caplog):
    logger = Memory()
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        fit(ScheduleCallback(Cosine(0.1), log_name="rate"), grouped(), max_steps=3, logger=logger, log_every_n_steps=1)
    assert logger.values("rate") == logger.values("rate/default") == close(cosine(0.1, 3))
    assert logger.values("rate/slow") == close(cosine(0.01, 3))
    assert "slow sgd 1 schedule x 0.1 0.01 0.01 0.25" in " ".join(caplog.text.split())


def test_logging_can_be_turned_off():
    logger = Memory()
    fit(ScheduleCallback(0.1, log_name=None), grouped(), max_steps=2, logger=logger, log_every_n_steps=1)
    assert logger.series.keys() == {"loss", "epoch"}


def test_a_clash_with_the_modules_key_is_told():
    with pytest.warns(ScheduleWarning, match="The module logs loss too"):
        fit(ScheduleCallback(0.1, log_name="loss"), max_steps=2, logger=Memory(), log_every_n_steps=1)


@pytest.mark.parametrize("bar", [RichProgressBar, TQDMProgressBar])
def test_the_bar_shows_a_small_rate(bar, capsys):
    fit(1.2e-5, max_steps=2, callbacks=[bar(leave=True)], enable_progress_bar=True)
    assert "1.2e-05" in capsys.readouterr().out


def test_lightnings_monitor_is_not_stale_even_if_it_is_listed_first():
    logger = Memory()
    fit(Cosine(0.1), max_steps=4, callbacks=[LearningRateMonitor("step")], logger=logger, log_every_n_steps=1)
    assert logger.values("lr-SGD") == close(cosine(0.1, 4))


def test_memory_does_not_grow_with_the_run():
    held = []

    class Measures(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1100:  # Python 3.10 adds caches to a function at its 1024th call
                tracemalloc.start()
            if trainer.global_step in (1200, 1700):
                sys._clear_type_cache()  # which keeps up to 4,096 of the names that torch's calls look up
                ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/lightning_sched/*")])
                held.append(sum(trace.size for trace in ours.traces))

    fit(Cosine(0.1), grouped(), max_steps=1700, callbacks=[Measures()])
    tracemalloc.stop()
    assert held[1] - held[0] < 2000
