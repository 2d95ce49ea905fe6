"""One trunk at a constant rate, cooled down from three of its checkpoints. Needs matplotlib.

python examples/cooldowns.py [--every 200] [more overrides for lightning-sched train]
"""

import argparse
import csv
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

FOLDER = Path("outputs/cooldowns")


def train(*overrides):
    trunk = ["schedule=constant", "lr=5e-3", "warmup=5"]
    subprocess.run([sys.executable, "-m", "lightning_sched", "train", *trunk, *overrides], check=True)


def series(run, name):
    with (run / "metrics.csv").open() as file:
        return list(zip(*((int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=200, help="updates between the branches")
    arguments, overrides = parser.parse_known_args()
    every, steps = arguments.every, [arguments.every * number for number in (1, 2, 3)]
    overrides += ["trainer.check_val_every_n_epoch=null", f"trainer.val_check_interval={max(every // 20, 1)}"]

    keep = (
        f"dirpath:{FOLDER},filename:'{{step}}',auto_insert_metric_name:false,every_n_train_steps:{every},save_top_k:-1"
    )
    train(
        *overrides,
        f"trainer.max_steps={steps[-1]}",
        f"trainer.callbacks=[{{_target_:lightning.pytorch.callbacks.ModelCheckpoint,{keep},enable_version_counter:false}}]",
        f"hydra.run.dir={FOLDER}/trunk",
    )
    train(
        *overrides,
        "ckpt_path=" + ",".join(f"{FOLDER}/{step}.ckpt" for step in steps),
        f"callback.cooldown_from_checkpoint={every // 4}",
        f"hydra.sweep.dir={FOLDER}",
        "--multirun",
    )

    runs = {"trunk": FOLDER / "trunk"} | {f"from step {step}": FOLDER / str(job) for job, step in enumerate(steps)}
    figure = Figure(figsize=(7, 5), layout="constrained")
    for axes, name in zip(figure.subplots(2, sharex=True), ("lr", "val_loss")):
        for label, run in runs.items():
            axes.plot(*series(run, name), label=label)
        axes.set_ylabel(name)
    losses = series(runs["trunk"], "val_loss")[1]
    axes.set_ylim(top=losses[len(losses) // 6], bottom=0.95 * min(losses))  # the first fall would hide the branches
    axes.set_xlabel("update")
    axes.legend(frameon=False)
    figure.savefig(FOLDER / "cooldowns.png", dpi=130)
    print(f"Wrote {FOLDER / 'cooldowns.png'}")
