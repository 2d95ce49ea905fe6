"""The entry point: picks the subcommand, hands the rest to Hydra, and reports mistakes in a line."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from lightning_sched import __version__
from lightning_sched.cli.commands.branch import branch_overrides
from lightning_sched.cli.commands.steer import steer
from lightning_sched.cli.commands.train import train
from lightning_sched.cli.hydra_job import SAVED_CONFIG, reporting_system_errors, store_config_of, sweep_folder
from lightning_sched.cli.overrides import (
    HYDRA_ARGUMENTS,
    IS_HYDRA_1_3,
    explain,
    is_multirun,
    key_of,
    options_of,
    rewrite,
    split_off_folders,
)
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.cli.show.plans import show
from lightning_sched.cli.show.sweep import rank_at_the_end, show_folders
from lightning_sched.config.errors import ConfigError, shown, suggest

_COMMANDS = ("train", "show", "resume", "branch", "steer")

_HELP = """\
usage: lightning-sched {{train,show}} [key=value ...] [--multirun | --cfg job]
       lightning-sched {{resume,branch,steer,show}} RUN_DIR [key=value ...]

  train   train a model; by default a small transformer on text that ships with Python
  show    draw the schedule that train would use, and list its phases
          with run folders: draw the rates that they used and their loss; with overrides too: preview the resume
          with a folder of runs: rank them; csv=FILE writes that table
  resume  go on in a run's folder, from its config and its newest checkpoint
  branch  start a new run from a run's config and checkpoint; cooldown=DURATION [shape=sqrt] cools it down
  steer   change a live run: scale=FACTOR [over=DURATION], cooldown=DURATION [shape=sqrt] or save=true; wait=SECONDS

examples:
  lightning-sched train schedule=cosine lr=2e-3 warmup=5% optimizer=rmsprop optimizer.centered=true
  lightning-sched show schedule=constant warmup=2% cooldown=20% trainer.max_steps=100000
  lightning-sched show schedule=cosine warmup=2Btok budget=1Ttok
  lightning-sched train --multirun schedule=cosine,linear lr=1e-3,3e-3
  lightning-sched steer outputs/big scale=0.5 over=100
  lightning-sched resume outputs/big trainer.max_steps=20000
  lightning-sched branch outputs/big cooldown=500 hydra.run.dir=outputs/cooled
  lightning-sched show outputs/big outputs/small output=runs.png

keys:
  schedule=          {schedule}
  optimizer=         {optimizer}
  schedule.FIELD=    a field of the selection, and likewise optimizer.FIELD; --cfg job lists them
  lr=                the schedule's peak, or its start
  warmup= cooldown=  durations around the schedule: 1000 (updates), 5% (of the run), 2ep, 2Btok, 50ksamples or 10min
  budget=            the run's length in tokens, samples or time: 10Btok, 5Msamples, 30s, 90min, 4h or 2d
  cooldown.FIELD=    shape (linear, cosine or sqrt) or final_lr; likewise warmup.initial_lr
  schedule_file=     a saved schedule (.json or .yaml, Burn's or ours), and likewise optimizer_file
  groups=            no_decay, muon, a file of rules, or rules like '[{{match:"head.*",lr_scale:10}}]'
  callback.*         ScheduleCallback's arguments, like callback.diagnostics_every=50
  callback.guard.*   max_norm=1 clips, and sigmas=6 skips spikes; updates that are not finite are skipped by default
  callback.values.*  schedules for the model's attributes, like 'callback.values.drop.p={{type:anneal,start:0.3,end:0}}'
  trainer.*          the Trainer's; without a budget, max_steps, max_epochs or max_time a run is 600 updates
  data.path=         any file for the built-in task to learn
  model._target_=    your own class, with model.NAME= as its arguments; likewise data, optimizer, logger
  logger=            csv, or tensorboard beside it
  ckpt_path=         a checkpoint to resume from, or to show
  checkpoint_every=  updates between checkpoints
  keep_checkpoints=  how many of the newest are kept
  seed=              for the weights and the order of the data
  imports=           modules to import first, like [my_shapes]
  output=            show only: write .png, .svg, .csv, .json or .yaml
  per_update=        show only: what an update consumes, like 4Mtok or [4Mtok,0.5s], to draw two units in one run

also: --version, --hydra-help, and for completion: eval "$(lightning-sched -sc install=bash)"
"""


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command with these arguments, by default the process's own. A mistake raises `SystemExit`."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has the plot's characters
    try:
        with reporting_system_errors():
            _dispatch(arguments)
    except ConfigError as error:
        sys.exit(f"error: {error}")
    except (HydraException, OmegaConfBaseException) as error:
        sys.exit(f"error: {explain(error, 'show' if arguments[0] == 'show' else 'train', arguments[1:])}")


def _dispatch(arguments: list[str]) -> None:
    if "--version" in arguments:
        print(f"lightning-sched {__version__}")
    elif not arguments or {"-h", "--help"} & set(arguments):
        print(_HELP.format(schedule=_options("schedule"), optimizer=_options("optimizer")), end="")
    elif {"-sc", "--shell-completion"} & set(arguments):
        _complete([argument for argument in arguments if argument not in _COMMANDS])
    else:
        _run(*arguments)


def _run(command: str, *arguments: str) -> None:
    if command == "--hydra-help":
        command, arguments = "train", (command,)
    if command not in _COMMANDS:
        raise ConfigError(f"{shown(command)} is not a command; {suggest(command, _COMMANDS)}")
    folders, rest = ([], list(arguments)) if command == "train" else split_off_folders(arguments)
    if command == "train":
        _train_and_rank(command, rewrite(rest))
    elif command == "show" and not folders:
        _run_hydra(command, show, rewrite(rest))
    elif command == "show" and all(key_of(each) in ("output", "csv", "imports") for each in rest):
        own = {key_of(each): each.partition("=")[2] for each in rest}
        show_folders(
            folders, own.get("output"), own.get("csv"), own.get("imports", "").strip("[]").replace(",", " ").split()
        )
    elif len(folders) != 1:
        with_what = " with overrides" if command == "show" else ""
        raise ConfigError(f"{command}{with_what} takes one run folder, got {len(folders)}; keys are written key=value")
    elif command == "steer":
        steer(folders[0], rest)
    elif command == "branch":
        overrides = branch_overrides(trunk := RunFolder(folders[0]), rest)
        store_config_of(trunk, overrides, command)
        _train_and_rank(SAVED_CONFIG, rewrite(overrides, is_saved=True))
    else:
        _run_on_saved_config(show if command == "show" else train, RunFolder(folders[0]), rest)


def _train_and_rank(config_name: str, arguments: Sequence[str]) -> None:
    """A sweep ends with its table. If its jobs run in other processes, only a folder that was typed is known here."""
    is_a_sweep = is_multirun(arguments) or "hydra.mode=MULTIRUN" in arguments
    typed = [each.partition("=")[2].strip("'\"") for each in arguments if key_of(each) == "hydra.sweep.dir"]
    folders: list[str] = []

    def task(config: DictConfig) -> float | None:
        folders.extend(filter(None, [sweep_folder()]))
        return train(config)

    try:
        _run_hydra(config_name, task, arguments)
    except ConfigError:  # of one job, after the others have run
        rank_at_the_end(folders)
        raise
    rank_at_the_end(folders or (typed if is_a_sweep else []))


def _run_on_saved_config(task: Callable[[DictConfig, RunFolder], Any], folder: RunFolder, rest: Sequence[str]) -> None:
    if task is train and is_multirun(rest):
        raise ConfigError("a folder holds one run; for several, use branch --multirun")
    if task is train and (moved := {"hydra.run.dir", "hydra.sweep.dir"}.intersection(map(key_of, rest))):
        fix = "To branch into another folder, use branch"
        raise ConfigError(f"a resume stays in its run's folder. {fix}", min(moved))
    if task is train:
        folder.finish_a_killed_change()
    store_config_of(folder, rest, "show" if task is show else "resume")
    _run_hydra(SAVED_CONFIG, lambda config: task(config, folder), rewrite(rest, is_saved=True))


def _run_hydra(config_name: str, task: Callable[[DictConfig], Any], arguments: Sequence[str]) -> None:
    if IS_HYDRA_1_3 and sys.version_info >= (3, 14):
        raise ConfigError('Hydra 1.3 does not run on Python 3.14 or newer; run: pip install "hydra-core>=1.4.0rc3"')
    if is_multirun(arguments) and (flags := {"-c", "--cfg", "-i", "--info"} & set(arguments)):
        raise ConfigError(f"{min(flags)} shows one config; leave --multirun out")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra leaves its errors to us
    app: Any = hydra.main("pkg://lightning_sched.conf", config_name, **HYDRA_ARGUMENTS)(task)
    own_arguments, sys.argv = sys.argv, ["lightning-sched", *arguments]  # Hydra reads them only from there
    try:
        app()
    finally:
        sys.argv = own_arguments


def _complete(arguments: list[str]) -> None:
    """Hydra completes the overrides, once the subcommand is taken out of the line."""
    command = "train"
    if any(argument.startswith("query=") for argument in arguments):
        after_program = os.environ.get("COMP_LINE", "").partition(" ")[2]
        word, space, rest = after_program.lstrip().partition(" ")
        if not space or word not in _COMMANDS:
            print(*(name for name in _COMMANDS if name.startswith(word)), sep="\n")
            return
        if word not in ("train", "show"):
            return
        command, os.environ["COMP_LINE"] = word, f"lightning-sched {rest}"
    _run(command, *arguments)


def _options(group: str) -> str:
    names = options_of(group)
    return f",\n{' ' * 21}".join(", ".join(names[i : i + 8]) for i in range(0, len(names), 8))
