from contextlib import nullcontext

import lightning as L
import pytest
import pytorch_lightning
import schedulefree
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import SGD
from torch.optim.swa_utils import SWALR
from torch.utils.data import DataLoader

from lightning_sched import ConfigError, Cosine, ScheduleCallback, ScheduleWarning, SgdConfig, Warmup

from support.harness import Probe, Probing, close, cosine, fit, make_trainer, messages, needs


def tunable(rate=0.5):
    model = Probe(lambda module: SgdConfig().init(module, lr=module.lr))
    model.lr = rate
    return model


def find_and_fit(callback, with_tuner, rate=0.5):
    model, loader = tunable(rate), DataLoader(range(50))
    finder = [] if with_tuner else [callbacks.LearningRateFinder(num_training_steps=20, early_stop_threshold=None)]
    trainer = make_trainer(callback, finder, max_steps=5, limit_val_batches=0)
    if with_tuner:
        Tuner(trainer).lr_find(model, loader, loader, num_training=20, early_stop_threshold=None)
    trainer.fit(model, loader, loader)
    return model


@pytest.mark.parametrize("with_tuner", [pytest.param(False, marks=needs(lightning="2.5.3")), True])
def test_lr_finds_result_is_used_or_refused(with_tuner):
    model = find_and_fit(ScheduleCallback(Warmup(1, 4), relative=True), with_tuner)
    assert model.lr != 0.5
    assert model.rates[-5:] == close([model.lr * share for share in (0.25, 0.5, 0.75, 1, 1)])
    with pytest.raises(ConfigError, match=r"unused.*relative=True"):
        find_and_fit(Cosine(0.1), with_tuner)


@needs(lightning="2.5.3")
def test_a_finders_rate_is_not_multiplied_by_the_constructed_one():
    with pytest.raises(ConfigError, match="peaks at a rate, and would multiply that"):
        find_and_fit(ScheduleCallback(Cosine(1e-3), relative=True), with_tuner=False, rate=1e-3)


def test_a_finder_that_only_suggests_leaves_the_schedule_alone():
    model, loader = tunable(), DataLoader(range(50))
    trainer = make_trainer(Cosine(0.1), max_steps=5, limit_val_batches=0)
    Tuner(trainer).lr_find(model, loader, loader, num_training=20, early_stop_threshold=None, update_attr=False)
    trainer.fit(model, loader, loader)
    assert model.rates[-5:] == close(cosine(0.1, 5))


@pytest.mark.parametrize("with_tuner", [False, True])
def test_the_schedule_fits_the_batch_size_that_was_found(with_tuner):
    class Scalable(Probe):
        batch_size = 1

        def train_dataloader(self):
            return DataLoader(range(64), batch_size=self.batch_size)

        val_dataloader = train_dataloader

    model = Scalable(SgdConfig().init)
    finder = [] if with_tuner else [callbacks.BatchSizeFinder(max_trials=2)]
    trainer = make_trainer(Cosine(0.1), finder, max_epochs=1, limit_val_batches=0)
    if with_tuner:
        Tuner(trainer).scale_batch_size(model, max_trials=2)
    trainer.fit(model)
    total = 64 // model.batch_size
    assert total < 64
    assert model.rates[-total:] == close(cosine(0.1, total))


def test_swa_takes_over_with_a_message_and_keeps_charge_on_a_resume(caplog):
    def run(**arguments):
        swa = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=4, annealing_epochs=2, device=None)
        return fit(Cosine(0.1), data=2, max_epochs=6, callbacks=[swa], **arguments).rates

    rates = run(save=True)
    assert rates[:6] == close(cosine(0.1, 12)[:6])
    assert rates[-2:] == close([0.01, 0.01])
    assert messages(caplog) == [
        "StochasticWeightAveraging sets the learning rate from step 6. ScheduleCallback now only logs it."
    ]
    # Some versions of torch put these into SWA's own state, and the oldest loads them without asking.
    with getattr(torch.serialization, "safe_globals", nullcontext)([getattr, SWALR]):
        assert run(ckpt=11) == close([0.01])


def test_swa_may_take_over_a_resumed_schedule_that_has_ended_at_0():
    def run(**arguments):
        swa = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=3, annealing_epochs=1, device=None)
        return fit(ScheduleCallback(Cosine(0.1), total_steps=4), data=2, max_epochs=5, callbacks=[swa], **arguments)

    with pytest.warns(ScheduleWarning, match="planned for 4 updates"):
        unbroken = run(save=True).rates
    assert unbroken[:4] + unbroken[-2:] == close([*cosine(0.1, 4), 0.01, 0.01])
    assert run(ckpt=4).rates == close(unbroken[4:])


@pytest.mark.parametrize("name", ["WeightAveraging", "EMAWeightAveraging"])
@needs(lightning="2.6")
def test_weight_averaging_changes_no_rate(name):
    neighbour = getattr(callbacks, name)
    assert fit(Cosine(0.1), max_steps=6, callbacks=[neighbour()], save=True).rates == close(cosine(0.1, 6))
    assert fit(Cosine(0.1), max_steps=6, callbacks=[neighbour()], ckpt=2).rates == close(cosine(0.1, 6, 2))


class Unfreezes(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


def finetune(neighbour, make_optimizer, schedule=None, **arguments):
    model = Probe(make_optimizer)
    model.backbone = nn.Linear(1, 1, bias=False).double()
    return fit(schedule or Cosine(0.1), model, data=2, max_epochs=4, callbacks=[neighbour], **arguments).moves


@pytest.mark.parametrize("make", [SgdConfig().init, lambda module: SGD([module.w], lr=3)])
def test_an_unfrozen_backbone_follows_at_a_tenth_also_after_a_resume(make):
    expected = [0, 0, *cosine(0.01, 8, 2)]
    assert finetune(Unfreezes(), make, save=True)["backbone.weight"] == close(expected)
    for step in (1, 2, 3, 4):
        moves = finetune(Unfreezes(), make, ckpt=step)
        assert (moves["w"], moves["backbone.weight"]) == (close(cosine(0.1, 8, step)), close(expected[step:]))


def test_backbone_finetuning_sets_the_ratio_at_each_epoch():
    def run(**arguments):
        return finetune(callbacks.BackboneFinetuning(1), SgdConfig().init, **arguments)["backbone.weight"]

    main, expected = cosine(0.1, 8), [0, 0]
    for t, rate in ((2, main[2] / 10), (4, main[2] / 5), (6, main[6])):  # doubling, until it has caught up
        expected += [rate, rate * main[t + 1] / main[t]]
    assert run(save=True) == close(expected)
    assert run(ckpt=5) == close(expected[5:])


@pytest.mark.parametrize(("given", "rates"), [(None, [0.003, 0.004]), (0.05, [0.015, 0.02])])
def test_backbone_finetuning_in_a_warmup_keeps_its_fraction_and_never_outgrows_a_higher_rate(given, rates):
    neighbour = callbacks.BackboneFinetuning(1, backbone_initial_lr=given)
    moves = finetune(neighbour, SgdConfig().init, lambda t: 0.01 * (t + 1) if t < 6 else 0.1)
    assert moves["backbone.weight"][2:4] == close(rates)


def test_another_finetuning_callback_keeps_its_fraction_beside_it():
    model = Probe(SgdConfig().init)
    model.backbone = nn.Linear(1, 1, bias=False).double()
    neighbours = [Unfreezes(), callbacks.BackboneFinetuning(9)]
    moves = fit(lambda t: 0.01 * (t + 1), model, data=2, max_epochs=4, callbacks=neighbours).moves
    assert moves["backbone.weight"][2:] == close([rate / 10 for rate in moves["w"][2:]])


def test_configure_callbacks():
    class Brings(Probe):
        def configure_callbacks(self):
            return self.own

    model = Brings()
    model.own = [ScheduleCallback(Cosine(0.1))]
    assert fit(0.5, model, max_steps=3).rates == close(cosine(0.1, 3))
    model.own *= 2
    model.own[1] = ScheduleCallback(0.1)
    with pytest.raises(ConfigError, match="one ScheduleCallback"):
        fit(None, model, max_steps=3)


def test_a_trainer_of_pytorch_lightning():
    class Old(Probing, pytorch_lightning.LightningModule):
        pass

    uneven = pytorch_lightning.callbacks.GradientAccumulationScheduler({1: 4})
    model = fit(Cosine(0.1), Old(), package=pytorch_lightning, max_epochs=2, callbacks=[uneven])
    assert model.rates == close(cosine(0.1, 10))
    with pytest.raises(ConfigError, match="total_steps"):
        fit(Cosine(0.1), Old(), package=pytorch_lightning)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_schedule_free_optimizer_is_validated_and_saved_at_its_average(weights_only):
    weight = nn.Parameter(torch.zeros(1, dtype=torch.float64))
    optimizer, averages = schedulefree.SGDScheduleFree([weight]), []
    for rate in (0.05, 0.1, 0.1, 0.1, 0.1, 0.1):
        optimizer.train()
        weight.grad, optimizer.param_groups[0]["lr"] = torch.ones_like(weight), rate
        optimizer.step()
        optimizer.eval()
        averages.append(weight.item())

    class Free(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.w, self.validated = nn.Parameter(torch.zeros(1, dtype=torch.float64)), []

        def training_step(self, batch):
            return self.w.sum()

        def validation_step(self, batch, batch_idx):
            self.validated += [self.w.item()] * (batch_idx == 0)

        def configure_optimizers(self):
            return schedulefree.SGDScheduleFree([self.w])

    saver = callbacks.ModelCheckpoint(
        ".", "{step}", every_n_train_steps=2, save_top_k=-1, save_weights_only=weights_only
    )
    model = fit(Warmup(0.1, 2), Free(), data=3, max_epochs=2, validate=True, callbacks=[saver])
    assert model.validated == close([averages[2], averages[5]])
    assert model.w.item() == close(averages[5])
    assert torch.load("step=2.ckpt")["state_dict"]["w"].item() == close(averages[1])
    if not weights_only:
        assert fit(Warmup(0.1, 2), Free(), data=3, max_epochs=2, ckpt="step=2.ckpt").w.item() == close(averages[5])


def test_an_unfrozen_group_follows_changed_settings():
    def decays(decay, scheduled, **arguments):
        model = Probe(lambda module: SGD([module.w], weight_decay=decay))
        model.backbone = nn.Linear(1, 1).double()
        callback = ScheduleCallback(0.1, hyperparameters={"weight_decay": scheduled})
        fit(callback, model, data=2, max_epochs=3, callbacks=[Unfreezes()], **arguments)
        return [group["weight_decay"] for group in model.trainer.optimizers[0].param_groups]

    assert decays(0.1, 0.05, save=True) == decays(0.001, 0.05, ckpt=3) == [0.05, 0.05]
    assert decays(0.001, None, ckpt=3) == [0.001, 0.001]


def test_an_unfrozen_group_gets_its_rules_also_after_a_resume():
    def make(module):
        return SgdConfig().init(module, groups={"match": "backbone.*", "lr_scale": 0.5})

    plain = finetune(Unfreezes(), SgdConfig().init)["backbone.weight"]
    halved = [rate / 2 for rate in plain]
    assert finetune(Unfreezes(), make, save=True)["backbone.weight"] == close(halved)
    assert finetune(Unfreezes(), make, ckpt=5)["backbone.weight"] == close(halved[5:])


@pytest.mark.parametrize("finder", [callbacks.LearningRateFinder, callbacks.BatchSizeFinder])
def test_a_finder_that_would_undo_a_resume_is_refused(finder):
    fit(0.1, tunable(), max_steps=2, save=True)
    model = tunable()
    model.batch_size, model.train_dataloader = 1, lambda: DataLoader(range(8))
    with pytest.raises(ConfigError, match="remove the finder when you resume"):
        make_trainer(0.1, [finder()], max_steps=4, limit_val_batches=0).fit(model, ckpt_path="2.ckpt")
