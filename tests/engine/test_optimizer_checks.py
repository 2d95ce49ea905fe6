"""Optimizers that would not make the updates that their rate asks for. Each hint is followed."""

import dadaptation
import lightning as L
import prodigyopt
import pytest
import pytorch_optimizer
import torch
from transformers.optimization import Adafactor

from lightning_sched import (
    AdamWConfig,
    ConfigError,
    Cosine,
    Linear,
    ScheduleCallback,
    Scheduler,
    ScheduleWarning,
    SgdConfig,
    Warmup,
)

from support.harness import Probe, close, cosine, fit, needs
from support.loops import Weights, load, loop, save
from support.wrappers import Plain


def under_the_callback(make_optimizer, schedule):
    return fit(schedule, Probe(lambda model: make_optimizer(model.parameters())), max_steps=4).rates


def under_a_scheduler(make_optimizer, schedule):
    model = Weights()
    optimizer = make_optimizer(model.parameters())
    return loop(model, optimizer, Scheduler(optimizer, schedule, total_steps=4), 4)["w"]


each_loop = pytest.mark.parametrize("train", [under_the_callback, under_a_scheduler])


@each_loop
def test_adafactor_with_a_relative_step_is_told_what_to_pass(train):
    with pytest.raises(ConfigError, match="relative_step=False, warmup_init=False and any lr"):
        train(Adafactor, Cosine(0.1))
    with pytest.raises(ConfigError, match="relative_step=False"):
        train(lambda params: Adafactor([{"params": params, "lr": 0.1}]), Cosine(0.1))
    with pytest.raises(ConfigError, match="relative_step=False"):
        train(lambda params: Plain(pytorch_optimizer.AdaFactor(params, lr=0.1, relative_step=True)), Cosine(0.1))

    fixed = {"relative_step": False, "warmup_init": False, "lr": 7.0, "scale_parameter": False}
    assert train(lambda params: Adafactor(params, **fixed), Cosine(0.1)) == pytest.approx(cosine(0.1, 4), rel=1e-5)


@each_loop
def test_an_optimizer_without_a_rate_is_refused(train):
    with pytest.raises(ConfigError, match="must have a learning rate, lr, in each parameter group"):
        train(lambda params: torch.optim.Optimizer(params, {}), 0.1)


@each_loop
@pytest.mark.parametrize(
    "make",
    [prodigyopt.Prodigy, dadaptation.DAdaptAdam, pytorch_optimizer.Prodigy, lambda p: Plain(prodigyopt.Prodigy(p))],
)
def test_an_optimizer_that_finds_its_own_step_expects_a_peak_near_1(train, make):
    with pytest.warns(ScheduleWarning, match="expects a schedule with a peak near 1. This one peaks at 0.0003,"):
        train(make, Warmup(Cosine(3e-4), 2))
    assert any(train(make, Warmup(Cosine(1.0), 2, initial_lr=1e-3)))


@each_loop
def test_rprop_takes_only_a_constant_rate(train):
    assert train(torch.optim.Rprop, 0.1) == pytest.approx([0.1 * 1.2**t for t in range(4)])
    with pytest.raises(ConfigError, match="Rprop reads its rate only at the first update"):
        train(torch.optim.Rprop, Cosine(0.1))


def test_nothing_else_may_change_rprops_rate():
    def build(rate=0.1, **options):
        model = Weights()
        optimizer = torch.optim.Rprop(model.parameters())
        return model, optimizer, Scheduler(optimizer, rate, **options)

    parts = build()
    loop(*parts, 2)
    state = parts[2].state_dict()
    build()[2].load_state_dict(state)
    changes = [
        lambda: parts[2].scale(0.5),
        lambda: build(plateau={"monitor": "loss"}),
        lambda: build(0.2)[2].load_state_dict(state),
    ]
    for change in changes:
        with pytest.raises(ConfigError, match="Rprop reads its rate"):
            change()


def test_a_graph_may_capture_only_values_that_never_change(monkeypatch):
    def capture(schedule, **options):
        optimizer = torch.optim.SGD(Weights().parameters())
        scheduler = Scheduler(optimizer, schedule, total_steps=4, **options)
        with monkeypatch.context() as patch:
            for name in ("is_initialized", "is_current_stream_capturing"):
                patch.setattr(torch.cuda, name, lambda: True)
            optimizer.step()
        return scheduler

    with pytest.raises(ConfigError, match="CUDA graph holds the learning rate"):
        capture(Cosine(0.1))
    with pytest.raises(ConfigError, match="capturing a scheduled hyperparameter"):
        capture(0.1, hyperparameters={"momentum": Cosine(0.9)})
    (model := Weights()).noise = 1.0
    with pytest.raises(ConfigError, match="capturing a scheduled hyperparameter or value"):
        capture(0.1, module=model, values={"noise": Cosine(1)})
    scheduler = capture(0.1)
    with pytest.raises(ConfigError, match="CUDA graph holds the learning rate"):
        scheduler.scale(0.5)


def in_16_bits(dtype=torch.bfloat16):
    torch.manual_seed(0)
    weights = torch.nn.Parameter((0.05 * torch.randn(64, 64)).to(dtype))
    weights.grad = torch.ones_like(weights)
    return weights


@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda params: Plain(torch.optim.AdamW(params))])
def test_updates_that_round_away_are_told_with_their_share(make):
    weights = in_16_bits()
    before, optimizer = weights.detach().clone(), make([weights])
    with pytest.warns(ScheduleWarning, match=r"peak rate, 2e-05, .* round away for \d+% of the bfloat16") as caught:
        Scheduler(optimizer, Warmup(2e-5, 10, initial_lr=2e-5))
    optimizer.step()
    told = int(str(caught[0].message).partition("% ")[0].split()[-1]) / 100
    assert told == pytest.approx((weights == before).float().mean().item(), abs=0.06)


def test_bf16_true_is_told_under_a_trainer():
    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = in_16_bits(torch.float32)

        def training_step(self, batch):
            return self.w.sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    with pytest.warns(ScheduleWarning, match="round away"):
        fit(2e-5, Model(), max_steps=1, precision="bf16-true")
    fit(2e-5, Model(), max_steps=1, precision="bf16-mixed")


@pytest.mark.parametrize(
    ("dtype", "make", "rate"),
    [
        (torch.bfloat16, torch.optim.AdamW, Warmup(1e-3, 1000)),
        (torch.float32, torch.optim.AdamW, 2e-5),
        (torch.float32, AdamWConfig().init, 2e-5),
        (torch.bfloat16, lambda params: pytorch_optimizer.StableAdamW(params, kahan_sum=True), 2e-5),
        (torch.bfloat16, lambda params: torch.optim.AdamW([{"params": params, "lr_scale": 0}]), 2e-5),
    ],
)
def test_updates_that_add_up_get_no_warning(dtype, make, rate, recwarn):
    Scheduler(make([in_16_bits(dtype)]), rate)
    assert not recwarn.list


def test_kahan_summation_that_is_switched_off_does_not_count():
    with pytest.warns(ScheduleWarning, match="round away"):
        Scheduler(pytorch_optimizer.StableAdamW([in_16_bits()], kahan_sum=False), 2e-5)


def test_the_callback_under_fabric_is_refused_and_a_scheduler_works_there():
    fabric, model = L.Fabric(accelerator="cpu", callbacks=[ScheduleCallback(0.1)]), Weights()
    with pytest.raises(ConfigError, match=r"schedules nothing under Fabric. Use lightning_sched.Scheduler\("):
        fabric.setup_optimizers(torch.optim.SGD(model.parameters())).step()
    optimizer = L.Fabric(accelerator="cpu").setup_optimizers(torch.optim.SGD(model.parameters()))
    assert loop(model, optimizer, Scheduler(optimizer, Cosine(0.1), total_steps=4), 4)["w"] == close(cosine(0.1, 4))


class Kahan(torch.optim.SGD):
    pass


def with_an_attribute(params):
    optimizer = torch.optim.SGD(params)
    optimizer.stochastic_rounding = True
    return optimizer


def with_float32_copies(params):
    optimizer = Plain(torch.optim.SGD([param.detach().float().requires_grad_() for param in params]))
    optimizer.param_groups = [{"params": params, "lr": 1.0}]
    return optimizer


@pytest.mark.parametrize("make", [Kahan, with_an_attribute, with_float32_copies])
def test_an_optimizer_that_keeps_small_updates_is_known_by_its_name_its_settings_or_its_copies(make, recwarn):
    Scheduler(make([in_16_bits(), torch.zeros(0, dtype=torch.bfloat16, requires_grad=True)]), 2e-5)
    assert not recwarn.list


def test_a_class_whose_name_only_resembles_d_adaptation_gets_no_warning(recwarn):
    Scheduler(type("ScaledAdaptiveSGD", (torch.optim.SGD,), {})([torch.zeros(1)]), 3e-4)
    assert not recwarn.list


def test_the_warning_for_prodigy_names_it_and_spares_a_peak_of_0_1():
    with pytest.warns(ScheduleWarning, match="^Prodigy finds its own step"):
        Scheduler(prodigyopt.Prodigy([torch.zeros(1)]), 0.09)
    Scheduler(prodigyopt.Prodigy([torch.zeros(1)]), 0.1)


def test_only_trained_16_bit_weights_count_as_rounding_away(recwarn):
    frozen, wide = in_16_bits().requires_grad_(False), in_16_bits(torch.float32)
    Scheduler(torch.optim.AdamW([frozen, wide]), 1e-12)
    assert not recwarn.list


def test_the_plan_check_sees_a_relative_schedule_at_the_optimizers_rate():
    Scheduler(torch.optim.SGD([torch.zeros(1)], lr=0.01), 1000.0, relative=True)
    with pytest.warns(ScheduleWarning, match="minus sign"):
        Scheduler(torch.optim.SGD([torch.zeros(1)], lr=0.5), 1000.0, relative=True)


def test_a_high_rate_is_taken_for_a_slip_only_from_100_on():
    layer = torch.nn.Linear(1, 1)
    assert Scheduler(torch.optim.SGD(layer.parameters()), 30.0).get_last_lr() == [30]
    with pytest.warns(ScheduleWarning, match="groups.bias.lr: the rate reaches 1000; is the minus sign"):
        Scheduler(SgdConfig().init(layer, groups={"match": "bias", "lr": 1e3}), 0.1)


class WithLazyLayers(Probe):
    def __init__(self):
        super().__init__()
        self.used, self.unused = torch.nn.LazyLinear(2), torch.nn.LazyLinear(2)

    def loss(self):
        return self.w.sum() + self.used(torch.ones(3)).sum()

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        before = self.w.item()
        optimizer.step(closure)
        self.rates.append(before - self.w.item())

    def on_before_optimizer_step(self, optimizer):
        pass


@pytest.mark.parametrize("options", [{}, {"guard": True, "diagnostics_every": 1}], ids=str)
def test_lazy_layers_may_get_their_shape_in_the_first_batch_or_never(options):
    schedule, rates = Linear(0.4, 0), close([0.4, 0.3, 0.2, 0.1])
    assert fit(ScheduleCallback(schedule, **options), WithLazyLayers(), max_steps=4).rates == rates
    model = WithLazyLayers()
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = Scheduler(optimizer, schedule, total_steps=4, module=model, **options)
    for _ in range(4):
        model.optimizer_step(0, 0, optimizer, lambda: model.loss().backward())
        optimizer.zero_grad(), scheduler.step()
    assert model.rates == rates


def test_a_lazy_layer_may_be_loaded_after_its_optimizer():
    def build():
        optimizer = torch.optim.Adam((model := torch.nn.LazyLinear(2)).parameters())
        return optimizer, Scheduler(optimizer, Linear(0.4, 0, 4), module=model), model

    (optimizer, scheduler, model), resumed = build(), build()
    model(torch.ones(3)).sum().backward(), optimizer.step(), scheduler.step()
    load(resumed, save(optimizer, scheduler, model))
    assert (resumed[1].get_last_lr(), resumed[0].state[resumed[2].weight]["step"]) == (close([0.3]), 1)


@needs(torch="2.5")
@each_loop
def test_torchs_adafactor_gets_the_notice_of_its_cap(train):
    with pytest.warns(ScheduleWarning, match=r"update 3 gets 0\.577 in the place of 0\.6.*AdafactorConfig"):
        train(torch.optim.Adafactor, 0.6)
    train(torch.optim.Adafactor, 0.5)
