#!/usr/bin/env bash
# Three sweeps. Arguments are passed on as overrides: examples/sweep.sh trainer.max_steps=50
set -euo pipefail

# A grid of schedules and rates.
lightning-sched train --multirun schedule=cosine,linear lr=1e-3,1e-2 hydra.sweep.dir=multirun/grid "$@"

# Optuna minimises the validation loss that train returns. Needs hydra-optuna-sweeper.
lightning-sched train --multirun hydra/sweeper=optuna hydra.sweeper.n_trials=3 hydra.sweeper.n_jobs=1 \
    'lr=tag(log,interval(1e-4,3e-2))' hydra.sweep.dir=multirun/optuna "$@"

# Each job in a process of its own; submitit_slurm sends them to a cluster. Needs hydra-submitit-launcher.
lightning-sched train --multirun hydra/launcher=submitit_local warmup=0,20% hydra.sweep.dir=multirun/submitit "$@"
