"""`BaseFinetuning` and `BackboneFinetuning`, which add parameter groups as they unfreeze a model."""

from lightning.pytorch import LightningModule, Trainer

from lightning_sched.callback.internals import find_callback
from lightning_sched.engine.state import OptimizerState
from lightning_sched.optim.keys import readable_name


def restores_groups(trainer: Trainer) -> bool:
    """Whether a finetuning callback will replace the optimizer's groups with the saved ones at a resume."""
    return find_callback(trainer, "BaseFinetuning") is not None


def unfreezing_ratio(trainer: Trainer) -> float | None:
    """Return the ratio to the live rate at which a finetuning callback adds a group.

    Its default is a tenth, which can equal the optimizer's default rate by chance.
    """
    return 0.1 if find_callback(trainer, "BaseFinetuning") else None


def sets_rates_of_added_groups(trainer: Trainer) -> bool:
    return find_callback(trainer, "BackboneFinetuning") is not None


def unfreeze_as_saved(module: LightningModule, saved: OptimizerState) -> None:
    """Unfreeze the parameters of added groups.

    On a resume, `BaseFinetuning` restores the groups and leaves them frozen.
    """
    unfrozen = set(saved.unfrozen)
    for name, tensor in module.named_parameters():
        if readable_name(name) in unfrozen:
            tensor.requires_grad_()
