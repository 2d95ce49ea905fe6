"""What the command says when a job has ended."""

import shlex
import signal
import sys
from typing import Any

from lightning_sched.callback import budget, internals
from lightning_sched.cli.runs import slurm
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.config.phrases import printable
from lightning_sched.engine.counts import position_at


def report_stop(trainer: Any, status: int, folder: RunFolder) -> None:
    """Report a stop by a signal, on rank 0. The other ranks end quietly, since Lightning kills rank 0 if one fails."""
    if not trainer.is_global_zero:
        return
    if status != 128 + signal.SIGTERM:
        print(printable(slurm.requeue()), file=sys.stderr)
    elif folder.newest_checkpoint():
        print(
            printable(f"To go on, run: {shlex.join(['lightning-sched', 'resume', str(folder.path)])}"), file=sys.stderr
        )
    sys.exit(status)


def report_end(trainer: Any, loss: Any, folder: RunFolder) -> None:
    has_trained = trainer.global_step > 0 and (
        internals.spawns_its_ranks(trainer)  # so its callbacks ran in other processes
        or internals.find_callback(trainer, "TakeUpFolder").has_trained
    )
    if trainer.global_step > 0 and not has_trained:
        print(f"\nNo update was made: {_why_no_update(trainer)}.")
        return
    print("\nDone." if loss is None else f"\nDone, with val_loss {float(loss):.4f}.")
    written = {
        "metrics": folder.metrics,
        "checkpoint": folder.checkpoint,
        "config": folder.config,
        "tensorboard": folder.path / "tensorboard",
    }
    for label, path in written.items():
        if path.exists():
            print(f"  {label + ':':12} {printable(str(path))}")


def _why_no_update(trainer: Any) -> str:
    state = internals.find_callback(trainer, "ScheduleCallback")._fits.latest_state().first_optimizer
    cooldown = state and state.plan.cooldown
    if cooldown and cooldown.is_over(position_at(state.step, state.consumed)):
        return "the run has cooled down to 0. To go on, branch from an earlier checkpoint with ckpt_path="
    name = budget.limit_reached(trainer)
    used_up = {"max_time": "time, summed over its resumes", "max_steps": "updates", "max_epochs": "epochs"}
    what, key = (used_up[name], f"trainer.{name}") if name else ("budget", "budget")
    return f"the run has used up its {what}. A larger {key}= gives more"
