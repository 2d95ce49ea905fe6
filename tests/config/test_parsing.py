import dataclasses
import json
import pickle
import re

import numpy as np
import pytest
from omegaconf import OmegaConf

import lightning_sched as ls
from lightning_sched import ConfigError, Cosine, LrSchedulerConfig, Noam, OptimizerConfig, Sequential


@pytest.mark.parametrize(
    "value",
    [
        Cosine(0.1, 10),
        {"type": "cosine", "initial_lr": 0.1, "num_iters": 10},
        {"type": "COSINE", "initial_lr": "1e-1", "num_iters": "10"},
        {"Cosine": {"initial_lr": 0.1, "num_iters": 10, "min_lr": 0.0}},
        {"cosine": {"initial_lr": np.float64(0.1), "num_iters": np.int64(10)}},
        OmegaConf.create({"peak": 0.1, "node": {"type": "cosine", "initial_lr": "${peak}", "num_iters": 1e1}}).node,
    ],
)
def test_every_form_gives_the_same_config(value):
    assert LrSchedulerConfig.parse(value) == Cosine.parse(value) == Cosine(0.1, 10)


def test_numbers_stand_for_configs():
    assert LrSchedulerConfig.parse(0.1) == ls.Constant(0.1)
    assert ls.AdamConfig(weight_decay=0.1).weight_decay == ls.WeightDecayConfig(0.1)
    assert ls.SgdConfig(momentum=0.8).momentum == ls.MomentumConfig(0.8, dampening=0, nesterov=False)
    assert ls.MuonConfig(momentum=0.8).momentum == ls.MomentumConfig(0.8, dampening=0, nesterov=True)


def test_a_concrete_class_reads_its_bare_fields_and_old_names():
    assert Noam.parse({"init_lr": 2.0}) == Noam.parse({"factor": 2}) == Noam(2.0, 4000, 512)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (
            {"type": "composed", "schedulers": [1, {"type": "cosine", "inital_lr": 1}]},
            "schedule.schedulers.1.inital_lr: cosine has no such field; did you mean initial_lr?",
        ),
        ({"type": "cosin"}, "schedule.type: 'cosin' is not a type of schedule; did you mean cosine?"),
        ({"type": "adamw"}, "it is a type of optimizer"),
        ({"type": "cosine"}, "schedule.initial_lr: cosine needs this field"),
        ({"initial_lr": 1, "gamma": 0.5}, "add a key `type`, one of exponential, step, multi_step"),
        ({"Constant": True}, "schedule.lr: expected a number, got True"),
        ({"Constant": float("nan")}, "expected a finite number"),
        ({"Constant": 10**400}, "expected a finite number"),
        (-0.1, "schedule: must be 0 or more, got -0.1"),
        ("0,1", "not a comma"),
        ([0.1], "expected one schedule"),
        (Cosine, "expected one schedule"),
        (ls.AdamConfig(), "expected LrSchedulerConfig, got AdamConfig"),
        ({"type": "cosine", "\x1b[2J": 1}, r"schedule.\x1b[2J: cosine has no such field"),
    ],
)
def test_an_error_names_place_value_and_mend(value, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        LrSchedulerConfig.parse(value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Noam.parse({"Cosine": {"initial_lr": 1}}), "expected noam, got cosine"),
        (
            lambda: OptimizerConfig.parse({"type": "adam", "beta_1": 1}),
            "optimizer.beta_1: must be at least 0 and below",
        ),
        (lambda: ls.AdamConfig(grad_clipping=1.0), "grad_clipping: say what to clip"),
        (lambda: ls.AdamConfig(grad_clipping={"norm": 1, "value": 1}), "either value or norm"),
        (lambda: ls.RmsPropConfig(centered=1), "centered: expected true or false"),
        (lambda: ls.MuonConfig(ns_coefficients=[1, 2]), "ns_coefficients: needs three"),
    ],
)
def test_bad_configs_are_refused_at_construction(make, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make()


def test_a_config_is_a_value():
    config = Sequential([0.1, {"type": "cosine", "initial_lr": 0.1}], [5])
    assert config.schedulers == (ls.Constant(0.1), Cosine(0.1))
    assert {config, pickle.loads(pickle.dumps(config))} == {config}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.milestones = (6,)


def test_builders_make_validated_copies():
    assert Noam(1.0).with_warmup_steps(10).with_model_size(64) == Noam(1.0, 10, 64)
    assert ls.AdaGradConfig().with_lr_decay(0.5) == ls.AdaGradConfig(lr_decay=0.5)
    with pytest.raises(ConfigError, match="model_size"):
        Noam(1.0).with_model_size(0)
    with pytest.raises(AttributeError, match="did you mean with_factor"):
        Noam(1.0).with_facter(2)


def test_our_own_fields_show_only_when_they_are_used():
    burns = {"initial_lr": 0.1, "num_iters": 5, "min_lr": 0.0}
    assert json.loads(str(Cosine(0.1, 5))) == {"Cosine": burns}
    assert json.loads(str(Cosine(0.1, 5, hold=True))) == {"Cosine": burns | {"hold": True}}
