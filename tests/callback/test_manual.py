import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision

from lightning_sched import ConfigError, Cosine, Linear, ScheduleCallback, ScheduleWarning, SgdConfig, Warmup

from support.harness import ManualProbe, Memory, close, cosine, fit


@pytest.mark.parametrize("limit", [{"max_steps": 20}, {"max_steps": 19}, {"max_epochs": 2, "data": 5}])
def test_each_optimizer_of_a_gan_runs_its_whole_schedule(limit):
    logger = Memory()
    model = fit(
        ScheduleCallback([Cosine(0.1), Cosine(0.2)]), ManualProbe(), logger=logger, log_every_n_steps=1, **limit
    )
    assert model.moves["w"] == close(cosine(0.1, 10))
    assert (logger.values("lr"), logger.values("lr-1")) == (close(cosine(0.1, 10)), close(cosine(0.2, 10)))
    assert model.moves["v"] == close(cosine(0.2, 10))


def uneven(batch):
    return 3, batch % 2


@pytest.mark.parametrize("raw", [False, True])
def test_uneven_stepping_counts_each_update_and_resumes(raw):
    def run(**arguments):
        callback = ScheduleCallback(Cosine(0.1), total_steps=[24, 4])
        return fit(callback, ManualProbe(uneven, raw), data=4, **{"max_epochs": 2} | arguments)

    logger = Memory()
    model = run(logger=logger, log_every_n_steps=1)
    assert (model.moves["w"], model.moves["v"]) == (close(cosine(0.1, 24)), close(cosine(0.1, 4)))
    assert logger.values("lr") == close(cosine(0.1, 24)[2::3])
    assert list(logger.series["lr-1"]) == [1, 3, 5, 7]
    with pytest.warns(ScheduleWarning, match="did not finish"):
        run(max_epochs=1).trainer.save_checkpoint("half.ckpt")
    resumed = run(ckpt="half.ckpt")
    assert (resumed.moves["w"], resumed.moves["v"]) == (close(cosine(0.1, 24, 12)), close(cosine(0.1, 4, 2)))


def test_uneven_stepping_needs_a_length_only_if_the_schedule_does():
    with pytest.raises(ConfigError, match=r"made 3 updates\. Pass total_steps"):
        fit(Cosine(0.1), ManualProbe(uneven), max_epochs=2)
    with pytest.raises(ConfigError, match="another optimizer"):
        fit(ScheduleCallback(Cosine(0.1), total_steps=[9, None]), ManualProbe(lambda batch: (3, 1)), max_steps=12)
    assert fit(Warmup(0.1, 2), ManualProbe(uneven), data=3, max_epochs=1).rates == close([0.05] + [0.1] * 8)


@pytest.mark.parametrize("later", [0, 2])
def test_after_a_late_departure_each_schedule_still_ends_with_the_run(later):
    moves = fit(Linear(1.0, 0), ManualProbe(lambda batch: (1, later if 12 <= batch < 14 else 1)), max_epochs=2).moves
    assert moves["w"] == close([1 - t / 16 for t in range(16)])
    assert moves["v"][-2:] == close([2 / (14 + 2 * later), 1 / (14 + 2 * later)])


def test_closures_count_once_and_get_their_own_rate():
    class Closures(ManualProbe):
        def configure_optimizers(self):
            return torch.optim.LBFGS([self.w], max_iter=2, max_eval=9)

        def training_step(self, batch):
            optimizer = self.optimizers()

            def closure():
                optimizer.zero_grad()
                self.manual_backward(self.w.sum())
                return self.w.sum()

            for _ in range(2):
                before = self.w.item()
                optimizer.step(closure)
                self.rates.append((before - self.w.item()) / 2)

    assert fit(Linear(0.4, 0, 4), Closures(), data=2, max_epochs=1).rates == close([0.4, 0.3, 0.2, 0.1])


def test_a_list_has_one_entry_for_each_optimizer_and_none_leaves_one_alone():
    model = fit(ScheduleCallback([None, 0.1]), ManualProbe(), max_steps=2)
    assert (model.moves["w"], model.moves["v"]) == ([1], [0.1])
    with pytest.raises(ConfigError, match="schedule: has 3 entries, and the module has 2 optimizers"):
        fit(ScheduleCallback([0.1] * 3), ManualProbe(), max_steps=2)


def test_steps_of_an_inner_optimizer_and_between_batches_count():
    class Sam(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 1.0})
            self.base = torch.optim.SGD(self.param_groups)

    class Late(ManualProbe):
        def configure_optimizers(self):
            return Sam([self.w])

        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward(self.w.sum())

        def on_train_batch_end(self, *_):
            self.optimizers().base.step()

    logger = Memory()
    assert fit(Warmup(0.3, 3), Late(), data=4, max_epochs=1, logger=logger, log_every_n_steps=1).w.item() == close(-0.9)
    assert logger.values("lr") == close([0.1, 0.2, 0.3, 0.3])


def test_swa_is_not_overwritten():
    class Averaged(ManualProbe):
        def configure_optimizers(self):
            return torch.optim.SGD([self.w])

        def optimizers(self, **arguments):
            return [super().optimizers(**arguments)]

        def on_train_epoch_end(self):
            if self.lr_schedulers():
                self.lr_schedulers().step()

    swa = StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1, device=None)
    assert fit(0.1, Averaged(), data=1, max_epochs=4, callbacks=[swa]).rates[-1] == close(0.01)


def test_a_cooldown_is_measured_against_the_pace_of_each_optimizer():
    def branch(length):
        callback = ScheduleCallback(0.1, cooldown_from_checkpoint=length)
        return fit(callback, ManualProbe(lambda batch: (3, 3)), data=2, max_epochs=3, ckpt="a.ckpt").rates

    fit(0.1, ManualProbe(lambda batch: (3, 3)), data=2, max_epochs=1).trainer.save_checkpoint("a.ckpt")
    assert branch(9) == close([0.1 * (1 - t / 9) for t in range(9)])
    with pytest.raises(ConfigError, match="allow 12"):
        branch(13)


def test_a_cooldown_waits_for_the_slowest_optimizer():
    fit(0.1, ManualProbe(lambda batch: (2, 1)), data=2, max_epochs=1).trainer.save_checkpoint("a.ckpt")
    callback = ScheduleCallback(0.1, cooldown_from_checkpoint=4)
    model = fit(callback, ManualProbe(lambda batch: (2, 1)), data=2, max_epochs=9, ckpt="a.ckpt")
    assert model.moves["w"] == close([0.1, 0.075, 0.05, 0.025, 0, 0, 0, 0])
    assert model.moves["v"] == close([0.1, 0.075, 0.05, 0.025])


@pytest.mark.parametrize(
    ("make", "pattern", "steps"),
    [(SgdConfig().init, (3, 1), (6, 2)), (lambda weights: torch.optim.SGD(weights, lr=1), (1, 1), (2, 2))],
    ids=["from the optimizer's state", "from global_step"],
)
def test_a_checkpoint_without_the_callback_gives_each_optimizer_its_count(make, pattern, steps):
    def model():
        probe = ManualProbe(lambda batch: pattern)
        probe.make_optimizer = lambda module: [make([weight]) for weight in module.parameters()]
        return probe

    fit(0.1, model(), data=2, max_epochs=1).trainer.save_checkpoint("a.ckpt")
    checkpoint = torch.load("a.ckpt")
    torch.save(checkpoint | {"callbacks": {}}, "a.ckpt")
    moves = fit(lambda t: t / 100, model(), data=2, max_epochs=2, ckpt="a.ckpt").moves
    for name, step in zip("wv", steps):
        assert moves[name] == close([t / 100 for t in range(step, 2 * step)])


def test_an_update_that_the_scaler_skips_counts_also_within_a_batch():
    class Overflows(ManualProbe):
        def training_step(self, batch):
            optimizer = self.optimizers()[0]
            assert "step" not in vars(optimizer), "nothing is patched"
            for _ in range(3):
                before = self.w.item()
                optimizer.zero_grad()
                self.manual_backward(self.w.sum() * (torch.inf if self.global_step in (0, 1, 5) else 1))
                optimizer.step()
                self.rates.append(before - self.w.item())

    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    callback = ScheduleCallback([Cosine(0.1), None], total_steps=[9, None])
    rates = fit(callback, Overflows().float(), data=3, max_epochs=1, plugins=[scaler]).rates
    assert rates == pytest.approx([0 if t in (0, 1, 5) else rate for t, rate in enumerate(cosine(0.1, 9))], abs=1e-7)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("closure_calls", [0, 1, 2, "passed on"])
def test_a_wrapper_of_two_optimizers_makes_one_update(closure_calls, raw):
    class Pair(torch.optim.Optimizer):
        def __init__(self, weights):
            self.parts, self.defaults, self.state = [torch.optim.SGD([weight]) for weight in weights], {}, {}
            self.param_groups = [group for part in self.parts for group in part.param_groups]

        def step(self, closure=lambda: None):
            for _ in range(0 if closure_calls == "passed on" else closure_calls):
                closure()
            for part in self.parts:
                part.step(closure if closure_calls == "passed on" else None)

    class Paired(ManualProbe):
        def configure_optimizers(self):
            return Pair(self.parameters())

        def training_step(self, batch):
            for _ in range(2):
                self.zero_grad()
                self.manual_backward(self.loss())
                self.optimizers(use_pl_optimizer=not raw).step()

    model = fit(ScheduleCallback(Linear(0.4, 0), total_steps=4), Paired(), data=2, max_epochs=1)
    assert model.w.item() == model.v.item() == close(-1)


def test_a_wrapper_that_copies_its_rate_inwards_gets_each_one_in_time():
    class Copies(torch.optim.Optimizer):
        def __init__(self, weight):
            self.inner, self.defaults, self.state = {"sgd": torch.optim.SGD([weight])}, {}, {}
            self.param_groups = [{"params": [weight], "lr": 1.0}]

        def step(self, closure=None):
            self.inner["sgd"].param_groups[0]["lr"] = self.param_groups[0]["lr"]
            self.inner["sgd"].step()

        def zero_grad(self):
            self.inner["sgd"].zero_grad()

    model = ManualProbe(lambda batch: (2, 2))
    model.make_optimizer = lambda module: [Copies(weight) for weight in module.parameters()]
    fit(ScheduleCallback(Linear(0.4, 0), total_steps=4), model, data=2, max_epochs=1)
    assert model.moves["w"] == model.moves["v"] == close([0.4, 0.3, 0.2, 0.1])
    assert not any("step" in vars(wrapper) for wrapper in model.optimizers())


def test_one_schedule_that_peaks_at_one_optimizers_rate_does_not_drop_the_others():
    def two_rates():
        model = ManualProbe()
        model.make_optimizer = lambda _: [torch.optim.SGD([model.w], lr=0.1), torch.optim.SGD([model.v], lr=0.4)]
        return model

    with pytest.raises(ConfigError, match=r"4 times lower.*each optimizer its own schedule"):
        fit(0.1, two_rates(), 2, max_epochs=1)
    assert fit([0.1, 0.1], two_rates(), 2, max_epochs=1).moves["v"] == close([0.1] * 2)
    assert fit(ScheduleCallback(1, relative=True), two_rates(), 2, max_epochs=1).moves["v"] == close([0.4] * 2)


@pytest.mark.parametrize("start", [0, 20])
def test_a_module_that_steps_optimizers_of_its_own_is_refused(start):
    class Private(ManualProbe):
        def optimizers(self, **arguments):
            own = [torch.optim.SGD([weight], lr=0.5) for weight in self.parameters()]
            return own if len(self.moves["w"]) >= start else super().optimizers(**arguments)

    with pytest.raises(ConfigError, match=r"scheduled optimizer makes no update\. Step those of self\.optimizers"):
        fit(0.1, model := Private(), 40, max_epochs=1)
    assert len(model.moves["w"]) == start + 4
