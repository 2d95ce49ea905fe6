"""`attach` under real Trainers of transformers. The rates are read from the weights, and compared with Lightning's."""

import json
import sys
from itertools import accumulate
from pathlib import Path

import peft
import pytest
import torch
import transformers

import lightning_sched as ls
from lightning_sched import ConfigError, Cosine, Linear, ScheduleCallback, ScheduleWarning, Warmup
from lightning_sched.transformers import attach

from support import transformers_runs
from support.commands import run
from support.harness import Overstated, Probe, close, cosine, fit, messages, needs
from support.transformers_runs import Model, logged, make_trainer, samples, train

DEFAULT_EPOCHS = transformers.TrainingArguments.num_train_epochs
SAVING = {"save_strategy": "steps", "save_steps": 3}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}


@pytest.fixture(autouse=True)
def resumes_on_any_torch(monkeypatch):
    """transformers refuses to load our own files on a torch before 2.6."""
    monkeypatch.setattr("transformers.trainer.check_torch_load_is_safe", lambda: None)


@pytest.mark.parametrize("schedule", [Warmup(Cosine(0.1), "25%"), ls.Step(0.1, "1ep", 0.5)])
def test_accumulation_with_a_remainder_gives_lightnings_rates(schedule, caplog):
    trainer = train(schedule, data=10, gradient_accumulation_steps=4, num_train_epochs=4)
    assert trainer.rates == close(fit(schedule, data=10, accumulate_grad_batches=4, max_epochs=4).rates)
    assert (len(trainer.rates), logged(trainer), messages(caplog)) == (12, close(trainer.rates), [])


def test_the_logged_rate_is_the_main_one_under_layer_decay():
    def optimizer(module):
        return ls.SgdConfig().init(module, groups=[ls.LayerDecay(0.5, ["w", "v"], within="*")])

    trainer = train(Cosine(0.1), model=(model := Model()), optimizer=optimizer(model))
    assert trainer.moves == {
        k: close(v) for k, v in fit(Cosine(0.1), Probe(optimizer, "wv"), max_epochs=1).moves.items()
    }
    assert (logged(trainer), logged(trainer, "lr/layer0")) == (close(cosine(0.1, 8)), close(cosine(0.025, 8)))


def test_lora():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
    model = peft.get_peft_model(llama, peft.LoraConfig(r=2, target_modules=["v_proj"])).double()
    adapter, rates = next(each for name, each in model.named_parameters() if "lora_B" in name), []

    class Reads(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            self.before = adapter.detach().clone()

        def on_optimizer_step(self, *_, **__):
            rates.append(((self.before - adapter).norm() / adapter.grad.norm()).item())

    optimizer = ls.SgdConfig().init(model, groups=[{"match": "*lora_B*", "lr": 0.8}])
    trainer = make_trainer(model, [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4, optimizer)
    trainer.pop_callback(transformers_runs.Reads)
    trainer.add_callback(Reads())
    attach(trainer, Cosine(0.1))
    trainer.train()
    assert (rates, logged(trainer)) == (close(cosine(0.8, 4)), close(cosine(0.1, 4)))


@pytest.mark.parametrize("only_the_model", [False, True])
def test_a_resume_has_the_edits_and_the_counts(only_the_model):
    def run(**arguments):
        settings = SAVING | {"save_only_model": only_the_model, "actions": {1: lambda attached: attached.scale(0.5)}}
        return train(Warmup(Linear(0.1, 0), 4), {"budget": "14 tokens", "on_resume": "error"}, **settings, **arguments)

    whole = run().rates
    assert whole == close([0.025, 0.025, 0.0375, 0.05, 0.05, 0.05 * 5 / 7, 0.05 * 2 / 7, 0.05 / 7])
    assert run(resume=3).rates == close(whole[3:])
    assert run(resume=8, data=20).rates == []


@pytest.mark.parametrize("only_the_model", [False, True])
def test_from_a_run_without_us_it_goes_on_at_the_trainers_step(only_the_model):
    train(None, save_only_model=only_the_model, **SAVING)
    assert train(Cosine(0.1), resume=3).rates == close(cosine(0.1, 8, 3))


def test_a_resume_with_changes_is_lightnings(caplog):
    train(Warmup(Cosine(0.1), "25%"), **SAVING)
    fit(Warmup(Cosine(0.1), "25%"), max_epochs=1, save=True)
    for options in ({"resume_ramp": 2}, {"cooldown_from_checkpoint": 3, "cooldown_shape": "sqrt"}):
        schedule = Warmup(Cosine(0.05), "25%")
        expected = fit(ScheduleCallback(schedule, **options), max_epochs=2, ckpt=3).rates
        assert train(schedule, options, resume=3, num_train_epochs=2).rates == close(expected)
        assert "attach resumes at step 3" in messages(caplog)[-1]
    with pytest.raises(ConfigError, match="pass resume_from_checkpoint"):
        train(schedule, {"cooldown_from_checkpoint": 2})
    with pytest.raises(ConfigError, match="needs 9 more updates"):
        train(schedule, {"cooldown_from_checkpoint": 9}, resume=3)


def test_the_length_follows_the_batch_size_that_is_found():
    settings = {"per_device_train_batch_size": 2, "auto_find_batch_size": True, "learning_rate": 0.1}
    trainer = train(Cosine(1), {"relative": True}, model=Model(largest_batch=1), **settings)
    assert trainer.rates == close(cosine(0.1, 8))
    assert train(None, trainer=trainer).rates == close(cosine(0.1, 8)), "a second call starts over"


@pytest.mark.parametrize("unit", ["tokens", "samples"])
def test_a_budget_stops_the_run_and_counts_no_padding(unit):
    options = {"budget": f"40 {unit}"}
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": DEFAULT_EPOCHS}
    trainer = train(Linear(0.1, 0), options, data=6, **settings, **SAVING)
    sizes = {"tokens": [7, 5], "samples": [4, 2]}[unit] * 9
    assert trainer.rates == close([0.1 * (1 - done / 40) for done in accumulate(sizes, initial=0) if done < 40])
    assert Path(f"run/checkpoint-{len(trainer.rates)}").exists()


def test_a_limit_that_ends_the_run_before_its_schedule_is_reported():
    with pytest.warns(ScheduleWarning, match="did not finish: the run ended after 15 tokens"):
        train(Linear(0.1, 0), {"budget": "99 tokens"})
    with pytest.warns(ScheduleWarning, match="ended after 45 tokens.* num_train_epochs has ended it"):
        train(Linear(0.1, 0), {"budget": "99 tokens"}, num_train_epochs=float("3"))  # as from a command line
    with pytest.warns(ScheduleWarning, match="planned for 8 updates, but the run is now set to make 4"):
        train(Linear(0.1, 0), {"total_steps": 8}, gradient_accumulation_steps=2)


def test_data_that_is_shorter_than_it_states():
    class Short(Overstated):
        def __iter__(self):
            return iter(samples(self.size))

    rates = train(Cosine(0.1), data=Short(4, 6), num_train_epochs=3, **SAVING).rates
    assert rates == close(cosine(0.1, 18)[:4] + cosine(0.1, 12, 4))
    # The Trainer takes step 6 for the end of the first epoch, and so makes two more.
    assert train(Cosine(0.1), data=Short(4, 6), num_train_epochs=3, resume=6).rates == close(cosine(0.1, 14, 6))
    mended = train(Cosine(0.1), data=6, num_train_epochs=3, resume=6).rates
    growing = [cosine(0.1, 15)[10], cosine(0.1, 16)[11]]  # while the epoch goes on past the short length
    assert mended == close(cosine(0.1, 14)[6:10] + growing + cosine(0.1, 18, 12))
    assert train(Cosine(0.1), {"total_steps": 12}, data=Short(4, 6), num_train_epochs=3).rates == close(cosine(0.1, 12))
    with pytest.warns(ScheduleWarning, match="set to make 18.* correct or remove total_steps"):
        train(Cosine(0.1), {"total_steps": 12}, data=Short(6, 6), num_train_epochs=3)


class Varying(torch.utils.data.IterableDataset):
    def __init__(self, sizes):
        self.sizes = iter(sizes)

    def __len__(self):
        return 6

    def __iter__(self):
        yield from samples(next(self.sizes))


@pytest.mark.parametrize("schedule", [Cosine(0.1), ls.Step(0.1, "1ep", 0.5)])
@pytest.mark.parametrize("sizes", [[4, 4, 4, 4], [6, 3, 6, 6], [2, 6, 6, 6], [6, 5, 4, 6]])
def test_epochs_of_any_real_lengths_give_lightnings_rates(schedule, sizes):
    expected = fit(schedule, data=torch.utils.data.DataLoader(Varying(sizes)), max_epochs=4).rates
    assert train(schedule, data=Varying(sizes), num_train_epochs=4).rates == close(expected)


def test_a_short_first_epoch_does_not_move_the_drops_of_later_ones():
    rates = train(ls.Step(0.1, "1ep", 0.5), data=Varying([2, 6, 6]), num_train_epochs=3).rates
    assert rates == close([0.1] * 2 + [0.05] * 6 + [0.025] * 6)


@pytest.mark.parametrize(("step", "saving"), [(2, "steps"), (4, "steps"), (4, "epoch")])
def test_a_resume_in_a_short_first_epoch_has_the_rates_of_the_whole_run(step, saving):
    whole = train(Cosine(0.1), data=Varying([4] * 3), num_train_epochs=3, save_strategy=saving, save_steps=2).rates
    resumed = train(Cosine(0.1), {"on_resume": "error"}, data=Varying([4] * 3), num_train_epochs=3, resume=step)
    assert resumed.rates == close(whole[step:])


def test_a_short_stream_with_a_remainder_counts_every_sample_and_gets_no_notice():
    settings = {"gradient_accumulation_steps": 2, "num_train_epochs": 4}
    rates = logged(train(Cosine(0.1), data=Varying([3] * 4), **settings))
    assert rates[-1] == close(cosine(0.1, len(rates))[-1])
    trainer = train(0.1, {"budget": "9 samples"}, data=Varying([3] * 4), **settings)
    assert logged(trainer, "consumed/samples") in ([0, 2, 3, 5, 6, 8], [0, 2, 5, 8])  # version 4 makes no update of it


@pytest.mark.parametrize(("stops", "totals"), [([2], [(2, 24), (18, 18)]), ([2, 4, 6], [(2, 24), (4, 18), (6, 6)])])
def test_epochs_that_a_callback_cuts_are_believed_from_the_second_on(stops, totals):
    def cut(attached):
        trainer.control.should_epoch_stop = True

    trainer = make_trainer(actions=dict.fromkeys(stops, cut), num_train_epochs=3)
    expected = []
    for until, total in totals:
        expected += cosine(0.1, total)[len(expected) : until]
    assert train(Cosine(0.1), trainer=trainer).rates == close(expected)


def test_a_run_that_a_callback_stops_is_told_so():
    trainer = make_trainer(actions={2: lambda _: setattr(trainer.control, "should_training_stop", True)})
    with pytest.warns(ScheduleWarning, match="after 2 of its 8 updates. It was stopped early"):
        train(Cosine(0.1), trainer=trainer)


def test_a_budget_leaves_the_arguments_as_they_are_and_refuses_shares_of_the_run():
    assert train(0.1, {"budget": "2 samples"}, num_train_epochs=DEFAULT_EPOCHS).args.num_train_epochs == 3
    with pytest.raises(ConfigError, match=r"save_steps: is a share .* give a count"):
        train(0.1, {"budget": "2 samples"}, num_train_epochs=DEFAULT_EPOCHS, **SAVING | {"save_steps": 0.2})


def test_a_resume_that_skips_no_data_keeps_the_rates_of_the_whole_run():
    schedule, settings = ls.Step(0.1, "1ep", 0.5), {"data": 4, "num_train_epochs": 3, "ignore_data_skip": True}
    whole = train(schedule, **settings, **SAVING).rates
    assert whole == close([0.1] * 4 + [0.05] * 4 + [0.025] * 4)
    assert train(schedule, {"on_resume": "error"}, resume=3, **settings).rates == close(whole[3:])


def test_the_scheduler_may_be_asked_for_before_the_run():
    attach(trainer := make_trainer(), Cosine(0.1))
    trainer.create_optimizer_and_scheduler(num_training_steps=99)
    assert train(None, trainer=trainer).rates == close(cosine(0.1, 8))


def test_a_finished_run_makes_no_further_update():
    train(Cosine(0.1, min_lr=0.01), max_steps=3, **SAVING)
    assert train(Cosine(0.1, min_lr=0.01), max_steps=3, resume=3).rates == []


def test_an_unfrozen_parameter_stays_so_after_a_resume():
    def run(**arguments):
        model = Model()
        model.v.requires_grad_(False)
        actions = {2: lambda _: model.v.requires_grad_()}
        return train(Cosine(0.1), model=model, optimizer=ls.SgdConfig().init(model), actions=actions, **arguments)

    assert run(**SAVING).moves["v"] == close([0, 0, *cosine(0.1, 8, 2)])
    assert run(resume=3).moves["v"] == close(cosine(0.1, 8, 3))


@pytest.mark.parametrize("monitor", ["loss", "eval_loss"])
def test_the_plateau_reads_the_evaluations(monitor):
    losses = [loss for loss in (2.0, 3.0, 1.0, 1.5, 0.1) for _ in range(2)]

    def run(**arguments):
        model, plateau = Model(losses=losses), ls.Plateau(monitor, factor=0.5, patience=0)
        return train(0.1, {"plateau": plateau}, model=model, data=10, eval_on_start=True, **EVALUATING, **arguments)

    expected = [0.1] * 4 + [0.05] * 4 + [0.025] * 2
    assert run(save_strategy="steps", save_steps=4).rates == close(expected)
    assert run(resume=4).rates == close(expected[4:])


def test_a_checkpoint_from_before_its_epochs_evaluation_loses_no_cut():
    def run(**arguments):
        settings = {"eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 4, "num_train_epochs": 4}
        plateau = ls.Plateau("loss", factor=0.5, patience=0)
        return train(0.1, {"plateau": plateau}, model=Model(losses=[1.0] * 8), data=2, **settings, **arguments).rates

    assert run()[4:] == close([0.05, 0.05, 0.025, 0.025])
    assert run(resume=4) == close([0.05, 0.05, 0.025, 0.025])


def test_a_plateau_without_its_metric_is_refused():
    with pytest.raises(ConfigError, match="set eval_strategy"):
        train(0.1, {"plateau": ls.Plateau("loss")})
    with pytest.raises(ConfigError, match="did you mean eval_loss"):
        train(0.1, {"plateau": ls.Plateau("val_loss")}, model=Model(losses=[1.0] * 8), **EVALUATING)


def test_the_guard_comes_before_the_trainers_clipping():
    options, model = {"guard": True, "diagnostics_every": 4}, Model({2: torch.nan, 10: 100})
    trainer = train(Cosine(0.1), options, model=model, data=12, max_grad_norm=2, logging_steps=100)
    assert trainer.rates == close([0 if t in (2, 10) else rate for t, rate in enumerate(cosine(0.1, 12))])
    assert logged(trainer, "skipped") == [1, 1, 1, 2, 2]
    assert logged(trainer, "grad_norm/group0") == close([2**0.5] * 3)


@pytest.mark.parametrize("clipping", [0, 10])
@pytest.mark.parametrize("guard", [None, {"patience": 1, "max_norm": 5}])
def test_an_update_that_a_scaler_skips_counts(guard, clipping):
    trainer = make_trainer(Model({1: torch.inf, 2: torch.inf}).float(), max_grad_norm=clipping)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    train(Cosine(0.1), {"guard": guard}, trainer=trainer)
    assert trainer.rates == pytest.approx([0 if t in (1, 2) else x for t, x in enumerate(cosine(0.1, 8))], abs=1e-6)
    assert logged(trainer, "skipped")[-1:] == ([2] if guard else [])


def test_steering_and_other_values():
    model = Model()
    model.tau = 0.0
    options = {"values": {"tau": Linear(1, 0)}, "hyperparameters": {"dampening": 0.5}}
    trainer = train(0.1, options, model=model, actions={2: lambda attached: attached.cool_down(4)})
    assert trainer.rates == close([0.1, 0.1, 0.1, 0.075, 0.05, 0.025])
    assert logged(trainer, "tau") == close([1 - t / 8 for t in range(6)])
    released = train(Cosine(0.1), actions={2: lambda attached: attached.release()})
    assert [released.rates, logged(released)] == [close([0.1] + [cosine(0.1, 8)[1]] * 7)] * 2


def test_a_value_that_the_model_overwrites_is_refused():
    model = Model()
    model.tau = 0.0
    model.register_forward_pre_hook(lambda module, _: setattr(module, "tau", 7.0))
    with pytest.raises(ConfigError, match=r"something else has set it to 7.0 for a batch that was to get 1"):
        train(0.1, {"values": {"tau": Linear(1, 0)}}, model=model)


@pytest.mark.parametrize(
    "arguments",
    [{"learning_rate": 0.3}, {"warmup_steps": 2}, {"lr_scheduler_type": "cosine"}],
    ids=lambda each: min(each),
)
def test_a_setting_that_would_be_ignored_is_refused(arguments):
    with pytest.raises(ConfigError, match=f"{min(arguments)}: .*would be ignored"):
        train(Cosine(0.1), **arguments)


def test_a_setting_that_agrees_is_not():
    assert train(Cosine(0.1), learning_rate=0.1, lr_scheduler_type="constant").rates == close(cosine(0.1, 8))
    model = Model()
    trainer = train(Cosine(1), {"relative": True}, model=model, optimizer=ls.SgdConfig().init(model), learning_rate=0.2)
    assert trainer.rates == close(cosine(0.2, 8))


@pytest.mark.parametrize("schedule", [ls.OneCycle(0.1), lambda t: 0.1 * min((t + 1) / 2, 1) * (1 - t / 8)])
def test_nor_is_the_rate_that_a_schedule_is_written_with_and_stays_just_below(schedule):
    assert 0.08 < max(train(schedule, learning_rate=0.1).rates) < 0.1


def test_another_scheduler_is_refused():
    trainer = make_trainer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LinearLR(trainer.create_optimizer())
    with pytest.raises(ConfigError, match="a scheduler of its own"):
        attach(trainer, 0.1)
    attach(trainer := make_trainer(), 0.1)
    with pytest.raises(ConfigError, match="attached already"):
        attach(trainer, 0.2)


def test_an_optimizer_that_is_out_of_reach_is_refused():
    trainer = make_trainer()
    trainer.is_deepspeed_enabled = True  # as the Trainer sets it for a config of DeepSpeed's
    with pytest.raises(ConfigError, match="cannot reach the optimizer that DeepSpeed builds"):
        attach(trainer, 0.1)
    with pytest.raises(ConfigError, match="a layerwise optimizer steps within the backward pass"):
        train(0.1, optimizer=transformers.trainer_pt_utils.LayerWiseDummyOptimizer({}))


@needs(torch="2.6")  # before which transformers refuses to resume
def test_two_processes():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    run(
        *launcher,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        transformers_runs.__file__,
    )
    for rank in (0, 1):
        assert json.loads(Path(f"{rank}.json").read_text()) == {
            "whole": close(cosine(0.1, 8)),
            "resumed": close(cosine(0.1, 8, 3)),
            "tokens": close([0.1 * (1 - done / 20) for done in (0, 3, 7, 12, 15, 19)]),
            "guard": close([0.1, 0.1, 0] + [0.1] * 5),
            "unfrozen": close([0] + [0.2] * 7),
            "plateau": close([0.1] * 6 + [0.05] * 2),
        }
