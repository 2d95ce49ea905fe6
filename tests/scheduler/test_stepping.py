import copy
import cProfile
import gc
import pickle
import pstats
import weakref

import pytest
import torch
from torch.optim import SGD, lr_scheduler

import lightning_sched as ls
from lightning_sched import ConfigError, Cosine, Linear, Plateau, Scheduler, ScheduleWarning, Warmup

from support.harness import Probe, close, cosine, fit
from support.loops import Weights, loop, update

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def plain(schedule=0.1, **arguments):
    model = Weights()
    optimizer = SGD(model.parameters(), lr=1.0)
    return model, optimizer, Scheduler(optimizer, schedule, **arguments)


def only_warning(caught):
    (message,) = [str(each.message) for each in caught if each.category is ScheduleWarning]
    return message


def test_every_update_gets_its_rate_and_the_members_say_so():
    model = Weights("wv")
    optimizer = ls.SgdConfig().init(model, groups={"name": "slow", "match": "v", "lr_scale": 0.5})
    scheduler = Scheduler(optimizer, Warmup(Cosine(0.1), "20%"), total_steps=10, hyperparameters={"momentum": 0})
    assert isinstance(scheduler, lr_scheduler.LRScheduler)
    assert scheduler.metrics == {}
    for step, rate in enumerate([0.05, 0.1, *cosine(0.1, 8)]):
        assert (scheduler.last_epoch, scheduler.finished) == (step, False)
        assert scheduler.get_last_lr() == close([rate, rate / 2])
        assert update(model, optimizer) == close({"w": rate, "v": rate / 2})
        scheduler.step()
        assert scheduler.metrics == close({"lr": rate, "lr/default": rate, "lr/slow": rate / 2, "momentum": 0})
    assert scheduler.finished


def test_nothing_is_planted_on_the_optimizer():
    optimizer = SGD(Weights().parameters(), lr=0.5)
    attributes, keys = set(vars(optimizer)), set(optimizer.param_groups[0])
    Scheduler(optimizer, 0.1).step()
    assert (set(vars(optimizer)), set(optimizer.param_groups[0])) == (attributes, keys)


def test_log_names():
    for name, expected in [("rate", {"rate": 0.1}), (None, {})]:
        model, optimizer, scheduler = plain(log_name=name)
        loop(model, optimizer, scheduler, 1)
        assert scheduler.metrics == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"schedule": Cosine(0.1)}, "schedule.num_iters: .*pass total_steps to Scheduler"),
        ({"schedule": Warmup(0.1, "1ep"), "total_steps": 9}, "pass steps_per_epoch to Scheduler"),
        ({"schedule": [0.1, 0.2]}, "expected one schedule"),
        ({"total_steps": [3, 4]}, "one for each optimizer"),
        ({"total_steps": 0}, "total_steps: must be at least 1"),
        ({"hyperparameters": {"momentun": 0.5}}, "did you mean momentum"),
        ({"on_resume": "cfg"}, "on_resume: 'cfg' is not an option"),
        ({"module": "net"}, "module: expected a torch module"),
    ],
)
def test_mistakes_are_refused_at_construction(arguments, message):
    with pytest.raises(ConfigError, match=message):
        plain(**arguments)


def test_the_plan_and_the_optimizer_are_checked_at_construction():
    with pytest.warns(ScheduleWarning, match="will rise again"):
        plain(Cosine(0.1, 3), total_steps=8)
    with pytest.raises(ConfigError, match="expected one torch optimizer"):
        Scheduler(Cosine(0.1), SGD(Weights().parameters()))
    optimizer = SGD(Weights().parameters())
    lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(ConfigError, match=r"has a scheduler.*construct Scheduler first"):
        Scheduler(optimizer, 0.1)


def test_a_run_past_its_length_is_told_once():
    with pytest.warns(ScheduleWarning, match="total_steps=4 updates, and the run has gone past") as caught:
        assert loop(*plain(Cosine(0.1), total_steps=4), 7)["w"] == close([*cosine(0.1, 4), 0, 0, 0])
    only_warning(caught)


def test_a_function_needs_no_value_past_the_last_update():
    model, optimizer, scheduler = plain([0.3, 0.2, 0.1].__getitem__, total_steps=3)
    assert loop(model, optimizer, scheduler, 3)["w"] == close([0.3, 0.2, 0.1])
    scheduler.load_state_dict(scheduler.state_dict())
    assert scheduler.finished


def test_a_cut_applies_to_the_coming_update_and_not_to_the_last_ones_metrics():
    model, optimizer, scheduler = plain(Warmup(0.1, 2), plateau=Plateau("loss", factor=0.5, patience=0))
    rates = []
    for step in range(5):
        rates.append(update(model, optimizer)["w"])
        calls = [scheduler.step, lambda: scheduler.observe(model() * 0 + 1)]
        for call in calls if step < 3 else reversed(calls):
            call()
        assert scheduler.metrics == close({"lr": rates[-1]})
    assert rates == close([0.05, 0.1, 0.1, 0.05, 0.025])


def test_observe_needs_a_plateau_and_a_number():
    with pytest.raises(ConfigError, match="needs a plateau"):
        plain()[2].observe(1.0)
    for value in (None, torch.ones(2), {"loss": 1}):
        with pytest.raises(ConfigError, match="takes one number"):
            plain(plateau={"monitor": "loss"})[2].observe(value)


@pytest.mark.parametrize("is_after_step", [False, True])
def test_an_overwritten_rate_is_put_back_with_one_warning(is_after_step):
    model, optimizer, scheduler = plain(Cosine(0.1), total_steps=4)
    rates = []
    with pytest.warns(ScheduleWarning, match="other than Scheduler overwrote") as caught:
        for _ in range(4):
            rates.append(update(model, optimizer)["w"])
            calls = [scheduler.step, lambda: optimizer.param_groups[0].update(lr=0.7)]
            for call in calls if is_after_step else reversed(calls):
                call()
    assert rates == close(cosine(0.1, 4))
    only_warning(caught)


@pytest.mark.parametrize(("keys", "ratio"), [({"lr": 0.005}, 0.1), ({}, 1), ({"lr_scale": 3}, 3)])
def test_an_added_group_follows_from_its_first_update(keys, ratio):
    model = Weights("wv")
    optimizer = SGD([model.w], lr=1.0)
    scheduler = Scheduler(optimizer, Cosine(0.1), total_steps=4)
    loop(model, optimizer, scheduler, 2)
    optimizer.add_param_group({"params": [model.v], **keys})
    assert loop(model, optimizer, scheduler, 2)["v"] == close(cosine(0.1 * ratio, 4, 2))


def test_a_second_scheduler_takes_over_from_the_constructed_rates():
    model = Weights("wv")
    optimizer = SGD([{"params": [model.w]}, {"params": [model.v], "lr": 0.1}], lr=0.2)
    first = Scheduler(optimizer, Linear(1, 0), total_steps=2, relative=True)
    assert loop(model, optimizer, first, 2) == {"w": close([0.2, 0.1]), "v": close([0.1, 0.05])}
    second = Scheduler(optimizer, 0.5, relative=True)
    assert loop(model, optimizer, second, 40) == {"w": close([0.1] * 40), "v": close([0.05] * 40)}
    with pytest.raises(ConfigError, match="has taken over this optimizer"):
        first.step()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda parts: pickle.loads(pickle.dumps(parts))])
def test_a_copy_of_the_whole_loop_goes_on(duplicate):
    parts = plain(Cosine(0.1), total_steps=50)
    loop(*parts, 3)
    assert loop(*duplicate(parts), 47)["w"] == loop(*parts, 47)["w"] == close(cosine(0.1, 50, 3))


def test_it_can_be_returned_from_configure_optimizers():
    def model():
        def make(module):
            optimizer = SGD([module.w])
            return [optimizer], [{"scheduler": Scheduler(optimizer, Cosine(0.1), total_steps=8), "interval": "step"}]

        return Probe(make)

    assert fit(None, model(), max_steps=8, save=True).rates == close(cosine(0.1, 8))
    assert fit(None, model(), max_steps=8, ckpt=3).rates == close(cosine(0.1, 8, 3))


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_step_with_a_tensor_rate_compiles_once(device):
    torch.compiler.reset()
    model, graphs = Weights().to(device), []
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(1.0), betas=(0.0, 0.0), eps=0.0)
    scheduler = Scheduler(optimizer, Cosine(0.1), total_steps=40)

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    def step():
        optimizer.step()
        scheduler.step()

    model().backward()
    for count in range(40):
        step()
        if count == 1:
            compiled = len(graphs)
    assert len(graphs) == compiled > 0
    assert model.w.item() == pytest.approx(-sum(cosine(0.1, 40)))


@pytest.mark.gpu
@pytest.mark.parametrize("is_tensor", [True, False])
def test_a_cuda_graph_follows_a_tensor_rate_and_a_captured_number_is_refused(is_tensor):
    model = Weights().float().cuda()
    rate = torch.tensor(1.0, device="cuda") if is_tensor else 1.0
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, betas=(0.0, 0.0), capturable=True)
    scheduler, graph = Scheduler(optimizer, Cosine(0.1), total_steps=50), torch.cuda.CUDAGraph()
    model().backward()
    optimizer.step()
    scheduler.step()
    if not is_tensor:
        with pytest.raises(ConfigError, match="CUDA graph"), torch.cuda.graph(graph):
            optimizer.step()
        return
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(49):
        graph.replay()
        scheduler.step()
    assert model.w.item() == pytest.approx(-sum(cosine(0.1, 50)), rel=1e-5)


def paced(calls_after_update):
    """The rates of a loop that steps the scheduler this often after each of its updates."""
    model, optimizer, scheduler = plain(lambda t: 1 / (t + 1))
    rates = []
    for calls in calls_after_update:
        rates.append(update(model, optimizer)["w"])
        for _ in range(calls):
            scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ([0] * 100, "or never"),
        ([0, 0, 0, 0, 1] * 20, "once an epoch"),
        ([0, 1] * 50, "once an epoch.* several updates are to share a rate.* t // k"),
        ([2] * 8, "each micro-batch"),
        ([4, 4, 1] * 20, "each micro-batch"),
    ],
)
def test_a_run_that_starts_at_a_wrong_pace_is_refused(calls, cause):
    with pytest.raises(ConfigError, match=cause):
        paced(calls[:32])


@pytest.mark.parametrize("calls", [[1] * 50 + [4] * 30, [64] * 3], ids=["later", "perhaps a preview"])
def test_another_wrong_pace_gets_one_warning_and_changes_no_rate(calls):
    with pytest.warns(ScheduleWarning, match="each micro-batch") as caught:
        rates = paced(calls)
    assert rates == close([1 / (sum(calls[:index]) + 1) for index in range(len(calls))])
    only_warning(caught)


@pytest.mark.parametrize(
    "calls",
    [
        [0] * 9,
        [2] * 7,
        [2, 3] * 6,
        [25] + [1] * 99,
        [20, 2] + [1] * 99,
        [1, 1, 2] * 50,
        [1] * 40 + [9, 1, 5] + [1] * 40,
    ],
)
def test_a_short_mismatch_and_skipped_updates_get_no_warning(calls):
    assert paced(calls)[-1] == close(1 / (sum(calls[:-1]) + 1))


@pytest.mark.parametrize("device", DEVICES)
def test_an_update_that_the_scaler_skips_still_counts(device):
    model = Weights().float().to(device)
    optimizer, scaler = SGD(model.parameters()), torch.amp.GradScaler(device, init_scale=2.0**40)
    scheduler = Scheduler(optimizer, Cosine(0.1), total_steps=80)
    skipped = {*range(20), 30, 50}
    for step, rate in enumerate(cosine(0.1, 80)):
        optimizer.zero_grad()
        scaler.scale(model() * (torch.inf if step in skipped else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        assert scheduler.metrics == close({"lr": rate})
    assert -model.w.item() == pytest.approx(sum(rate for t, rate in enumerate(cosine(0.1, 80)) if t not in skipped))


class Subclass(SGD):
    def step(self):
        return super().step()


class Pair(torch.optim.Optimizer):
    """Joins two optimizers, without `Optimizer.__init__`."""

    def __init__(self, weights):
        self.parts, self.defaults, self.state = [SGD([weight]) for weight in weights], {}, {}

    @property
    def param_groups(self):
        return [group for part in self.parts for group in part.param_groups]

    def step(self):
        for part in self.parts:
            part.step()


@pytest.mark.parametrize("make", [Subclass, Pair])
def test_an_update_that_fires_several_hooks_counts_once(make):
    model = Weights("wv")
    SGD(model.parameters())  # torch gives a class its hooks when the first of it is constructed
    optimizer = make(model.parameters())
    moves = loop(model, optimizer, Scheduler(optimizer, Cosine(0.1), total_steps=70), 70)
    assert moves["w"] == moves["v"] == close(cosine(0.1, 70))


def test_a_step_that_raises_is_forgotten():
    model, optimizer, scheduler = plain(Cosine(0.1), total_steps=70)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert loop(model, optimizer, scheduler, 70)["w"] == close(cosine(0.1, 70))


@pytest.mark.parametrize("is_added_in_between", [True, False])
@pytest.mark.parametrize(
    "make", [lambda weights: SGD(weights, lr=0.1), lambda weights: ls.SgdConfig().init(weights, 0.1)]
)
def test_a_second_scheduler_keeps_the_ratio_of_an_added_group(make, is_added_in_between):
    model = Weights("wv")
    optimizer = make([model.w])
    first = Scheduler(optimizer, Linear(0.1, 0), total_steps=2)
    if not is_added_in_between:
        optimizer.add_param_group({"params": [model.v], "lr": 0.01})
    loop(model, optimizer, first, 2)
    if is_added_in_between:
        optimizer.add_param_group({"params": [model.v], "lr": 0.01})
    assert loop(model, optimizer, Scheduler(optimizer, 2, relative=True), 1) == {"w": close([0.2]), "v": close([0.02])}


def test_a_second_scheduler_starts_from_the_constructed_hyperparameters_and_without_the_firsts_hooks():
    model = Weights()
    optimizer = SGD(model.parameters(), weight_decay=0.1)
    first = Scheduler(optimizer, 0.1, total_steps=2, hyperparameters={"weight_decay": Linear(0.1, 0)})
    loop(model, optimizer, first, 2)
    second = Scheduler(optimizer, 0.1)
    assert optimizer.param_groups[0]["weight_decay"] == 0.1
    assert len(optimizer._optimizer_step_pre_hooks) == 1
    with pytest.raises(ConfigError, match="no such number"):
        Scheduler(optimizer, 0.1, hyperparameters={"decay": 1})
    second.step()
    assert second.last_epoch == 1, "a construction that fails takes nothing over"


def test_an_optimizer_is_freed_with_its_last_reference():
    gc.disable()
    try:
        model, optimizer, scheduler = plain()
        loop(model, optimizer, scheduler, 2)
        reference = weakref.ref(optimizer)
        del optimizer, scheduler
        assert reference() is None
    finally:
        gc.enable()


def test_a_dropped_scheduler_lets_go_unless_it_was_never_stepped():
    model, optimizer, scheduler = plain()
    loop(model, optimizer, scheduler, 2)
    del scheduler
    optimizer.param_groups[0]["lr"] = 0.001
    assert [update(model, optimizer)["w"] for _ in range(40)] == close([0.001] * 40)
    Scheduler(optimizer, Warmup(0.1, 9, initial_lr=0))
    with pytest.raises(ConfigError, match="or never"):
        for _ in range(40):
            update(model, optimizer)


def test_a_loop_may_stop_stepping_at_the_end_and_set_the_rate_itself():
    model, optimizer, scheduler = plain(total_steps=9)
    loop(model, optimizer, scheduler, 9)
    assert [update(model, optimizer)["w"] for _ in range(70)] == close([0.1] * 70)
    assert loop(model, optimizer, lr_scheduler.StepLR(optimizer, 1, 0.5), 3)["w"] == close([0.1, 0.05, 0.025])


def test_a_rate_that_is_overwritten_within_the_step_stops_the_run():
    model, optimizer, scheduler = plain()
    optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=0.7))
    with pytest.raises(ConfigError, match=r"0\.1 became 0\.7"):
        loop(model, optimizer, scheduler, 1)


def test_a_tensor_that_cannot_hold_the_rate_is_refused():
    with pytest.raises(ConfigError, match=r"tensor of torch\.int64"):
        Scheduler(SGD(Weights().parameters(), lr=torch.tensor(1)), 0.1)
    with pytest.raises(ConfigError, match=r"tensor of torch\.float16"):
        Scheduler(SGD(Weights().parameters(), lr=torch.tensor(1.0).half()), 0.1)


def test_a_plateau_that_is_never_observed_is_told_of():
    with pytest.warns(ScheduleWarning, match=r"does not fetch 'loss': call scheduler\.observe"):
        loop(*plain(total_steps=20, plateau=Plateau("loss")), 20)


def test_an_update_past_the_end_does_need_a_value():
    with pytest.raises(ConfigError, match=r"gave -1\.0 at step 2"):
        loop(*plain(lambda t: 0.1 if t < 2 else -1, total_steps=2), 3)


def test_between_two_schedulers_a_reload_changes_no_base_rate_and_the_users_momentum_stays():
    model = Weights()
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.9)
    first = Scheduler(optimizer, Linear(1, 0), total_steps=4, relative=True, hyperparameters={"momentum": 0.5})
    loop(model, optimizer, first, 2)
    best = copy.deepcopy(optimizer.state_dict())
    loop(model, optimizer, first, 2)
    del first
    optimizer.load_state_dict(best)
    optimizer.param_groups[0]["momentum"] = 0
    assert loop(model, optimizer, Scheduler(optimizer, 1, relative=True), 2)["w"] == close([0.1, 0.1])


def test_a_superseded_scheduler_writes_nothing():
    _, optimizer, first = plain(plateau=Plateau("loss"))
    second = Scheduler(optimizer, 0.2)
    for call in (lambda: first.load_state_dict(first.state_dict()), lambda: first.observe(1)):
        with pytest.raises(ConfigError, match="has taken over"):
            call()
    assert [optimizer.param_groups[0]["lr"]] == second.get_last_lr() == [0.2]


def test_updates_at_rate_0_after_the_end_are_told_of_also_without_a_call():
    model = Weights()
    optimizer = SGD(model.parameters(), momentum=0.5)
    scheduler = Scheduler(optimizer, Cosine(0.1), total_steps=2)
    loop(model, optimizer, scheduler, 2)
    with pytest.warns(ScheduleWarning, match="ended at step 2, and the run goes on at rate 0"):
        assert [update(model, optimizer)["w"] for _ in range(2)] == [0, 0]


def test_the_work_of_construction_grows_as_the_number_of_groups():
    def calls(count):
        model = torch.nn.ParameterList(torch.zeros(1) for _ in range(count))
        groups = [{"params": [each], "lr": 1 / (1 + i), "name": "alike"} for i, each in enumerate(model)]
        optimizer, profile = torch.optim.SGD(groups), cProfile.Profile()
        profile.runcall(Scheduler, optimizer, Cosine(0.123), total_steps=10, module=model)
        return pstats.Stats(profile).total_calls

    assert calls(1000) < 6 * calls(200)
