"""`GradientGuard`, against loops that leave the bad updates out by hand."""

import copy
import gc
import math
import weakref
from random import Random

import accelerate
import lightning as L
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import SGD

import lightning_sched as ls
from lightning_sched import ConfigError, GradientGuard, ScheduleCallback, Scheduler

from support.harness import ManualProbe, Memory, Probe, close, cosine, fit, messages
from support.loops import Weights, load, save

NAN = math.nan
OPTIMIZERS = {
    "ours": lambda params: ls.AdamWConfig(weight_decay=0.1).init(params),
    "adamw": lambda params: torch.optim.AdamW(params),
    "fused": lambda params: torch.optim.AdamW(params, fused=True),
    "prodigy": lambda params: prodigyopt.Prodigy(params),
    "schedulefree": lambda params: schedulefree.AdamWScheduleFree(params),
    "lookahead": lambda params: pytorch_optimizer.Lookahead(SGD(params, momentum=0.9), k=2),
}


class Scaled(Probe):
    """The gradient of each batch is a given number."""

    def __init__(self, gradients, make_optimizer=None):
        super().__init__(make_optimizer)
        self.given, self.path = gradients, []

    def loss(self):
        return self.w.sum() * self.given[self.trainer.fit_loop.total_batch_idx]

    def on_train_batch_end(self, *_):
        self.path.append(self.w.item())

    def on_before_optimizer_step(self, optimizer):
        pass


def guarded(gradients, guard=None, schedule=0.1, make_optimizer=None, **arguments):
    logger, callback = Memory(), ScheduleCallback(schedule, guard=guard or GradientGuard())
    settings = {"data": len(gradients), "max_epochs": 1, "logger": logger, "log_every_n_steps": 1} | arguments
    return fit(callback, Scaled(gradients, make_optimizer), **settings), logger


def skips_among(norms, **settings):
    weight, skips = torch.zeros(1, requires_grad=True), []
    optimizer = SGD([weight])
    scheduler = Scheduler(optimizer, 1.0, guard=GradientGuard(**settings))
    for step, norm in enumerate(norms):
        weight.data, weight.grad = torch.zeros(1), torch.tensor([norm])
        optimizer.step()
        scheduler.step()
        skips += [step] if weight.item() == 0 else []
    assert scheduler.metrics["skipped"] == len(skips)
    return skips


def noise(count, deviation, seed=0):
    random = Random(seed)
    return [random.lognormvariate(0, deviation) for _ in range(count)]


def test_a_skipped_update_counts_for_the_schedule_and_is_logged(caplog):
    model, logger = guarded([1, NAN, 1, math.inf, 2], schedule=ls.Cosine(0.1), log_every_n_steps=5)
    rates = cosine(0.1, 5)
    assert model.rates == close([rates[0], 0, rates[2], 0, 2 * rates[4]])
    assert logger.series["skipped"] == {1: 1, 3: 2, 4: 2}, "a skip is logged whenever it happens"
    assert logger.series["grad_norm"][4] == 2
    assert [each[:32] for each in messages(caplog)] == ["The update at step 1 is skipped,"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_skip_leaves_any_optimizer_as_it_was(name):
    def run(gradients):
        model, _ = guarded(gradients, schedule=1.0, make_optimizer=lambda module: OPTIMIZERS[name]([module.w]))
        return model.w.item(), str(model.trainer.optimizers[0].state_dict().values()).partition("Parameter")[0]

    assert run([NAN, 1, 2, NAN, NAN, 3, 1, 2]) == run([1, 2, 3, 1, 2])


@pytest.mark.parametrize("deviation", [0, 0.05, 0.3, 1.0])
def test_a_clean_run_skips_next_to_nothing(deviation):
    falling = [norm * (0.3 + 10 / (1 + t)) for t, norm in enumerate(noise(1000, deviation))]
    rising = [norm * (1 + t) for t, norm in enumerate(noise(1000, deviation, seed=1))]
    assert len(skips_among(falling) + skips_among(rising)) <= 2


@pytest.mark.parametrize("deviation", [0, 0.1, 0.4])
def test_each_spike_is_skipped_also_early_and_close_to_others(deviation):
    spikes = [20, 50, 51, 52, 70, 100, 299]
    norms = [norm * (0.3 + 10 / (5 + t)) * (100 if t in spikes else 1) for t, norm in enumerate(noise(300, deviation))]
    assert skips_among(norms) == spikes
    assert skips_among(norms, sigmas=None) == []


@pytest.mark.parametrize("window", [8, 128, 2000])
@pytest.mark.parametrize("deviation", [0, 0.3])
def test_a_lasting_rise_is_soon_accepted(deviation, window):
    norms = [norm * (10 if t >= 200 else 1) for t, norm in enumerate(noise(400, deviation))]
    assert set(skips_among(norms, window=window)) <= set(range(200, 215))


def test_patience_ends_the_run_with_good_weights():
    model = Scaled([1, NAN, NAN, 1, NAN, NAN, NAN, 1])
    with pytest.raises(ConfigError, match="not finite in 3 updates in a row, up to step 6"):
        fit(ScheduleCallback(0.1, guard={"patience": 3}), model, max_epochs=1)
    assert model.w.item() == close(-0.2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64])
def test_it_clips_as_torch_does(dtype):
    torch.manual_seed(0)
    ours = [torch.zeros(size, dtype=dtype, requires_grad=True) for size in (5, 7, 3)]
    theirs = copy.deepcopy(ours)
    for one, other in zip(ours[:2], theirs):
        one.grad = 3 * torch.randn_like(one)
        other.grad = one.grad.clone()
    optimizer = SGD([{"params": ours[:1]}, {"params": ours[1:]}])
    scheduler = Scheduler(optimizer, 1.0, guard=GradientGuard(max_norm=0.5))
    optimizer.step()
    norm = nn.utils.clip_grad_norm_(theirs, 0.5)
    assert scheduler.metrics["grad_norm"] == pytest.approx(norm.item(), rel=0.01)
    torch.testing.assert_close([-each for each in ours[:2]], [each.grad for each in theirs[:2]], rtol=0.02, atol=0)


def test_a_sparse_gradient_is_summed_before_its_norm_is_taken():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    optimizer = SGD(table.parameters())
    scheduler = Scheduler(optimizer, 1.0, guard=GradientGuard(max_norm=1))
    table(torch.tensor([0, 0, 0, 2, 2, 2, 2])).sum().backward()
    optimizer.step()
    assert (scheduler.metrics["grad_norm"], table.weight.flatten().tolist()) == (5, pytest.approx([-0.6, 0, -0.8]))


def test_it_sees_the_gradients_before_the_trainer_clips_them():
    model, logger = guarded([2] * 10 + [200, 2], gradient_clip_val=1.0)
    assert model.rates == pytest.approx([0.1] * 10 + [0, 0.1], rel=1e-5)
    assert logger.values("grad_norm") == [2] * 10 + [200, 2]


def test_one_bad_batch_spoils_only_its_accumulation():
    model, logger = guarded([1, 1, NAN, 1, 1, 3], accumulate_grad_batches=2)
    assert (model.rates, logger.values("skipped")) == (close([0.1, 0, 0.2]), [0, 1, 1])


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_may_lower_its_scale_for_as_long_as_it_needs(fused):
    def run(gradients):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**8))
        model, logger = Scaled(gradients, lambda module: SGD(module.parameters(), fused=fused)).float(), Memory()
        callback = ScheduleCallback(0.1, guard=GradientGuard(max_norm=1, patience=2))
        fit(callback, model, len(gradients), max_epochs=1, plugins=plugin, logger=logger, log_every_n_steps=1)
        return model, logger

    model, logger = run([math.inf] * 5 + [4, 0.5])
    assert model.path[-3:] == pytest.approx([0, -0.1, -0.15])
    assert (logger.values("grad_norm")[-2:], logger.values("skipped")[-1]) == ([4, 0.5], 5)
    with pytest.raises(ConfigError, match="up to step 9"):
        run([NAN] * 12)


@pytest.mark.parametrize("is_accelerated", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_in_a_loop_with_a_scaler(fused, is_accelerated):
    model, scaler = Weights().float(), torch.amp.GradScaler("cpu")
    optimizer = SGD(model.parameters(), fused=fused)
    if is_accelerated:
        accelerate.Accelerator(cpu=True)
        optimizer = accelerate.optimizer.AcceleratedOptimizer(optimizer, scaler=scaler)
    scheduler = Scheduler(optimizer, 0.1, guard=GradientGuard(max_norm=1, patience=2))
    for gradient in [math.inf] * 3 + [2] * 10 + [500, 2]:
        scaler.scale(model() * gradient).backward()
        optimizer.step() if is_accelerated else (scaler.step(optimizer), scaler.update())
        optimizer.zero_grad()
        scheduler.step()
    assert (model.w.item(), scheduler.metrics) == (pytest.approx(-1.1), {"lr": 0.1, "grad_norm": 2, "skipped": 4})


@pytest.mark.parametrize("raw", [False, True])
def test_in_manual_optimization_each_optimizer_has_its_own(raw):
    model, logger = ManualProbe(raw=raw), Memory()
    model.v.register_hook(lambda grad: grad * (NAN if model.trainer.fit_loop.total_batch_idx == 1 else 1))
    fit(ScheduleCallback(ls.Cosine(0.1), guard=True), model, 4, max_epochs=1, logger=logger, log_every_n_steps=1)
    rates = cosine(0.1, 4)
    assert model.moves == {"w": close(rates), "v": close([rates[0], 0, *rates[2:]])}
    assert (logger.values("skipped"), logger.values("skipped-1")) == ([0] * 4, [0, 1, 1, 1])


def test_a_resume_has_the_window():
    gradients = [1] * 9 + [NAN, 1, 50, 1, 9, 9, 9, 9, 9, 9, 9, 9]
    whole, logs = guarded(gradients, save=True)
    resumed, resumed_logs = guarded(gradients, ckpt=11)
    assert resumed.path == whole.path[11:]
    assert resumed_logs.values("skipped") == logs.values("skipped")[11:]
    assert whole.rates[11] == 0 < whole.rates[-1]


def test_a_rollback_in_a_loop_takes_the_count_back():
    model = Weights()
    optimizer = SGD(model.parameters())
    scheduler = Scheduler(optimizer, 0.1, guard=True)

    def update():
        optimizer.step(lambda: (model() * NAN).backward())
        scheduler.step()

    update()
    states = save(optimizer, scheduler)
    update(), update()
    load((optimizer, scheduler), states)
    update()
    assert (model.w.item(), scheduler.last_epoch, scheduler.metrics["skipped"]) == (0, 2, 2)


def test_a_bad_batch_does_not_stay_in_the_batch_norms():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = SGD(model.parameters())
    scheduler, statistics = Scheduler(optimizer, 0.1, module=model, guard=True), []
    for batch in (torch.eye(2), torch.eye(2) * NAN):
        model(batch).sum().backward()
        optimizer.step()
        scheduler.step()
        statistics.append([model[1].running_mean.tolist(), model[1].running_var.tolist()])
    assert statistics[0] == statistics[1]


def test_the_optimizer_is_left_as_it_was_found_and_is_freed():
    model, _ = guarded([1, 1])
    assert "step" not in vars(model.trainer.optimizers[0])
    optimizer = SGD(Weights().parameters())
    Scheduler(optimizer, 0.1, guard=True)
    alive = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert alive() is None


def test_it_goes_on_after_a_release_and_in_a_copy():
    model = Weights()
    optimizer = SGD(model.parameters())
    model, optimizer, scheduler = copy.deepcopy((model, optimizer, Scheduler(optimizer, 0.1, guard=True)))
    scheduler.release()
    torchs = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for gradient in (1.0, NAN, 1.0):
        model.w.grad = torch.tensor([gradient], dtype=torch.float64)
        optimizer.step()
        torchs.step()
    assert model.w.item() == close(-0.125)


def test_where_it_cannot_work_it_is_refused():
    model = Weights()
    with pytest.raises(ConfigError, match="guard: cannot work, since LBFGS"):
        fit(ScheduleCallback(0.1, guard=True), Probe(ls.LBFGSConfig().init), max_steps=1)
    step = (optimizer := SGD(model.parameters())).step
    scheduler = Scheduler(optimizer, 0.1, guard=True)
    model().backward()
    with pytest.raises(ConfigError, match=r"has bypassed optimizer\.step"):
        step()
    assert (model.w.item(), scheduler.last_epoch) == (0, 0)


@pytest.mark.parametrize("field", ["max_norm", "sigmas", "window", "patience"])
@pytest.mark.parametrize("value", [0, -1, NAN, "big"])
def test_a_bad_value_is_named(field, value):
    with pytest.raises(ConfigError, match=f"guard.{field}: "):
        ScheduleCallback(0.1, guard={field: value})


def test_swa_takes_over_the_rate_and_the_guard_stays():
    swa = L.pytorch.callbacks.StochasticWeightAveraging(0.1, 1, annealing_epochs=1, device="cpu")
    model, logger = guarded([1, 1, 1, NAN, 1, 1], data=2, max_epochs=3, callbacks=[swa])
    assert (model.rates, logger.values("skipped")[-1]) == (close([0.1, 0.1, 0.1, 0, 0.1, 0.1]), 1)


def test_it_comes_after_the_modules_own_hook_and_before_a_manual_clip():
    model = Scaled([1, NAN, 1])
    model.on_before_optimizer_step = lambda _: model.w.grad.nan_to_num_(2.0)
    fit(ScheduleCallback(0.1, guard={"patience": 1}), model, 3, max_epochs=1, gradient_clip_val=9)
    assert model.rates == close([0.1, 0.2, 0.1])

    class Manual(Scaled):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss())
            self.clip_gradients(self.optimizers(), 1.0, "value")
            self.optimizers().step()
            self.zero_grad()

    model = Manual([2] * 9 + [200, 2])
    model.automatic_optimization = False
    fit(ScheduleCallback(0.1, guard=True), model, 11, max_epochs=1)
    assert model.path[-3:] == close([-0.9, -0.9, -1.0])
    assert "clip_gradients" not in vars(model.trainer.precision_plugin)


def test_a_master_copy_is_guarded_too():
    optimizer = SGD([weight := torch.zeros(1)])
    scheduler = Scheduler(optimizer, 1.0, guard={"max_norm": 1})
    for gradient in (1000, NAN):
        weight.grad = torch.tensor([float(gradient)])
        optimizer.step()
        scheduler.step()
    assert weight.item() == pytest.approx(-1)


def test_sam_is_refused():
    with pytest.raises(ConfigError, match="SAM moves the weights"):
        Scheduler(pytorch_optimizer.SAM(Weights().parameters(), SGD, lr=0.1), 0.1, guard=True)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 2**23 + 5), (torch.bfloat16, 2**23), (torch.bfloat16, 99)])
def test_the_norm_of_a_huge_or_a_16_bit_gradient_is_right(dtype, size):
    weight = torch.zeros(size, dtype=dtype, requires_grad=True)
    scheduler = Scheduler(optimizer := SGD([weight]), 0.1, guard=True, diagnostics_every=1)
    weight.grad = torch.full_like(weight, 0.01)
    optimizer.step(), scheduler.step()
    exact = pytest.approx(weight.grad[0].item() * size**0.5, rel=1e-5)
    assert [scheduler.metrics[key] for key in ("grad_norm", "grad_norm/group0")] == [exact, exact]
