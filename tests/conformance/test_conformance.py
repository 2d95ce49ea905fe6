"""One suite for every family of strategies: the runs of `scenarios.py` must equal those of one process."""

import json
import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from support import scenarios
from support.commands import command, run, train
from support.harness import ROOT, close, cosine, logged_rates

DEEPSPEED = [f"deepspeed_{stage}" for stage in range(4)]
FAMILIES = ["ddp", "two_nodes", "fsdp2", "fsdp", *DEEPSPEED, "xla"]
WITH_FLAT_SHARDS = ["fsdp", *DEEPSPEED[1:]]
RUNS = ["groups", "bare_parameters", "torchs_optimizer", "remainder", "tokens", "edits", "resumed", "changed"]


@pytest.fixture(scope="session")
def outcomes(tmp_path_factory):
    """Gives a family's, once it is known that all its ranks agree."""
    folder = tmp_path_factory.mktemp("runs")

    @cache
    def of(family):
        line = [sys.executable, scenarios.__file__, family]
        if family == "two_nodes":
            run_on_two_nodes(line, folder)
        else:
            run(*line, cwd=folder)
        first, *others = (json.loads(path.read_text()) for path in sorted(folder.glob(f"{family}.?.json")))
        assert len(others) == (family not in ("one_process", "xla"))
        for other in others:
            assert [each.get("outputs") for each in other.values()] == [each.get("outputs") for each in first.values()]
            assert ["refused" in each for each in other.values()] == ["refused" in each for each in first.values()]
        return first

    return of


def run_on_two_nodes(line, folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = os.environ | {"MASTER_PORT": str(free.getsockname()[1])}
    with subprocess.Popen(line, cwd=folder, env=shared | {"NODE_RANK": "1"}) as second:
        try:
            run(*line, cwd=folder, env=shared | {"NODE_RANK": "0"})
            assert second.wait(60) == 0
        finally:
            second.kill()


def assert_alike(got, expected):
    assert got.keys() == {"rates", "outputs", "warnings"}, got
    assert (got["rates"], got["warnings"]) == (close(expected["rates"]), [])
    assert got["outputs"] == pytest.approx(expected["outputs"], abs=1e-4)


def test_one_process_has_the_rates_of_the_formulas(outcomes):
    rates = {name: each.get("rates") for name, each in outcomes("one_process").items()}
    assert rates["groups"] == rates["remainder"] == close([0.025, 0.05, *cosine(0.05, 6)])
    assert rates["resumed"] == rates["groups"][3:]
    assert rates["tokens"] == close([0.025, 0.05, *cosine(0.05, 52)[::24]])
    assert rates["edits"] == close(
        [*rates["groups"][:3], *(cosine(0.05, 6)[k] * x for k, x in [(1, 0.75), (2, 0.5), (2, 0.25)])]
    )


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_equals_that_of_one_process(family, name, outcomes):
    carries_the_remainder = family in DEEPSPEED and name == "remainder"
    assert_alike(outcomes(family)[name], outcomes("one_process")["carried" if carries_the_remainder else name])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_schedule_spans_the_updates_that_max_steps_allows(family, outcomes):
    """DeepSpeed takes 24 batches for what Lightning counts as five steps."""
    outcome = outcomes(family)["remainder_by_steps"]
    assert outcome["rates"] == close([0.025, 0.05, *cosine(0.05, 4 if family in DEEPSPEED else 3)])
    assert not outcome["warnings"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_changed_decay_is_seen(family, outcomes):
    assert "weight_decay: 0.5 -> 0.1" in outcomes(family)["change_refused"]["refused"]


@pytest.mark.parametrize("family", FAMILIES)
def test_groups_in_another_order_keep_their_moments_or_are_refused(family, outcomes):
    outcome, unbroken = outcomes(family)["reordered"], outcomes("one_process")["torchs_optimizer"]
    if family in DEEPSPEED:
        assert "resume with the" in outcome["refused"]
    else:
        assert_alike(outcome, unbroken | {"rates": unbroken["rates"][3:]})


@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_keep_their_moments_in_other_groups_or_are_refused(family, outcomes):
    outcome = outcomes(family)["regrouped"]
    if family in ("deepspeed_1", "deepspeed_2"):  # DeepSpeed fails before it hands over our state
        assert "layout does not match" in outcome["failed"]
    elif family in DEEPSPEED:
        assert "resume with the" in outcome["refused"]
    else:
        assert_alike(outcome, outcomes("one_process")["regrouped"])


@pytest.mark.parametrize("family", FAMILIES)
def test_an_unfrozen_layer_keeps_its_moments_through_a_resume_or_is_refused(family, outcomes):
    if family in DEEPSPEED[1:]:
        assert "was frozen when the optimizer was sharded" in outcomes(family)["unfrozen"]["refused"]
    else:
        assert_alike(outcomes(family)["unfrozen"], outcomes("one_process")["unfrozen"])


@pytest.mark.parametrize("name", scenarios.WHOLE_TENSORS)
@pytest.mark.parametrize("family", FAMILIES)
def test_what_needs_whole_tensors_is_right_or_refused(family, name, outcomes):
    if family in WITH_FLAT_SHARDS:
        assert "needs whole tensors" in outcomes(family)[name]["refused"]
    else:
        assert_alike(outcomes(family)[name], outcomes("one_process")[name])


@pytest.mark.parametrize("family", [*FAMILIES, "guarded_joined", "guarded_replicas"])
def test_the_guard_and_the_diagnostics_see_what_one_process_sees(family, outcomes):
    outcome = outcomes(family)["guarded"] if family in FAMILIES else outcomes("fsdps_own")[family]
    expected = outcomes("one_process")["guarded"]
    if family in DEEPSPEED:
        assert "DeepSpeed keeps the gradients" in outcome["refused"]
    else:
        assert outcome.get("outputs") == pytest.approx(expected["outputs"], abs=1e-4), outcome
        assert outcome["measured"] == pytest.approx(expected["measured"], rel=0.02 if "joined" in family else 1e-3)
        assert 2 in expected["measured"], "both bad updates were skipped"


def test_ddp_averages_a_layer_that_is_unfrozen_with_its_optimizer(outcomes):
    assert_alike(outcomes("ddp")["unfrozen_early"], outcomes("one_process")["unfrozen_early"])


def test_deepspeeds_own_parts(outcomes):
    own = outcomes("deepspeeds_own")
    assert "the optimizer has the scheduler WarmupLR" in own["its_scheduler"]["refused"]
    assert "under DeepSpeed it holds only copies" in own["schedule_free"]["refused"]
    assert own["from_its_config"]["outputs"] == pytest.approx(own["from_its_config_at_a_low_rate"]["outputs"], abs=0.01)
    expected = outcomes("one_process")["groups"]
    for name in ("bfloat16", "bfloat16_with_a_rate"):
        assert own[name]["rates"] == close(expected["rates"])
        assert own[name]["outputs"] == pytest.approx(expected["outputs"], abs=0.05)


def test_scheduler_in_a_plain_deepspeed_loop():
    run(sys.executable, "-m", "support.deepspeed_loop")
    stages = json.loads(Path("outcomes.json").read_text())
    expected, half = stages.pop("plain")["outputs"], stages.pop("bfloat16")
    assert (half["outputs"], half["warnings"]) == (pytest.approx(expected, abs=0.02), [])
    assert half["was_untouched_at_the_start"]
    for runs in stages.values():
        for name in ("late", "early", "resumed", "resumed_early"):
            assert (runs[name].get("outputs"), runs[name]["warnings"]) == (pytest.approx(expected, abs=1e-4), [])
        assert runs["lapsing"]["outputs"] == runs["late"]["outputs"]
        assert ["gone past" in each for each in runs["past_the_end"]["warnings"]] == [True]
        assert "outputs" in runs["past_the_end"]
        assert "runs ahead" in runs["too_often"]["refused"]
        assert "falls behind" in runs["too_seldom"]["refused"]
        assert runs["changed"]["decays"] == [0.1, 0]
        assert "resume with the saved groups" in runs["reordered"]["refused"]


def test_fsdps_own_parts(outcomes):
    own = outcomes("fsdps_own")
    assert_alike(own["joined_by_layer"], own["apart_by_layer"])
    assert_alike(own["frozen_heap"], outcomes("one_process")["groups"])
    assert "pass that, or the LightningModule" in own["without_the_module"]["refused"]
    assert "use_orig_params=True" in own["joined_without_biases"]["refused"]
    assert "Adafactor needs whole tensors" in own["torchs_adafactor"]["refused"]
    assert "lamb needs whole tensors" in own["wrapped_after_the_optimizer"]["refused"]


def test_the_command_resumes_and_shows_a_folder_of_deepspeeds():
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    strategy = "trainer.strategy={_target_:support.families.DeepSpeedOnTheCpu,stage:2}"
    half = "lr=0.1 callback.total_steps=4 trainer.max_steps=2 trainer.devices=2"
    train(f"{strategy} {half}", env=environment, warns="set to make")
    command("resume run trainer.max_steps=4", env=environment)
    assert logged_rates() == close(cosine(0.1, 4))
    assert Path("run/last.ckpt").is_dir()
    assert "run  3" in command("show run").stdout

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    for file in Path("run/last.ckpt").rglob("*optim_states.pt"):
        torch.save(MakesAFolder(), file)
    assert "could run code" in command("resume run trainer.max_steps=5", env=environment, check=False).stderr
    for file in Path("run/last.ckpt").rglob("*model_states.pt"):
        torch.save(MakesAFolder(), file)
    assert command("show run trainer.max_steps=5", check=False).stderr.startswith("error: ")
    assert not Path("made").exists()


def test_on_xla_a_changing_rate_compiles_nothing_and_muon_stays_on_the_device():
    import torch_xla
    from torch_xla.debug import metrics

    import lightning_sched as ls

    weight = torch.nn.Parameter(torch.ones(6, 4, device=torch_xla.device()))
    optimizer = ls.MuonConfig().init([weight])
    scheduler = ls.Scheduler(optimizer, ls.Cosine(0.1), total_steps=10)
    for step in range(8):
        if step == 4:
            metrics.clear_all()
        weight.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        torch_xla.sync()
    assert [name for name in metrics.counter_names() if name.startswith("aten::")] == []
    assert "CompileTime" not in metrics.metric_names()
