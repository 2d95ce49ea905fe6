"""The rate must reach the optimizer that really steps, under the callback and under `Scheduler`."""

import weakref
from types import SimpleNamespace

import pytest
import pytorch_optimizer
import torch
from torch.optim import SGD
from torch.optim.lr_scheduler import LambdaLR

from lightning_sched import ConfigError, Cosine, Linear, ScheduleCallback, Scheduler, ScheduleWarning
from lightning_sched.engine.optimizers import inner_optimizers

from support.harness import ManualProbe, Probe, close, cosine, fit
from support.loops import Weights, load, loop, save, update
from support.wrappers import WRAPPERS, Copies, InClosure, Plain, Subclass

COSINE = cosine(0.1, 10)


def timm_lookahead(inner):
    return pytest.importorskip("timm.optim").Lookahead(inner, k=3)


RELEASED = {
    "timm.Lookahead": timm_lookahead,
    "Lookahead": lambda inner: pytorch_optimizer.Lookahead(inner, k=3),
    "OrthoGrad": pytorch_optimizer.OrthoGrad,
    "TRAC": pytorch_optimizer.TRAC,
    "ScheduleFreeWrapper": pytorch_optimizer.ScheduleFreeWrapper,
}


def two_groups(model):
    return SGD([{"params": [model.w]}, {"params": [model.v], "lr": 0.5}], lr=1.0)


def scheduled(wrap, schedule=Cosine(0.1), **options):  # noqa: B008
    model = Weights("wv")
    optimizer = wrap(two_groups(model))
    return model, optimizer, Scheduler(optimizer, schedule, total_steps=10, **options)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapper_follows_the_callback_also_after_a_resume(wrap):
    def run(peak, **arguments):
        return fit(Cosine(peak), Probe(lambda model: wrap(two_groups(model)), "wv"), 20, max_steps=10, **arguments)

    assert run(0.1, save=True).moves == {"w": close(COSINE), "v": close(cosine(0.05, 10))}
    assert run(0.1, ckpt=4).moves == {"w": close(COSINE[4:]), "v": close(cosine(0.05, 10, 4))}
    assert run(0.2, ckpt=4).rates == close(cosine(0.2, 10, 4))


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapper_follows_a_scheduler_also_after_each_load(wrap, scheduler_first):
    parts = scheduled(wrap)
    assert loop(*parts, 4)["w"] == close(COSINE[:4])
    states, parts = save(*parts), scheduled(wrap)
    for _ in range(2):
        load(parts, states, scheduler_first)
        assert loop(*parts, 6) == {"w": close(COSINE[4:]), "v": close(cosine(0.05, 10, 4))}


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("name", ["Plain", "Subclass", "Copies", "Nested", "Lookahead"])
def test_a_wrappers_manual_updates_count_once(name, raw):
    def run(**arguments):
        model = ManualProbe(lambda batch: (2, 1), raw)
        model.make_optimizer = lambda module: [WRAPPERS[name](SGD([w], lr=1.0)) for w in module.parameters()]
        return fit(ScheduleCallback(Cosine(0.1), total_steps=[10, 5]), model, 5, max_epochs=1, **arguments).moves

    assert run() == {"w": close(COSINE), "v": close(cosine(0.1, 5))}


class Regression(Probe):
    """Its gradient is not along its weights, which OrthoGrad would reduce to nothing."""

    def __init__(self, wrap, peer=False):
        super().__init__(names=())
        self.w, self.wrap, self.peer = torch.nn.Parameter(torch.tensor([1.0, -2.0], dtype=torch.float64)), wrap, peer
        self.used = []

    def configure_optimizers(self):
        inner = SGD([self.w], lr=0.1)
        inner.register_step_pre_hook(lambda optimizer, *_: self.used.append(optimizer.param_groups[0]["lr"]))
        optimizer = self.wrap(inner)
        getattr(optimizer, "train", lambda: None)()
        if not self.peer:
            return optimizer
        return [optimizer], [{"scheduler": LambdaLR(optimizer, lambda t: [*COSINE, 0][t] / 0.1), "interval": "step"}]

    def loss(self):
        return (self.w - 3).square().sum()

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
        optimizer.step(closure=optimizer_closure)

    def on_before_optimizer_step(self, optimizer):
        pass


@pytest.mark.parametrize("wrap", RELEASED.values(), ids=RELEASED)
def test_a_released_wrapper_trains_as_under_lambda_lr(wrap):
    ours = fit(Cosine(0.1), Regression(wrap), 20, max_steps=10, save=True)
    theirs = fit(None, Regression(wrap, peer=True), 20, max_steps=10)
    getattr(theirs.trainer.optimizers[0], "eval", lambda: None)()
    assert ours.used == close(COSINE)
    assert ours.w.tolist() == close(theirs.w.tolist())
    assert fit(Cosine(0.1), Regression(wrap), 20, max_steps=10, ckpt=4).used == close(COSINE[4:])


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.parametrize("wrap", RELEASED.values(), ids=RELEASED)
def test_a_released_wrapper_follows_a_scheduler_also_after_a_resume(wrap, scheduler_first):
    def build():
        model = Regression(wrap)
        optimizer = model.configure_optimizers()
        return model, optimizer, Scheduler(optimizer, Cosine(0.1), total_steps=10)

    def train(model, optimizer, scheduler, count):
        for _ in range(count):
            model.loss().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return model.used

    first, second = build(), build()
    assert train(*first, 4) == close(COSINE[:4])
    load(second, [part.state_dict() for part in first], scheduler_first)
    assert train(*second, 6) == close(COSINE[4:])


@pytest.mark.parametrize("name", ["Plain", "Copies", "Chain"])
def test_hyperparameters_and_changed_settings_reach_the_inner_optimizer(name):
    def build(decay):
        model = Weights()
        inner = SGD([model.w], lr=1.0, momentum=0.5, weight_decay=decay)
        optimizer = WRAPPERS[name](inner)
        return model, optimizer, Scheduler(optimizer, 0.1, hyperparameters={"momentum": Linear(0.8, 0.4, 4)})

    first, second = build(0.0), build(0.25)
    loop(*first, 2)
    load(second, save(*first))
    loop(*second, 1)
    (group,) = inner_optimizers(second[1])[0].param_groups
    assert (group["lr"], group["momentum"], group["weight_decay"]) == close((0.1, 0.5, 0.25))


@pytest.mark.parametrize("name", ["Plain", "AddsToTheInner", "Subclass", "Nested", "Copies", "Chain"])
def test_a_group_that_is_added_after_a_load_is_scheduled(name):
    model = Weights("wv")
    optimizer = WRAPPERS[name](SGD([model.w], lr=1.0))
    scheduler = Scheduler(optimizer, Cosine(0.1), total_steps=10)
    load([optimizer, scheduler], save(optimizer, scheduler))
    loop(model, optimizer, scheduler, 4)
    optimizer.add_param_group({"params": [model.v], "lr_scale": 0.5})
    assert loop(model, optimizer, scheduler, 6) == {"w": close(COSINE[4:]), "v": close(cosine(0.05, 10, 4))}


class OwnRate(Copies):
    def __init__(self, inner):
        torch.optim.Optimizer.__init__(self, [p for group in inner.param_groups for p in group["params"]], {"lr": 3.0})
        self.base = inner


def test_an_inner_optimizer_that_keeps_a_rate_of_its_own_is_refused():
    model = Probe(lambda model: OwnRate(SGD([model.w], lr=0.7)))
    with pytest.raises(ConfigError, match=r"the SGD inside OwnRate still steps at its own rate, 0\.7, "):
        fit(Cosine(0.1), model, max_steps=40)
    assert len(model.rates) == 1


class Lazy(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"], {"lr": 1.0})

    def step(self, closure=None):
        if not hasattr(self, "base"):
            self.base = SGD(self.param_groups[0]["params"], lr=self.param_groups[0]["lr"])
        return self.base.step(closure)


class Flattens(OwnRate):
    def __init__(self, inner):
        torch.optim.Optimizer.__init__(self, inner.param_groups, inner.defaults)
        self.base = SGD([p for group in inner.param_groups for p in group["params"]], lr=1.0)


@pytest.mark.parametrize(
    "make",
    [
        lambda model: Lazy(SGD([model.w])),
        lambda model: Flattens(two_groups(model)),
        lambda model: OwnRate(SGD([model.w], lr=torch.tensor(0.7))),
        lambda model: OwnRate(SGD([model.w], lr=2)),
    ],
)
def test_any_inner_optimizer_that_the_schedule_misses_is_refused(make):
    with pytest.raises(ConfigError, match="still steps at its own rate"):
        fit(Cosine(0.1), Probe(make, "wv"), max_steps=4)


def test_a_wrapper_that_scales_the_inner_steps_is_not_scheduled_twice():
    class Scales(OwnRate):
        def step(self, closure=None):
            (weight,) = self.param_groups[0]["params"]
            before = weight.detach().clone()
            self.base.step(closure)
            weight.data = before.lerp(weight.data, self.param_groups[0]["lr"])

    with pytest.raises(ConfigError, match='wrapper scales those steps, give its groups "lr_schedule": 3'):
        fit(Cosine(0.1), Probe(lambda model: Scales(SGD([model.w], lr=3.0))), max_steps=4)
    model = Probe(lambda model: Scales(SGD([{"params": [model.w], "lr_schedule": 3}], lr=3.0)))
    assert fit(Cosine(0.1), model, max_steps=4).rates == close(cosine(0.3, 4))


class Hides(torch.optim.Optimizer):
    """It has groups of its own, and passes on a `multiple` of its rate, or nothing."""

    def __init__(self, inner, multiple=None):
        super().__init__([dict(group) for group in inner.param_groups], {})
        self.reach, self.multiple = lambda: inner, multiple

    def step(self, closure=None):
        for own, inner in zip(self.param_groups, self.reach().param_groups if self.multiple else ()):
            inner["lr"] = self.multiple * own["lr"]
        return self.reach().step(closure)


@pytest.mark.parametrize("schedule", [0.1, Cosine(0.1)])
def test_a_hidden_optimizer_that_gets_no_rates_is_refused_at_its_second_update(schedule):
    with pytest.raises(ConfigError, match="the SGD inside Hides still steps at its own rate, 1, "):
        fit(schedule, Probe(lambda model: Hides(two_groups(model)), "wv"), max_steps=2)
    with pytest.raises(ConfigError, match="the SGD inside Hides still steps"):
        loop(*scheduled(Hides, schedule), 2)


@pytest.mark.parametrize("multiple", [1, 3])
def test_one_that_gets_them_is_left_alone_and_the_search_ends(multiple, global_hooks):
    model = Weights()
    optimizer = Hides(SGD(model.parameters(), lr=1.0), multiple)
    assert loop(model, optimizer, Scheduler(optimizer, 0.1), 40)["w"] == close([0.1 * multiple] * 40)
    probe = Probe(lambda model: Hides(SGD([model.w]), multiple))
    assert fit(0.1, probe, max_steps=3).rates == close([0.1 * multiple] * 3)
    assert not global_hooks


def test_short_runs_leave_at_most_one_hook_behind(global_hooks):
    for _ in range(5):
        loop(*scheduled(Plain), 10)
    assert len(global_hooks) == 1


def test_the_search_keeps_no_variable_of_the_loop_alive():
    _searching, model = scheduled(Plain), Weights()
    SGD(model.parameters()).step()
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_a_hidden_optimizer_of_master_copies_is_refused_too():
    model = Weights()
    optimizer, inner = Hides(SGD(model.parameters())), SGD(Weights().parameters())
    optimizer.reach = lambda: inner
    with pytest.raises(ConfigError, match="the SGD inside Hides still steps"):
        loop(model, optimizer, Scheduler(optimizer, 0.1), 2)


def test_an_optimizer_that_the_module_steps_within_the_closure_is_not():
    class Steps(Probe):
        def training_step(self, *arguments):
            other.step()
            return super().training_step(*arguments)

    model = Steps(lambda model: Hides(SGD([model.w]), 1))
    other = SGD([model.w], lr=0.0)
    assert fit(Cosine(0.1), model, max_steps=10).rates == close(COSINE)


def test_a_second_optimizer_of_the_same_weights_is_not_taken_for_a_hidden_one():
    model = Weights()
    optimizer, other = Hides(SGD(model.parameters()), 1), SGD(model.parameters(), lr=0.5)
    scheduler = Scheduler(optimizer, Cosine(0.1), total_steps=10)
    for rate in COSINE:
        assert [update(model, each)["w"] for each in (optimizer, other)] == close([rate, 0.5])
        scheduler.step()


def test_an_optimizer_that_only_refers_to_another_is_no_wrapper():
    model = ManualProbe()
    first, second = model.configure_optimizers()
    first.peer, model.make_optimizer = second, lambda _: [first, second]
    assert fit([Cosine(0.1), None], model, 4, max_epochs=1).moves == {"w": close(cosine(0.1, 4)), "v": close([1] * 4)}


def test_a_wrapper_that_passes_on_a_multiple_of_its_rate_is_left_to_it():
    class Halves(OwnRate):
        def step(self, closure=None):
            self.base.param_groups[0]["lr"] = self.param_groups[0]["lr"] / 2
            return self.base.step(closure)

    model = fit(Cosine(0.1), Probe(lambda model: Halves(SGD([model.w], lr=0.025))), 10, max_steps=10)
    assert model.rates == close(cosine(0.05, 10))


@pytest.mark.parametrize("own", [0.7, 1.0])
def test_a_second_stage_keeps_its_own_rate(own):
    class TwoStages(Plain):
        def __init__(self, inner):
            super().__init__(inner)
            self.outer = SGD([*inner.param_groups[0]["params"]], lr=own)

        def step(self, closure=None):
            super().step(closure)
            self.outer.step()

    assert loop(*scheduled(TwoStages), 10)["w"] == close([rate + own for rate in COSINE])


def test_a_wrapper_that_knows_the_trainer_does_not_get_the_other_optimizers():
    model = ManualProbe()

    def optimizers(module):
        wrapper = Plain(SGD([module.w], lr=1.0))
        wrapper.trainer, wrapper.module = module.trainer, module
        return [wrapper, SGD([module.v], lr=1.0)]

    model.make_optimizer = optimizers
    fit([0.1, None], model, 2, max_epochs=1)
    assert model.moves == {"w": close([0.1, 0.1]), "v": close([1, 1])}
    assert len(inner_optimizers(model.trainer.optimizers[0])) == 1


def test_the_search_covers_attributes_and_the_lists_and_dicts_in_them():
    inner = SGD([torch.zeros(1)])
    found = [inner, [inner], (inner, inner), {"a": [inner]}]
    for holder in [*found, inner.step, lambda: inner, SimpleNamespace(optimizer=inner)]:
        wrapper = Plain(inner)
        wrapper.held = holder
        assert inner_optimizers(wrapper) == ([inner] if holder in found else []), holder


def test_an_optimizer_that_knows_a_loop_with_another_optimizer_is_no_wrapper():
    class Knows(SGD):
        pass

    model = Weights("wv")
    optimizer, other = Knows([model.w]), SGD([model.v], lr=0.5)
    optimizer.loop, scheduler = SimpleNamespace(other=other), Scheduler(optimizer, Cosine(0.1), total_steps=10)
    optimizer.register_step_post_hook(lambda *_: other.step())
    assert loop(model, optimizer, scheduler, 10) == {"w": close(COSINE), "v": close([0.5] * 10)}


@pytest.mark.parametrize("wrap", [InClosure, lambda inner: Plain(InClosure(inner))], ids=["alone", "nested"])
def test_a_hidden_optimizer_is_refused_once_a_load_has_put_it_out_of_reach(wrap):
    def probe():
        return Probe(lambda model: wrap(two_groups(model)), "wv")

    assert fit(Cosine(0.1), probe(), 20, max_steps=10, save=True).rates == close(COSINE)
    with pytest.raises(ConfigError, match=r"InClosure steps an optimizer that the schedule does not reach\. Hold"):
        fit(Cosine(0.1), probe(), 20, max_steps=10, ckpt=4)
    first = scheduled(wrap)
    assert loop(*first, 4)["w"] == close(COSINE[:4])
    for scheduler_first in (False, True):
        second = scheduled(wrap)
        with pytest.raises(ConfigError, match="does not reach"):
            load(second, save(*first), scheduler_first)
            loop(*second, 1)


def test_other_groups_are_refused_where_the_wrapper_loads_in_its_own_way():
    fit(0.1, Probe(lambda model: WRAPPERS["Chain"](two_groups(model)), "wv"), max_steps=2, save=True)
    swapped = Probe(lambda model: WRAPPERS["Chain"](SGD([{"params": [model.v]}, {"params": [model.w]}])), "wv")
    with pytest.raises(ConfigError, match=r"grouped differently.*resume with the saved groups"):
        fit(0.1, swapped, max_steps=4, ckpt=2)


def test_a_rate_that_is_overwritten_in_the_inner_optimizer_after_a_load_is_put_back():
    model, optimizer, scheduler = scheduled(Plain)
    load([optimizer, scheduler], save(optimizer, scheduler))
    loop(model, optimizer, scheduler, 1)
    optimizer.inner.param_groups[0]["lr"] = 5.0
    with pytest.warns(ScheduleWarning, match="overwrote the rate"):
        assert update(model, optimizer)["w"] == close(COSINE[1])


def test_a_wrapper_that_was_loaded_before_its_scheduler_was_constructed_goes_on():
    first, model = scheduled(Plain), Weights("wv")
    loop(*first, 4)
    optimizer = Plain(two_groups(model))
    optimizer.load_state_dict(first[1].state_dict())
    optimizer.param_groups = optimizer.inner.param_groups
    scheduler = Scheduler(optimizer, Cosine(0.1), total_steps=10)
    scheduler.load_state_dict(first[2].state_dict())
    assert loop(model, optimizer, scheduler, 2) == {name: close(moves) for name, moves in loop(*first, 2).items()}


def test_copies_stay_apart_in_the_keys_that_we_do_not_write():
    model, optimizer, scheduler = scheduled(Copies)
    optimizer.param_groups[0]["dampening"] = 0.5
    loop(model, optimizer, scheduler, 2)
    assert optimizer.base.param_groups[0]["dampening"] == 0


def test_a_scheduler_beside_a_wrapper_is_not_taken_for_an_optimizer():
    wrapper = Plain(SGD([torch.zeros(1)]))
    wrapper.scheduler = type("Counter", (), {"step": lambda self: None})()
    assert inner_optimizers(wrapper) == [wrapper.inner]


def test_a_changed_setting_of_a_wrapper_applies_to_another_schedulers_checkpoint():
    def build(alpha):
        optimizer = Mixes(SGD([torch.zeros(1)]), alpha)
        return optimizer, Scheduler(optimizer, 0.1)

    class Mixes(Subclass):
        def __init__(self, inner, alpha):
            super().__init__(inner)
            self.param_groups[0].update(alpha=alpha, count=0)

    (old, _), (new, scheduler) = build(0.5), build(0.8)
    old.param_groups[0]["count"] = 7
    new.load_state_dict(old.state_dict())
    scheduler.load_state_dict({"last_epoch": 7})
    assert (new.param_groups[0]["alpha"], new.param_groups[0]["count"]) == (0.8, 7)


def test_a_copy_that_a_load_replaces_gets_the_live_rate():
    model, optimizer, scheduler = scheduled(Copies)
    state = optimizer.base.state_dict()
    loop(model, optimizer, scheduler, 4)
    optimizer.base.load_state_dict(state)
    assert loop(model, optimizer, scheduler, 2)["w"] == close(COSINE[4:6])


def test_a_wrapper_may_hold_one_that_only_shows_its_groups():
    class ShowsTheGroups(Plain):
        param_groups = property(lambda self: self.inner.param_groups)

        def __init__(self, inner):
            self.held, self.defaults = inner, inner.defaults

    first, second = (scheduled(lambda inner: Plain(ShowsTheGroups(inner))) for _ in range(2))
    loop(*first, 4)
    load(second, save(*first))
    assert loop(*second, 2)["w"] == close(COSINE[4:6])
