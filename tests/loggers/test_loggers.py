"""What the real W&B, MLflow and TensorBoard keep of a run."""

import json
from pathlib import Path

import pytest
import yaml
from lightning.pytorch import loggers

import lightning_sched as ls

from support.harness import Probe, fit


class WithConfigs(Probe):
    def __init__(self, optimizer, width=3):
        rule = {"name": "slow", "match": "v", "lr_scale": 0.5}
        super().__init__(lambda module: optimizer.init(module, groups=rule), ("w", "v"))
        self.save_hyperparameters({"optimizer": optimizer, "width": width})


RATES = {0: 0.5, 1: 0.375, 2: 0.25, 3: 0.125}
HALVES = {step: rate / 2 for step, rate in RATES.items()}


def train(logger, peak=0.5, **arguments):
    config = ls.SgdConfig(weight_decay=0.25)
    model = fit(ls.Linear(peak, 0), WithConfigs(config), logger=logger, log_every_n_steps=1, max_steps=4, **arguments)
    assert model.hparams_initial["optimizer"] == config, "the module has its own back"


def assert_names_what_was_used(hparams):
    assert ls.LrSchedulerConfig.parse(json.loads(hparams["lightning_sched/schedule"])) == ls.Linear(0.5, 0)
    optimizer = json.loads(hparams["lightning_sched/optimizer"])
    assert (optimizer["type"], optimizer["weight_decay"]) == ("sgd", 0.25)


@pytest.mark.parametrize(("store", "key"), [("file:mlruns", "lr.slow"), ("sqlite:///runs.db", "lr/slow")])
def test_mlflow(store, key, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = loggers.MLFlowLogger(tracking_uri=store)
    train(logger)
    client = logger.experiment

    def history(name):
        return {each.step: each.value for each in client.get_metric_history(logger.run_id, name)}

    assert (history("lr"), history(key), history("loss").keys()) == (RATES, HALVES, RATES.keys())
    params = client.get_run(logger.run_id).data.params
    assert (params["optimizer/type"], params["width"]) == ("sgd", "3")
    assert_names_what_was_used(params)

    train(loggers.MLFlowLogger(tracking_uri=store, run_id=logger.run_id), peak=1.0)
    assert 1.0 in [each.value for each in client.get_metric_history(logger.run_id, "lr")]


def test_mlflows_file_store_with_a_slash_in_the_log_name(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = loggers.MLFlowLogger(tracking_uri="file:another_store")  # MLflow caches stores by their address
    callback = ls.ScheduleCallback(0.5, log_name="train/lr")
    fit(callback, WithConfigs(ls.SgdConfig()), logger=logger, log_every_n_steps=1, max_steps=1)
    metrics = logger.experiment.get_run(logger.run_id).data.metrics
    assert (metrics["train/lr"], metrics["train/lr.slow"]) == (0.5, 0.25)


def test_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = loggers.TensorBoardLogger(".")
    train(logger)
    events = EventAccumulator(logger.log_dir).Reload()
    lr, slow, loss = ({each.step: each.value for each in events.Scalars(name)} for name in ("lr", "lr/slow", "loss"))
    assert (lr, slow, loss.keys()) == (RATES, HALVES, RATES.keys())
    hparams = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
    assert (hparams["optimizer"]["type"], hparams["width"]) == ("sgd", 3)
    assert_names_what_was_used(hparams)


def test_wandb(monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    logger, rows = loggers.WandbLogger(offline=True), []
    log = logger.experiment.log
    monkeypatch.setattr(logger.experiment, "log", lambda row, **more: (rows.append(row), log(row, **more)))
    train(logger)
    config, summary = dict(logger.experiment.config), dict(logger.experiment.summary)
    logger.experiment.finish()
    by_step = {key: {row["trainer/global_step"]: row[key] for row in rows if key in row} for key in summary}
    assert (by_step["lr"], by_step["lr/slow"], by_step["loss"].keys()) == (RATES, HALVES, RATES.keys())
    assert (summary["lr"], config["optimizer"]["type"], config["width"]) == (0.125, "sgd", 3)
    assert_names_what_was_used(config)
