"""Draws the pictures of the README and of docs/schedules.md: make pictures"""

from pathlib import Path

from matplotlib.figure import Figure

import lightning_sched as ls
from lightning_sched.schedules.figure import draw_on
from lightning_sched.schedules.outline import Drawing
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
