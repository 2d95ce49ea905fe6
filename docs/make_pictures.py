"""Draws the pictures of the README and of the manual: make pictures"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from matplotlib.figure import Figure

import lightning_sched as ls
from lightning_sched.schedules.figure import Drawing, draw_on
from lightning_sched.schedules.resolved import ResolvedSchedule

FOLDER = Path(__file__).parent / "pictures"

SHAPES = [
    "Linear(1, 0.2, '80%')",
    "Cosine(1, min_lr=0.1)",
    "Anneal(0.1, 1)",
    "Exponential(1, 0.997)",
    "Noam(10, 100, model_size=1)",
    "Step(1, '25%', 0.5)",
    "Polynomial(1, power=2)",
    "InverseSqrt(1, timescale=100)",
    "MultiStep(1, ['50%', '-20%'], 0.3)",
    "OneCycle(1)",
    "Piecewise([100, 300, 800], [0.2, 1, 0.4])",
    "Warmup(Cosine(1), '10%')",
    "Cooldown(1, '40%', shape='sqrt')",
    "Repeat(Cosine(1), 143, 2, gamma=0.7)",
    "Sequential([1, Linear(0.5, 0)], ['40%'])",
    "Composed([0.3, Cosine(1)], 'max')",
]


def draw_runs(scratch: Path) -> None:
    """Two real runs, of which one is steered, stopped, resumed and cooled down."""

    def start(line: str) -> subprocess.Popen:
        return subprocess.Popen([sys.executable, "-m", "lightning_sched", *line.split()], cwd=scratch)

    def wait_for(rows: int) -> None:
        metrics = scratch / "outputs/big/metrics.csv"
        while not metrics.exists() or len(metrics.read_bytes().splitlines()) < rows:
            time.sleep(0.2)

    small = "model.depth=1 data.batch_size=16 trainer.enable_progress_bar=false"
    big = start(f"train {small} schedule=constant lr=3e-3 warmup=100 trainer.max_steps=4000 hydra.run.dir=outputs/big")
    wait_for(400)
    start("steer outputs/big scale=0.5 over=100").wait()
    wait_for(900)
    big.terminate()
    big.wait()
    big = start("resume outputs/big")
    wait_for(1400)
    start("steer outputs/big cooldown=500 shape=sqrt").wait()
    big.wait()
    stops_early = "callback.total_steps=2000 trainer.max_steps=1200"
    start(f"train {small} model.width=32 lr=2e-3 warmup=100 {stops_early} hydra.run.dir=outputs/small").wait()
    start(f"show outputs/big outputs/small output={FOLDER.absolute() / 'runs.png'}").wait()


def draw_recipes(scratch: Path) -> None:
    """What the manual's own recipes give."""

    def command(line: str) -> None:
        subprocess.run([sys.executable, "-m", "lightning_sched", *line.split()[1:]], cwd=scratch, check=True)

    for line in re.findall(r"```bash\n(.*?)```", (FOLDER.parent / "command.md").read_text(), re.DOTALL)[0].splitlines():
        command(line)
    shutil.copy(scratch / "sweep.png", FOLDER)
    recipes = re.findall(r"```python\n(.*?)```", (FOLDER.parent / "recipes.md").read_text(), re.DOTALL)
    subprocess.run([sys.executable, "-c", next(each for each in recipes if "poison" in each)], cwd=scratch, check=True)
    command(f"lightning-sched show outputs/poisoned output={FOLDER.absolute() / 'diagnostics.png'}")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    recipe = ls.Cooldown(ls.Warmup(3e-4, "2%"), "20%")
    recipe.plot(total_steps=100_000).savefig(FOLDER / "warmup_stable_decay.png", dpi=90)

    figure = Figure(figsize=(13, 8.5), layout="constrained")
    for axes, source in zip(figure.subplots(4, 4, sharex=True, sharey=True).flat, SHAPES, strict=True):
        draw_on(axes, Drawing.of(ResolvedSchedule(eval(source, vars(ls)), 1000)), source, 1000)
        axes.set_title(source, fontsize=8, family="monospace")
        axes.label_outer()
    figure.savefig(FOLDER / "shapes.png", dpi=85)

    with tempfile.TemporaryDirectory() as scratch:
        draw_runs(Path(scratch))
        draw_recipes(Path(scratch))
