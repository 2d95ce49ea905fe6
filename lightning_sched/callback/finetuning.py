"""`BaseFinetuning` and `BackboneFinetuning`, which add parameter groups as they unfreeze a model."""

from lightning.pytorch import LightningModule, Trainer

from lightning_sched.callback.internals import find_callback
from lightning_sched.engine.state import OptimizerState
from lightning_sched.optim.keys import readable_name


def restores_groups(trainer: Trainer) -> bool:
    """On a resume it replaces the optimizer's groups with the saved ones, so they cannot be regrouped."""
    return find_callback(trainer, "BaseFinetuning") is not None


def unfreezing_ratio(trainer: Trainer) -> float | None:
    """By default it adds a group at a tenth of the live rate, which may happen to be the optimizer's default."""
    return 0.1 if find_callback(trainer, "BaseFinetuning") else None


def sets_rates_of_added_groups(trainer: Trainer) -> bool:
    return find_callback(trainer, "BackboneFinetuning") is not None


def unfreeze_as_saved(module: LightningModule, saved: OptimizerState) -> None:
    """It puts its groups back on a resume, but leaves their parameters frozen."""
    unfrozen = set(saved.unfrozen)
    for name, tensor in module.named_parameters():
        if readable_name(name) in unfrozen:
            tensor.requires_grad_()
