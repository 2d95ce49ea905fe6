"""The update rules, by the tag of their config."""

from lightning_sched.optim.rules.adan import ADAN
from lightning_sched.optim.rules.from_torch import ADAGRAD, ADAM, ADAMW, SGD
from lightning_sched.optim.rules.muon import MUON
from lightning_sched.optim.rules.rmsprop import RMSPROP

RULES = {"adagrad": ADAGRAD, "rmsprop": RMSPROP, "sgd": SGD, "adam": ADAM, "adamw": ADAMW, "adan": ADAN, "muon": MUON}
