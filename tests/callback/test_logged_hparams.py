"""What a logger is told of our configs, and that Lightning's own messages keep their logger."""

import json
import sys
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

import lightning_sched as ls

from support.commands import run
from support.harness import Probe, fit, make_trainer

CONFIG = ls.SgdConfig(weight_decay=0.25)


@dataclass
class Settings:
    optimizer: ls.OptimizerConfig


class Data(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"optimizer": CONFIG})

    def train_dataloader(self):
        return DataLoader(range(2))

    val_dataloader = train_dataloader


class Model(Probe):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"optimizer": CONFIG, "args": Namespace(optimizer=CONFIG), "own": Settings(CONFIG)})


def logged(logger):
    return yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())


def test_a_config_keeps_its_type_wherever_it_is_and_in_every_call():
    model, data, logger = Model(), Data(), CSVLogger(".")
    trainer = make_trainer(0.1, logger=logger, max_steps=2)
    for call in (trainer.fit, trainer.validate):
        call(model, datamodule=data)
        hparams = logged(logger)
        assert [each["optimizer"]["type"] for each in (hparams, hparams["args"], hparams["own"])] == ["sgd"] * 3
        assert model.hparams_initial["optimizer"] == data.hparams_initial["optimizer"] == CONFIG


def test_mixed_optimizers_are_all_named():
    rule, logger = ls.ParamGroup(name="first", match="w", optimizer=ls.LionConfig()), CSVLogger(".")
    fit(0.1, Probe(lambda module: CONFIG.init(module, groups=rule), ("w", "v")), logger=logger, max_steps=1)
    described = json.loads(logged(logger)["lightning_sched/optimizer"])
    assert (described["type"], described["weight_decay"], described["groups"]) == ("sgd", 0.25, {"first": "lion"})


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_stays_silenced(package):
    script = f"""
import logging, {package} as pl
logging.getLogger("{package}").setLevel(logging.ERROR)
from lightning_sched import ScheduleCallback
pl.Trainer(accelerator="cpu", logger=False)
"""
    assert "GPU available" not in run(sys.executable, "-c", script).stderr
