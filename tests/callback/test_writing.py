import gc
import weakref
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import SGD
from torch.utils.data import DataLoader

import lightning_sched as ls
from lightning_sched import ConfigError, Cosine, Linear, ScheduleCallback, ScheduleWarning, Warmup

from support.harness import WEIGHTS_ONLY, AddsGroup, Memory, Probe, close, cosine, fit, make_trainer


def two_groups(first, second, **defaults):
    return Probe(lambda m: SGD([{"params": [m.w], **first}, {"params": [m.v], **second}], **defaults), ("w", "v"))


@pytest.mark.parametrize(
    ("first", "second", "ratios"),
    [
        ({"lr": 0.5}, {"lr": 2.0}, (0.25, 1)),
        ({"lr_scale": 0.1}, {"lr_scale": 2.0}, (0.1, 2)),
        ({"lr": 9.0, "lr_scale": 0.5}, {"lr": 1e-4}, (0.5, 1)),
        ({"lr": 0.0}, {"lr": 0.0}, (1, 1)),
        ({"lr": 0.0}, {"lr": 1.0}, (0, 1)),
    ],
)
def test_groups_keep_their_ratios_down_to_a_floor(first, second, ratios):
    model = fit(Cosine(0.1, min_lr=0.02), two_groups(first, second), max_steps=6)
    main = [0.02 + rate for rate in cosine(0.08, 6)]
    for name, ratio in zip("wv", ratios):
        assert model.moves[name] == close([rate * ratio for rate in main])


def test_relative_acts_on_the_main_schedule_only():
    rule = ls.ParamGroup(match="v", schedule=lambda t: 0.3, lr_scale=0.5)
    model = Probe(lambda module: ls.SgdConfig().init(module, lr=0.02, groups=[rule]), ("w", "v"))
    fit(ScheduleCallback(Warmup(1, 2), relative=True), model, max_steps=3, save=True)
    assert (model.moves["w"], model.moves["v"]) == (close([0.01, 0.02, 0.02]), close([0.15] * 3))
    with pytest.raises(ConfigError, match=r"relative: .*with lr="):
        fit(ScheduleCallback(1, relative=True), Probe(ls.SgdConfig().init), max_steps=1)


def test_an_optimizer_and_a_callback_serve_several_fits():
    model = Probe()
    optimizer = SGD(model.parameters(), lr=0.1)
    model.make_optimizer, callback = lambda module: optimizer, ScheduleCallback(Cosine(1), relative=True)
    fit(callback, model, max_steps=3)
    assert fit(callback, model, max_steps=4).rates == close(cosine(0.1, 3) + cosine(0.1, 4))


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_start"])
@pytest.mark.parametrize(("keys", "ratio"), [({"lr": 0.025}, 0.5), ({"lr": 0.005}, 1), ({}, 1), ({"lr_scale": 3}, 3)])
def test_a_group_added_mid_run_follows_and_resumes(hook, keys, ratio):
    def run(**arguments):
        model = Probe(lambda module: SGD([module.w], lr=0.005), ("w", "v"))
        return fit(Cosine(0.1), model, data=2, max_steps=4, callbacks=[AddsGroup(hook, **keys)], **arguments)

    keys = {key: value * 1.0 + 0.0 for key, value in keys.items()}  # equal to the default, but another object
    expected = [rate * ratio for rate in cosine(0.1, 4, 2)]
    assert run(save=True).moves["v"] == close([0, 0, *expected])
    assert run(ckpt=3).moves["v"] == close(expected[1:])


def test_a_group_added_at_rate_zero_needs_a_scale():
    with pytest.raises(ConfigError, match="lr_scale"):
        model = Probe(lambda module: SGD([module.w]), ("w", "v"))
        fit(lambda t: 0, model, max_steps=4, callbacks=[AddsGroup("on_train_batch_start", lr=0.1)])


def test_an_unfrozen_parameter_that_joins_no_optimizer_gets_a_warning():
    class Thaws(Probe):
        def on_train_batch_start(self, batch, batch_idx):
            self.v.requires_grad_(batch_idx > 0)

    model = Thaws(lambda module: torch.optim.SGD([module.w]), ("w", "v"))
    model.v.requires_grad_(False)
    with pytest.warns(ScheduleWarning, match=r"v is unfrozen now, but you have given it to no optimizer") as caught:
        fit(0.1, model, max_steps=4)
    assert [each.category for each in caught].count(ScheduleWarning) == 1


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_start"])
def test_so_does_one_that_joins_the_model_after_the_optimizer_was_built(hook):
    model = Probe()
    setattr(model, hook, lambda: setattr(model, "head", torch.nn.Linear(1, 1, bias=False)))
    with pytest.warns(ScheduleWarning, match=r"head\.weight has joined the model, but you have given it to no"):
        fit(0.1, model, max_steps=4)
    model.on_train_batch_end = lambda *_: SGD(model.head.parameters()).step()  # as an online probe is trained
    del model.head
    assert fit(0.1, model, max_steps=4).rates == close([0.1] * 8)


@pytest.mark.parametrize(
    "optimizer", [partial(torch.optim.LBFGS, max_iter=3, max_eval=9), ls.LBFGSConfig(max_iter=3, max_eval=9).init]
)
def test_a_closure_optimizer_gets_this_updates_rate(optimizer):
    def make(module):
        return optimizer([module.w])

    # With a steady gradient of 1, each of the three inner steps is the rate.
    assert fit(Cosine(0.1), Probe(make), max_steps=4).rates == close([3 * rate for rate in cosine(0.1, 4)])


def test_tensor_rates_stay_tensors_and_a_compiled_step_compiles_once():
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    def descend(groups):
        for group in groups:
            group["params"][0].sub_(group["lr"] * group["params"][0].grad)

    class Compiled(SGD):
        def step(self, closure):
            closure()
            with torch.no_grad():
                descend(self.param_groups)

    def make(module):
        groups = [{"params": [module.w]}, {"params": [module.v], "lr_scale": 0.5}]
        return Compiled(groups, lr=torch.tensor(1.0, dtype=torch.float64))

    model = fit(Cosine(0.1), Probe(make, ("w", "v")), max_steps=6, save=True)
    assert (model.moves["w"], model.moves["v"]) == (close(cosine(0.1, 6)), close(cosine(0.05, 6)))
    assert len(graphs) == 1
    assert fit(Cosine(0.1), Probe(make, ("w", "v")), max_steps=6, ckpt=2).moves["v"] == close(cosine(0.05, 6, 2))


def test_no_step_reads_a_tensor_rate_back(monkeypatch):
    class Guarded(torch.Tensor):
        reads = 0

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            Guarded.reads += function.__name__ in ("item", "__float__", "__bool__", "tolist", "__format__")
            return super().__torch_function__(function, types, args, kwargs or {})

    class Idle(SGD):
        def step(self, closure):
            closure()

    def reads_in(steps):
        Guarded.reads = 0
        model = Probe(lambda module: Idle([module.w], lr=torch.tensor(1.0).as_subclass(Guarded)))
        fit(Cosine(0.1), model, max_steps=steps, logger=Memory(), log_every_n_steps=1)
        return Guarded.reads

    assert reads_in(20) == reads_in(2) > 0


class Overwrites(L.Callback):
    def __init__(self, hook):
        setattr(self, hook, lambda trainer, *_: trainer.optimizers[0].param_groups[0].update(lr=0.7))


def test_a_rate_overwritten_between_updates_is_put_back_with_one_warning():
    with pytest.warns(ScheduleWarning, match=r"At step 1 .* 0\.1 became 0\.7") as caught:
        model = fit(Cosine(0.1), max_steps=4, callbacks=[Overwrites("on_train_batch_end")])
    assert [each.category for each in caught].count(ScheduleWarning) == 1
    assert model.rates == close(cosine(0.1, 4))


def test_a_rate_overwritten_within_the_batch_is_put_back_before_the_update():
    with pytest.warns(ScheduleWarning, match=r"At step 0 .* overwrote .* put back.* release\(\)"):
        model = fit(Cosine(0.1), max_steps=4, callbacks=[Overwrites("on_train_batch_start")])
    assert model.rates == close(cosine(0.1, 4))


@pytest.mark.parametrize(
    ("hook", "optimizer"), [("on_before_optimizer_step", torch.optim.SGD), ("on_train_batch_start", torch.optim.LBFGS)]
)
def test_a_rate_overwritten_too_late_to_be_put_back_stops_the_run(hook, optimizer):
    with pytest.raises(ConfigError, match=r"At step 0 .* overwrote"):
        fit(Cosine(0.1), Probe(lambda module: optimizer([module.w])), max_steps=4, callbacks=[Overwrites(hook)])


@pytest.mark.parametrize("is_returned", [True, False])
def test_a_torch_scheduler_is_refused(is_returned):
    def make(module):
        optimizer = SGD([module.w])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return ([optimizer], [scheduler]) if is_returned else optimizer

    with pytest.raises(ConfigError, match="Delete the lines that construct and return it"):
        fit(0.1, Probe(make), max_steps=1)


def test_asgd_is_told_that_it_applies_each_rate_late():
    with pytest.warns(ScheduleWarning, match="ASGD"):
        fit(Cosine(0.1), Probe(lambda module: torch.optim.ASGD([module.w])), max_steps=2)


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_an_update_that_the_scaler_skips_still_counts(device):
    class Overflows(Probe):
        def loss(self):
            return super().loss() * (torch.inf if self.global_step == 2 else 1)

        def on_before_optimizer_step(self, optimizer):
            pass

    config = ls.SgdConfig(gradient_clipping=ls.GradientClippingConfig.Value(2))  # far below the scaled gradient
    scaler = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))
    model = fit(
        Cosine(0.1), Overflows(config.init).float(), max_steps=5, plugins=[scaler], accelerator=device, devices=1
    )
    assert model.rates == pytest.approx([0 if t == 2 else rate for t, rate in enumerate(cosine(0.1, 5))], abs=1e-7)


class Regression(L.LightningModule):
    def __init__(self, config):
        super().__init__()
        torch.manual_seed(0)
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 6, bias=False))
        self.losses = []

    def training_step(self, batch):
        inputs = torch.eye(6, device=self.device, dtype=self.dtype)
        loss = (self.net(inputs).float() - inputs).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return self.hparams.config.init(self)


OPTIMIZERS = [
    ls.AdaGradConfig(),
    ls.RmsPropConfig(alpha=0.9),
    ls.SgdConfig(momentum=0.9),
    ls.AdamConfig(amsgrad=True),
    ls.AdamWConfig(),
    ls.AdanConfig(),
    ls.LionConfig(),
    ls.LambConfig(use_trust_ratio=False),
    ls.AdafactorConfig(scale_parameter=False),
    ls.MuonConfig(),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "16-mixed"])
@pytest.mark.parametrize("config", [*OPTIMIZERS, ls.LBFGSConfig(max_iter=2)], ids=lambda config: config._tag)
def test_each_optimizer_learns_under_clipping_and_resumes_bit_for_bit(config, precision, device):
    def run(**arguments):
        if precision == "16-mixed":
            arguments["plugins"] = [MixedPrecision(precision, device, torch.amp.GradScaler(device, 128))]
        else:
            arguments["precision"] = precision
        model = Regression(config)
        trainer = make_trainer(
            Cosine(0.03), max_steps=8, gradient_clip_val=0.2, accelerator=device, devices=1, **arguments
        )
        return model, trainer

    saver = L.pytorch.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=-1)
    whole, trainer = run(callbacks=[saver])
    if precision == "16-mixed" and isinstance(config, ls.LBFGSConfig):
        with pytest.raises(Exception, match="AMP and the LBFGS optimizer are not compatible"):
            trainer.fit(whole, DataLoader(range(8)))
        return
    trainer.fit(whole, DataLoader(range(8)))
    resumed, trainer = run()
    trainer.fit(resumed, DataLoader(range(8)), ckpt_path="step=3.ckpt", **WEIGHTS_ONLY)
    assert whole.losses[-1] < whole.losses[0]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_torchs_one_cycle_with_its_momentum_is_reproduced():
    def with_torchs(module):
        optimizer = SGD([module.w], momentum=0.9)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def ours(**arguments):
        momentum = ls.OneCycle(0.85, div_factor=0.85 / 0.95, final_div_factor=1)
        callback = ScheduleCallback(ls.OneCycle(0.1), hyperparameters={"momentum": momentum})
        return fit(callback, Probe(ls.SgdConfig().init), max_steps=20, **arguments).rates

    expected = fit(None, Probe(with_torchs), max_steps=20).rates
    assert ours(save=True) == close(expected)
    assert ours(ckpt=7) == close(expected[7:])


def test_hyperparameters_are_written_logged_and_let_go_of():
    def run(hyperparameters, **arguments):
        rules = [{"match": "v", "weight_decay": 0.05}, {"match": "u", "weight_decay": 0}]
        model = Probe(lambda module: ls.AdamWConfig(weight_decay=0.1).init(module, groups=rules), ("w", "v", "u"))
        fit(ScheduleCallback(0.1, hyperparameters=hyperparameters), model, max_steps=3, **arguments)
        return [
            (group["weight_decay"], group["betas"], group["eps"]) for group in model.trainer.optimizers[0].param_groups
        ]

    logger, schedules = Memory(), {"weight_decay": Linear(0.2, 0.6, 2), "momentum": 0.5, "eps": lambda t: t + 1}
    groups = run(schedules, logger=logger, log_every_n_steps=1, save=True)
    assert groups == [(decay, (0.5, 0.999), 3) for decay in (0.6, 0.3, 0)]
    assert logger.values("weight_decay") == close([0.2, 0.4, 0.6])
    assert run(None, ckpt=2) == [(decay, (0.9, 0.999), 1e-5) for decay in (0.1, 0.05, 0)]


@pytest.mark.parametrize(
    ("hyperparameters", "message"),
    [
        ({"momentun": 0.5}, "hyperparameters.momentun: .*did you mean momentum"),
        ({"nesterov": 1}, "no such number"),
        ({"weight_decay": 0.1}, "decay of 0, which stays 0"),
        ({"momentum": Linear(0.5, 9)}, "at step 1, and must stay below 1"),
    ],
)
def test_bad_hyperparameters_are_refused_before_the_first_update(hyperparameters, message):
    model = Probe()
    with pytest.raises(ConfigError, match=message):
        fit(ScheduleCallback(0.1, hyperparameters=hyperparameters), model, max_steps=3)
    assert not model.batches


def test_a_replaced_optimizer_stops_the_run():
    class Replaces(Probe):
        def on_train_epoch_end(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    with pytest.raises(ConfigError, match="replaced mid-run"):
        fit(Cosine(0.1), Replaces(), max_epochs=2)


@pytest.mark.parametrize("is_added", [True, False])
def test_a_rate_from_before_training_counts_as_constructed(is_added):
    class Early(Probe):
        def on_fit_start(self):
            optimizer = self.trainer.optimizers[0]
            optimizer.add_param_group({"params": [self.v], "lr": 0.01}) if is_added else optimizer.param_groups[
                1
            ].update(lr=0.01)

    model = Early(
        lambda m: SGD([{"params": [weight]} for weight in ([m.w] if is_added else [m.w, m.v])], lr=0.1), ("w", "v")
    )
    assert fit(Warmup(0.1, 2), model, max_steps=3).moves["v"] == close([0.005, 0.01, 0.01])


@pytest.mark.parametrize("make", [ls.RmsPropConfig().init, partial(torch.optim.RMSprop, momentum=0.9)])
def test_rmsprops_momentum_can_start_at_zero(make):
    def run(**arguments):
        callback = ScheduleCallback(0.1, hyperparameters={"momentum": ls.Piecewise([2, 4], [0, 0.9])})
        return fit(callback, Probe(lambda module: make([module.w])), max_steps=5, **arguments).rates

    whole = run(save=True)
    assert whole[4] > whole[2]
    assert run(ckpt=1) == close(whole[1:])


def tensor_rate():
    return Probe(lambda module: SGD([module.w], lr=torch.tensor(1.0, dtype=torch.float64)))


class Fills(L.Callback):
    def __init__(self, hook):
        setattr(self, hook, lambda trainer, *_: trainer.optimizers[0].param_groups[0]["lr"].fill_(0.7))


def test_a_tensor_rate_that_is_overwritten_in_place_is_noticed():
    with pytest.warns(ScheduleWarning, match=r"At step 1 .* 0\.1 became 0\.7"):
        model = fit(Cosine(0.1), tensor_rate(), max_steps=4, callbacks=[Fills("on_train_batch_end")])
    assert model.rates == close(cosine(0.1, 4))
    with pytest.raises(ConfigError, match=r"At step 0 .* overwrote"):
        fit(Cosine(0.1), tensor_rate(), max_steps=4, callbacks=[Fills("on_before_optimizer_step")])


def test_a_removed_group_stops_the_run():
    class Removes(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.optimizers[0].param_groups.pop(0)

    model = two_groups({"lr": 1.0}, {"lr": 0.1})
    with pytest.raises(ConfigError, match="group was removed"):
        fit(0.1, model, data=2, max_epochs=2, callbacks=[Removes()])
    assert model.moves["v"] == close([0.01, 0.01])


def test_an_optimizer_that_is_reloaded_at_the_end_of_a_fit_serves_the_next_alike():
    class RestoresTheBest(Probe):
        def on_train_batch_end(self, *_):
            self.best = getattr(self, "best", None) or (self.global_step == 2 and optimizer.state_dict())

        def on_train_end(self):
            optimizer.load_state_dict(self.best)

    model = RestoresTheBest(lambda module: optimizer)
    optimizer = SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        fit(ScheduleCallback(Cosine(1), relative=True), model, max_steps=4)
    assert model.rates == close(cosine(0.1, 4) * 2)


def test_a_schedule_that_is_a_method_of_the_module_keeps_no_finished_run_alive():
    class Schedules(Probe):
        def rate(self, step):
            return 0.1

    model = Schedules()
    optimizer = weakref.ref(fit(model.rate, model, max_steps=2).trainer.optimizers[0])
    del model
    gc.collect()
    assert optimizer() is None
