import sys
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_sched.cli.overrides import IS_HYDRA_1_3

from support.commands import TINY, fork, run, with_the_command_on_the_path
from support.harness import ROOT, close, column, cosine, logged_rates

EXAMPLES = ROOT / "examples"
SMALL = [*TINY.split(), "trainer.enable_progress_bar=false"]


def example(name, *arguments):
    return fork(sys.executable, EXAMPLES / name, *arguments)


def logged(name):
    """From Lightning's default logger."""
    return [event.value for event in EventAccumulator("lightning_logs/version_0").Reload().Scalars(name)]


def warmed_cosine(peak, warmup, total):
    return pytest.approx([peak * (t + 1) / warmup for t in range(warmup)] + cosine(peak, total - warmup))


def test_plain_trainer():
    example("plain_trainer.py")
    assert logged("lr") == warmed_cosine(3e-2, 20, 100)
    assert logged("train_loss")[-1] < 0.05


def test_fabric_loop():
    def rates(*arguments):
        lines = example("fabric_loop.py", *arguments).stdout.splitlines()
        return [float(line.split()[-1]) for line in lines if line.startswith("step")]

    expected = [3e-2 * (t + 1) / 10 for t in range(10)] + cosine(3e-2, 190)
    assert rates("--stop-at", "80") + rates() == pytest.approx(expected[19::20], rel=1e-2)


def test_lightning_cli():
    flags = [
        "--trainer.callbacks.schedule.num_iters=20%",
        "--trainer.callbacks.schedule.scheduler={type: cosine, initial_lr: 0.01}",
        "--trainer.callbacks.hyperparameters.momentum=0.5",
    ]
    example("lightning_cli.py", "fit", "--config", EXAMPLES / "lightning_cli.yaml", *flags)
    assert logged("lr") == warmed_cosine(0.01, 20, 100)


@pytest.mark.skipif(not IS_HYDRA_1_3, reason="Lightning drops the partials of Hydra 1.4 from hparams")
def test_hydra_app():
    example("hydra_app/train.py", "hydra.run.dir=run", "experiment=example")
    expected = [0.004 * (t + 1) for t in range(5)] + [0.02 * (1 - t / 25) for t in range(25)]
    assert logged_rates("run/lightning_logs/version_0") == close(expected)


def test_finetune():
    example("finetune.py", "--untrained")
    peaks = {"default": 1, "layer1": 0.8, "layer0.no_decay": 0.8**2, "stem": 0.8**3}
    assert {name: max(logged(f"lr/{name}")) / 1e-4 for name in peaks} == pytest.approx(peaks)


def test_gan():
    example("gan.py")
    assert logged("lr") == pytest.approx(cosine(3e-3, 300)[9::10])
    assert logged("lr-1")[-1] == pytest.approx(5e-3 / 300)
    assert logged("fake_mean")[-1] == pytest.approx(3, abs=0.5)


def test_cooldowns():
    example("cooldowns.py", "--every", "16", *SMALL)
    for job, step in enumerate((16, 32, 48)):
        rates = column(f"outputs/cooldowns/{job}/metrics.csv", "lr")
        assert rates == close({step + t: 5e-3 * (1 - t / 4) for t in range(4)})
    assert Path("outputs/cooldowns/cooldowns.png").read_bytes().startswith(b"\x89PNG")


def test_sweeps():
    run(EXAMPLES / "sweep.sh", *SMALL, "trainer.max_steps=5", env=with_the_command_on_the_path())
    assert [logged_rates(f"multirun/grid/{job}")[0] for job in range(4)] == [1e-3, 1e-2, 1e-3, 1e-2]
    losses = [column(f"multirun/optuna/{job}/metrics.csv", "val_loss")[4] for job in range(3)]
    assert yaml.safe_load(Path("multirun/optuna/optimization_results.yaml").read_text())["best_value"] == min(losses)
    assert len(logged_rates("multirun/submitit/1")) == 5
