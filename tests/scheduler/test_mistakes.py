"""Loops that break the contract of `Scheduler.step()`, and loops that only look as if they did."""

import copy
import gc
import itertools
import sys
import warnings
from contextlib import nullcontext

import pytest
import schedulefree
import torch

from lightning_sched import ConfigError, Cosine, Linear, Repeat, Scheduler, ScheduleWarning, Sequential, Step, Warmup

from support.commands import run
from support.harness import close, cosine
from support.loops import Weights, load, loop, save, update


def build(schedule=None, fused=None, **arguments):
    model = Weights().float()
    optimizer = torch.optim.SGD(model.parameters(), fused=fused)
    return model, optimizer, Scheduler(optimizer, schedule or Cosine(0.1), **{"total_steps": 10} | arguments)


def play(events, **arguments):
    """b is a backward pass, B one that overflows, u an update, z clears the gradients, and s is `Scheduler.step`.

    g takes the gradient with `autograd.grad`, G one that overflows, h copies it, and p only looks at it.
    n unscales, and k clips.
    """
    model, optimizer, scheduler = build(**arguments)
    scaler = torch.amp.GradScaler("cpu", enabled=("B" in events or "G" in events) and "guard" not in arguments)
    actions = {
        "b": lambda: scaler.scale(model()).backward(),
        "B": lambda: scaler.scale(model() * torch.inf).backward(),
        "g": lambda: setattr(model.w, "grad", *torch.autograd.grad(scaler.scale(model()), model.w, create_graph=True)),
        "G": lambda: setattr(model.w, "grad", *torch.autograd.grad(scaler.scale(model() * torch.inf), model.w)),
        "u": lambda: (scaler.step(optimizer), scaler.update()),
        "c": lambda: optimizer.step(lambda: model().backward()),
        "h": lambda: model.w.grad.copy_(*torch.autograd.grad(scaler.scale(model()), model.w)),
        "k": lambda: torch.nn.utils.clip_grad_value_(model.parameters(), 0.5),
        "n": lambda: scaler.unscale_(optimizer),
        "p": lambda: torch.autograd.grad(model(), model.w),
        "z": optimizer.zero_grad,
        "0": lambda: optimizer.zero_grad(set_to_none=False),
        "s": scheduler.step,
    }
    for event in events.replace(" ", ""):
        actions[event]()
    return scheduler.metrics["lr"]


@pytest.mark.parametrize("events", ["bsu", "szbu", "sc", "Bsuz bsu", "sBuz sbu", "sgu", "gsu", "bsbbu", "bsku"])
def test_a_call_before_its_update_is_refused(events):
    with pytest.raises(ConfigError, match=r"came before optimizer\.step"):
        play(events)


@pytest.mark.parametrize(
    ("events", "step"),
    [
        ("Busz bus", 1),
        ("Buzs bus", 1),
        ("Bu0s Bu0s bus", 2),
        ("bzs bus", 1),
        ("bsz bus", 1),
        ("bs0 bus", 1),
        ("b0s bbus", 1),
        ("Guzs gus", 1),
        ("gs gus", 1),
        ("Bnkus p0bus", 1),
        ("Gnkus hus", 1),
        ("sss bus", 3),
        ("cs cs", 1),
    ],
)
def test_a_skipped_update_or_a_skip_ahead_is_not_taken_for_that(events, step):
    assert play(events) == close(cosine(0.1, 10)[step])


@pytest.mark.parametrize("arguments", [{"fused": True}, {"guard": True}], ids=str)
def test_an_update_that_is_skipped_within_its_step_hides_no_wrong_order(arguments):
    with pytest.raises(ConfigError, match=r"came before optimizer\.step"):
        play("Bsuz Bsuz bsu", **arguments)
    for events in ("Busz Busz bus", "Buzs Buzs bus", "Bu0s Bus0 bus"):
        assert play(events, **arguments) == close(cosine(0.1, 10)[2])


@pytest.mark.parametrize("after", [0, 3])
def test_a_loop_that_steps_another_optimizer_is_refused(after):
    model, optimizer, scheduler = build()
    loop(model, optimizer, scheduler, after)
    with pytest.raises(ConfigError, match="the weights move, and the scheduled optimizer makes no update"):
        loop(model, torch.optim.SGD(model.parameters()), scheduler, 5)


@pytest.mark.parametrize(("updates", "saves", "notices"), [(4, False, 1), (4, True, 0), (0, False, 0), (64, False, 0)])
def test_a_scheduler_that_is_dropped_before_its_end_gives_a_notice(updates, saves, notices):
    parts = build(Warmup(Cosine(0.1), "10%"), total_steps=64)
    gc.collect()
    loop(*parts, updates)
    if saves:
        save(*parts)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ScheduleWarning)
        del parts
    assert ["ended after 4 of its 64 updates" in str(each.message) for each in caught] == [True] * notices


def test_so_does_one_that_falls_short_of_its_budget_or_its_cooldown():
    model, optimizer, scheduler = build(total_steps=None, budget="20 tokens")
    update(model, optimizer), scheduler.step(tokens=5)
    with pytest.warns(ScheduleWarning, match="ended after 5 tokens, and its budget lasts until 20 tokens"):
        del scheduler
    model, optimizer, scheduler = build()
    scheduler.cool_down(5)
    loop(model, optimizer, scheduler, 2)
    with pytest.warns(ScheduleWarning, match="ended after 2 updates, and its cooldown lasts until 5 updates"):
        del scheduler


def test_a_loop_that_leaves_less_than_an_update_of_its_budget_gets_none():
    model, optimizer, scheduler = build(total_steps=None, budget="20 tokens")
    for _ in range(20 // 6):
        update(model, optimizer), scheduler.step(tokens=6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ScheduleWarning)
        del scheduler
    assert not caught


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_scheduler_of_another_copy_of_the_model_is_refused(is_copied):
    stale, model = build(total_steps=100)[2], Weights().float()
    with pytest.raises(ConfigError, match="steps another optimizer"):
        loop(model, torch.optim.SGD(model.parameters()), copy.deepcopy(stale) if is_copied else stale, 32)


def test_a_twin_that_stepped_at_the_end_of_an_earlier_pause_is_forgotten():
    model, twin = Weights(), Weights()
    scheduler = Scheduler(optimizer := torch.optim.SGD(model.parameters()), 0.1)
    loop(model, optimizer, scheduler, 40)
    for _ in range(30):
        scheduler.step()
    update(twin, torch.optim.SGD(twin.parameters())), update(model, optimizer)
    with pytest.warns(ScheduleWarning, match="made no update"):
        assert [scheduler.step() for _ in range(32)] == [None] * 32
    assert loop(model, optimizer, scheduler, 1)["w"] == close([0.1])


def with_an_adapter():
    model = Weights()
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = Scheduler(optimizer, Cosine(0.1), total_steps=100, module=model.requires_grad_(False))
    model.adapter = torch.nn.Parameter(torch.zeros(1, 1))
    return model, optimizer, scheduler


def test_so_is_one_from_before_the_adapters():
    model, _, scheduler = with_an_adapter()
    with pytest.raises(ConfigError, match="steps another optimizer"):
        loop(model, torch.optim.SGD([model.adapter]), scheduler, 32)
    with pytest.warns(ScheduleWarning), pytest.raises(ConfigError, match=r"nothing trains: .* it lacks adapter"):
        loop(*with_an_adapter(), 33)


@pytest.mark.parametrize("is_from_a_file", [False, True])
def test_a_trained_optimizer_is_refused_even_if_it_was_saved_at_its_peak(is_from_a_file):
    model = Weights()
    first, second = (torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5) for _ in range(2))
    update(model, first), load([second], save(first))
    optimizer = second if is_from_a_file else first  # which has only made a trial step
    with pytest.raises(ConfigError, match="step=N") if is_from_a_file else nullcontext():
        assert loop(model, optimizer, Scheduler(optimizer, Warmup(0.1, 2)), 1)["w"] == close([0.05 * 1.5])


def test_but_not_sgd_after_a_trial_step_with_its_rate_written_out():
    model = Weights()
    optimizer = torch.optim.SGD([{"params": [model.w], "lr": float("0.1")}], lr=0.1, momentum=0.5)
    update(model, optimizer)
    assert loop(model, optimizer, Scheduler(optimizer, 0.2), 1)["w"] == close([0.2 * 1.5])


def test_nor_adam_with_a_rate_for_each_layer():
    model = Weights("wv")
    optimizer = torch.optim.Adam(
        [{"params": [each], "lr": 0.1 * 0.5**i} for i, each in enumerate(model.parameters())], lr=0.1
    )
    update(model, optimizer), update(model, optimizer)
    assert loop(model, optimizer, Scheduler(optimizer, 0.2), 1)["v"] == pytest.approx([0.1])


def test_nor_one_that_steps_copies_of_the_weights():
    model, copied = Weights(), torch.zeros(1, dtype=torch.float64)
    scheduler = Scheduler(optimizer := torch.optim.SGD([copied]), 0.1, module=model)
    for _ in range(40):
        model.zero_grad(), model().backward()
        copied.grad = model.w.grad
        optimizer.step(), model.w.data.copy_(copied), scheduler.step()
    assert model.read() == close({"w": -4})


def test_nor_one_that_is_frozen_while_another_trains():
    model = Weights("wvu")  # nothing is to train u, as in a perceptual loss
    optimizers = [torch.optim.SGD([each]) for each in (model.w, model.v)]
    schedulers = [Scheduler(each, 0.1, module=model) for each in optimizers]
    model.v.requires_grad_(False)
    for _ in range(40):
        update(model, optimizers[0])
        model.w.requires_grad_(False)
        update(model, optimizers[1])
        model.w.requires_grad_(), [each.step() for each in schedulers]
    assert model.read() == close({"w": -4, "v": 0, "u": 0})


def test_a_budget_in_tokens_needs_the_calls_to_go_on():
    model, optimizer, scheduler = build(total_steps=None, budget="1000 tokens")
    for _ in range(40):
        update(model, optimizer), scheduler.step(tokens=1)
    with pytest.warns(ScheduleWarning, match="not called"), pytest.raises(ConfigError, match="not use up its budget"):
        [update(model, optimizer) for _ in range(32)]


@pytest.mark.parametrize("called", [40, 43])
@pytest.mark.parametrize(
    "schedule", [Repeat(Linear(0.4, 0), 4), Sequential([Linear(0.4, 0, 4)] * 12, [*range(4, 48, 4)])]
)
def test_updates_without_a_call_are_counted_through_a_restart(schedule, called):
    model, optimizer, scheduler = build(schedule, total_steps=None)
    moves = loop(model, optimizer, scheduler, called)["w"]
    with pytest.warns(ScheduleWarning, match="not called"):
        moves += [update(model, optimizer)["w"] for _ in range(48 - called)]
    assert moves == pytest.approx([0.4, 0.3, 0.2, 0.1] * 12, abs=1e-5)


def test_but_not_one_that_waits_for_its_turn_or_previews(global_hooks):
    (model, optimizer, first), waiting = build(total_steps=40), build(total_steps=40)[2]
    with pytest.warns(ScheduleWarning, match="made no update"):
        moves = [(*loop(model, optimizer, first, 1)["w"], waiting.step())[0] for _ in range(40)]
    assert (moves, global_hooks) == (pytest.approx(cosine(0.1, 40), abs=1e-6), {})


@pytest.mark.parametrize("meanwhile", ["nothing", "another optimizer", "skipped updates", "a second load", "a refill"])
def test_a_fast_forward_after_a_load_is_refused(meanwhile):
    (model, *parts), other = build(total_steps=100), torch.nn.Linear(1, 1)
    loop(model, *parts, 40)
    saved, (model, *parts) = save(*parts), build(total_steps=100)
    load(parts, saved)
    with pytest.warns(ScheduleWarning, match="made no update"):
        for _ in range(35 if meanwhile == "a refill" else 40):
            if meanwhile == "another optimizer":
                torch.optim.SGD(other.parameters()).step()
            if meanwhile == "skipped updates":
                (model() * torch.inf).backward(), model.zero_grad()
            parts[1].step()
    if meanwhile == "a second load":
        load(parts, saved)
    with pytest.raises(ConfigError, match="step 40, and calls of") if meanwhile == "nothing" else nullcontext():
        step = {"a second load": 40, "a refill": 75}.get(meanwhile, 80)
        assert loop(model, *parts, 100 - step)["w"] == pytest.approx(cosine(0.1, 100, step), abs=1e-6)


def test_torchs_argument_is_refused_with_ours():
    with pytest.raises(TypeError, match=r"observe\(value\)"):
        build()[2].step(0.25)


def test_a_scheduler_whose_process_ends_early_gives_a_notice():
    program = (
        "import torch, lightning_sched as ls; optimizer = torch.optim.SGD([torch.zeros(1)]); "
        "scheduler = ls.Scheduler(optimizer, ls.Cosine(0.1), total_steps=640); optimizer.step(); scheduler.step()"
    )
    assert run(sys.executable, "-c", program, warns="ended after 1 of its 640").stderr.count("did not finish") == 1


def test_a_schedulefree_optimizer_is_switched_as_its_module_is_called():
    def train(switches_itself):
        model = Weights()
        optimizer = schedulefree.SGDScheduleFree(model.parameters())
        scheduler = Scheduler(optimizer, Linear(0.4, 0.1), total_steps=6, module=None if switches_itself else model)
        seen = []
        for read in (lambda: model.eval()().item(), lambda: model.state_dict()["w"].item(), model.w.item):
            model.train()
            optimizer.train() if switches_itself else None
            loop(model, optimizer, scheduler, 2)
            optimizer.eval() if switches_itself else None
            with torch.no_grad():
                seen.append(read())
        return seen

    assert train(switches_itself=False) == close(train(switches_itself=True))


def test_a_short_run_that_steps_once_an_epoch_is_refused():
    model, optimizer, scheduler = build()
    with pytest.raises(ConfigError, match="falls behind"):
        for index in range(12):
            update(model, optimizer)
            scheduler.step() if index % 5 == 4 else None


def test_a_trained_optimizer_that_was_loaded_before_construction_and_alone_is_refused():
    model = Weights()
    first, second = (torch.optim.Adam(model.parameters()) for _ in range(2))
    loop(model, first, Scheduler(first, Warmup(0.1, 5)), 2)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ConfigError, match="would start the schedule over"):
        loop(model, second, Scheduler(second, Warmup(0.1, 5)), 1)


def test_a_rollback_between_an_update_and_its_call_skips_no_rate():
    model, optimizer, scheduler = build()
    loop(model, optimizer, scheduler, 1)
    early = save(optimizer, scheduler)
    model().backward()
    optimizer.step()
    load((optimizer, scheduler), early)
    scheduler.step()
    assert scheduler.get_last_lr() == close(cosine(0.1, 10)[1:2])


def test_a_copy_of_a_schedulefree_model_keeps_its_weights():
    model = Weights()
    optimizer = schedulefree.SGDScheduleFree(model.parameters())
    loop(model, optimizer, Scheduler(optimizer, 0.1, module=model), 3)
    average = torch.optim.swa_utils.AveragedModel(model).eval()
    with torch.no_grad():
        assert average(None).item() == model.w.item()


def test_a_run_that_starts_with_updates_that_have_no_call_is_refused():
    with pytest.raises(ConfigError, match="falls behind"):
        moves_of(("us" * 10 + "u") * 3)


def moves_of(events):
    """u is an update, and s a call."""
    model = Weights()
    scheduler = Scheduler(optimizer := torch.optim.SGD(model.parameters()), Linear(0.1, 0, 200))
    results = [update(model, optimizer)["w"] if event == "u" else scheduler.step() for event in events]
    return [each for each in results if each is not None]


@pytest.mark.parametrize("later", [("u" + "us" * 20) * 3, "u" * 70, "uuuus" * 9, "uuusss" * 20 + "usus"])
def test_later_updates_without_a_call_get_their_own_rates(later):
    with pytest.warns(ScheduleWarning, match="not called after update 40") as caught:
        moves = moves_of("us" * 40 + later)
    assert moves == close([0.1 * (1 - t / 200) for t in range(40 + later.count("u"))])
    assert len(caught) == 1


@pytest.mark.parametrize("counts", [[5, 25], [30]], ids=["late calls", "one call with the sum"])
def test_such_an_update_sets_the_values_and_leaves_the_tokens_to_the_loop(counts):
    model = Weights()
    model.noise = 0.0
    optimizer, values = torch.optim.SGD(model.parameters()), {"noise": Linear(1, 0, 10)}
    scheduler = Scheduler(optimizer, Linear(1, 0), budget="100 tokens", module=model, values=values)
    update(model, optimizer), scheduler.step(tokens=10)
    assert [update(model, optimizer)["w"] for _ in range(2)] == close([0.9, 0.9])
    assert model.noise == close(0.8)
    for tokens in counts:
        scheduler.step(tokens=tokens)
    assert (scheduler.last_epoch, update(model, optimizer)["w"]) == (3, close(0.6))


def test_a_loop_that_stops_calling_follows_a_warmup_and_stays_at_the_bottom_of_a_cosine():
    model = Weights()
    scheduler = Scheduler(optimizer := torch.optim.SGD(model.parameters()), Warmup(Cosine(0.1, 4, min_lr=0.01), 50))
    loop(model, optimizer, scheduler, 47)
    with pytest.warns(ScheduleWarning, match="stays at its bottom"):
        moves = [update(model, optimizer)["w"] for _ in range(12)]
    assert moves == close([0.096, 0.098, 0.1, *(0.01 + rate for rate in cosine(0.09, 4)), *[0.01] * 5])


@pytest.mark.parametrize(
    "schedule", [lambda t: 0.01 + (t - 40) ** 2 / 1e4, Sequential([Repeat(0.1, 5), Cosine(0.1, 20, 0.01)], [20])]
)
def test_also_at_that_of_a_function_or_after_a_repeat(schedule):
    model, optimizer, scheduler = build(schedule, total_steps=None)
    loop(model, optimizer, scheduler, 40)
    with pytest.warns(ScheduleWarning, match="stays at its bottom"):
        assert [update(model, optimizer)["w"] for _ in range(9)] == pytest.approx([0.01] * 9, abs=1e-6)


def test_they_are_counted_after_a_rollback_too():
    model = Weights()
    scheduler = Scheduler(optimizer := torch.optim.SGD(model.parameters()), Linear(0.1, 0, 100))
    loop(model, optimizer, scheduler, 40)
    load([optimizer, scheduler], save(optimizer, scheduler))
    with pytest.warns(ScheduleWarning, match="counts such updates anyway"):
        assert [update(model, optimizer)["w"] for _ in range(3)] == close([0.06, 0.059, 0.058])


def test_an_update_that_is_tried_again_from_the_optimizers_state_keeps_its_rate():
    model = Weights()
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = Scheduler(optimizer, Linear(0.1, 0, 200))
    loop(model, optimizer, scheduler, 40)
    states, first = save(optimizer), update(model, optimizer)
    load([optimizer], states)
    assert loop(model, optimizer, scheduler, 2)["w"] == close([first["w"], 0.1 * (1 - 41 / 200)])


@pytest.mark.parametrize(("momentum", "clears"), [(0, False), (0.5, True)])
def test_a_teacher_that_moves_while_a_scaler_skips_is_not_taken_for_another_optimizers_work(momentum, clears):
    model, scaler = Weights("wv").float(), torch.amp.GradScaler("cpu")
    scheduler = Scheduler(optimizer := torch.optim.SGD(model.parameters(), momentum=momentum), 0.1)
    for step in range(12):
        optimizer.zero_grad()
        scaler.scale(model.w.sum() * (torch.inf if 2 <= step < 10 else 1)).backward()
        scaler.step(optimizer), scaler.update()
        optimizer.zero_grad() if clears else None
        scheduler.step()
        model.v.data.lerp_(model.w.data, 0.1)
    assert scheduler.last_epoch == 12


@pytest.mark.parametrize("overflows", [{3, 20}, {60, 100}, set(range(12))])
@pytest.mark.parametrize("fused", [False, True])
def test_a_loop_may_leave_out_the_call_for_a_skipped_update(fused, overflows):
    model, scaler = Weights().float(), torch.amp.GradScaler("cpu")
    scheduler = Scheduler(optimizer := torch.optim.SGD(model.parameters(), fused=fused), Linear(0.1, 0, 200))
    for step in range(140):
        optimizer.zero_grad()
        scaler.scale(model() * (torch.inf if step in overflows else 1)).backward()
        scaler.step(optimizer), scaler.update()
        scheduler.step() if step not in overflows else None
    expected = sum(0.1 * (1 - t / 200) for t in range(140 - len(overflows)))
    assert -model.w.item() == pytest.approx(expected, rel=1e-5)


def test_a_loop_that_resumes_after_the_schedule_has_ended_at_0_is_refused():
    model, optimizer, scheduler = build()
    scheduler.load_state_dict({}, step=40)
    assert update(model, optimizer)["w"] == 0, "as the resume of a finished run may"
    with pytest.raises(ConfigError, match="no update would train"):
        update(model, optimizer)


def test_a_torch_scheduler_that_has_counted_epochs_needs_the_step():
    model = Weights()
    first = torch.optim.Adam(model.parameters(), betas=(0.0, 0.0), eps=0)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(first, 5)
    for _ in range(2):
        update(model, first), update(model, first), theirs.step()

    def resume(**arguments):
        optimizer = torch.optim.Adam(model.parameters(), betas=(0.0, 0.0), eps=0)
        scheduler = Scheduler(optimizer, Cosine(0.1), total_steps=10)
        optimizer.load_state_dict(*save(first))
        scheduler.load_state_dict(theirs.state_dict(), **arguments)
        return loop(model, optimizer, scheduler, 6)["w"]

    with pytest.raises(ConfigError, match=r"last_epoch is 2, and the optimizer seems to have made 4 updates.*step=4"):
        resume()
    assert resume(step=4) == close(cosine(0.1, 10, 4))


@pytest.mark.parametrize("counts_epochs", [True, False])
def test_beside_sgd_the_saved_rate_shows_that(counts_epochs):
    model = Weights()
    first = torch.optim.SGD(model.parameters(), lr=0.1)
    theirs = torch.optim.lr_scheduler.StepLR(first, 3 if counts_epochs else 6)
    for step in range(8):
        update(model, first)
        theirs.step() if step % 2 or not counts_epochs else None
    model, optimizer, scheduler = build(Step(0.1, "3ep"), steps_per_epoch=2, total_steps=20)
    load((optimizer, scheduler), save(first, theirs))
    if counts_epochs:
        with pytest.raises(ConfigError, match=r"last_epoch is 4.*step=8"):
            update(model, optimizer)
        model.zero_grad()
        scheduler.load_state_dict(theirs.state_dict(), step=8)
    assert loop(model, optimizer, scheduler, 12)["w"] == pytest.approx([0.01] * 4 + [0.001] * 6 + [1e-4] * 2, rel=1e-3)


@pytest.mark.parametrize("steps_the_optimizer", [True, False])
@pytest.mark.parametrize("floor", [0, 0.01])
def test_training_on_a_schedule_that_a_preview_has_used_up_is_refused(floor, steps_the_optimizer):
    model, optimizer, scheduler = build(Cosine(0.1, min_lr=floor))
    for _ in range(10):
        optimizer.step() if steps_the_optimizer else None
        scheduler.step()
    with pytest.raises(ConfigError, match="After a preview, construct a new Scheduler"):
        update(model, optimizer)
    model.zero_grad()
    assert loop(model, optimizer, Scheduler(optimizer, 0.1), 1)["w"] == pytest.approx([0.1])


def test_sequential_lr_is_told_what_to_write():
    _, optimizer, scheduler = build()
    with pytest.raises(ConfigError, match="Chain schedules with Warmup or Sequential"):
        torch.optim.lr_scheduler.SequentialLR(optimizer, [torch.optim.lr_scheduler.LinearLR(optimizer), scheduler], [5])


def test_a_function_with_state_is_refused_and_one_that_reads_the_loop_is_not():
    rates, passed = itertools.count(1), set()

    def latches(t):
        passed.update({5} if t >= 5 else ())
        return 0.1 ** (1 + len(passed))

    for function in (lambda t: 1 / next(rates), latches):
        with pytest.raises(ConfigError, match="two different rates for one step"):
            build(function)
    passed.clear()
    parts = build(lambda t: 0.5 ** len(passed))
    passed.add(1)
    assert loop(*parts, 10)["w"] == close([1] + [0.5] * 9)


@pytest.mark.parametrize("loaded", [slice(1, 2), slice(1, 3)])
def test_trial_updates_that_are_rolled_back_are_not_missing_calls(loaded):
    parts = build(total_steps=40)
    states = save(*parts[loaded])
    for _ in range(9):
        update(*parts[:2])
    load(parts[loaded], states)
    assert loop(*parts, 40)["w"] == pytest.approx(cosine(0.1, 40), abs=1e-6)


def test_a_run_may_go_on_with_a_new_optimizer_and_scheduler(recwarn):
    model, rates = Weights(), []
    for start in (0, 5):
        scheduler = Scheduler(optimizer := torch.optim.SGD(model.parameters()), Cosine(0.1), total_steps=10)
        scheduler.load_state_dict({}, step=start)
        rates += loop(model, optimizer, scheduler, 5)["w"]
    assert rates == pytest.approx(cosine(0.1, 10), abs=1e-6)
    assert not recwarn.list
