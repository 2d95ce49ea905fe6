"""The time of `show`, of loading large files beside their plain parsers, and of refusing what is too large."""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import yaml
from timing import describe_machine, interleaved

from lightning_sched import ConfigError, LrSchedulerConfig, Piecewise
from lightning_sched.schedules.checks import check_schedule
from lightning_sched.schedules.resolved import ResolvedSchedule

PARSERS = {"json": json.loads, "yaml": partial(yaml.load, Loader=yaml.CSafeLoader)}


def python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def load_and_check(path: Path) -> None:
    with suppress(ConfigError):
        check_schedule(ResolvedSchedule(LrSchedulerConfig.load(path), 10**6))


def main(folder: Path) -> None:
    print(describe_machine())
    show = partial(python, "-m", "lightning_sched", "show", "warmup=100", "cooldown=20%")
    runs = {f"show, {steps} steps": partial(show, f"trainer.max_steps={steps}") for steps in ("1e3", "1e9")}
    for name, seconds in interleaved(runs | {"import hydra alone": partial(python, "-c", "import hydra")}, 9).items():
        print(f"{name}: {seconds:.2f} s")

    python("-m", "lightning_sched", "train", f"hydra.run.dir={folder / 'run'}", "model.width=8", "model.depth=1")
    for job in range(500):
        (own := folder / "sweep" / str(job)).mkdir(parents=True)
        (own / "config.yaml").write_text(
            (folder / "run/config.yaml").read_text().replace("\nlr: null", f"\nlr: {job + 1}")
        )
        (own / "metrics.csv").write_text((folder / "run/metrics.csv").read_text())
    (seconds,) = interleaved({"": partial(python, "-m", "lightning_sched", "show", str(folder / "sweep"))}, 3).values()
    print(f"show, a sweep of 500 runs: {seconds:.2f} s")

    for layout, parse in PARSERS.items():
        for points in (1000, 10_000):
            path = folder / f"points.{layout}"
            Piecewise(range(0, 10**6, 10**6 // points), [1 / (i + 2) for i in range(points)]).save(path)
            times = interleaved({"ours": partial(load_and_check, path), "parser": partial(parse, path.read_text())}, 7)
            ours, parser = (seconds * 1e3 for seconds in times.values())
            print(f"Piecewise of {points} points, {layout}: {ours:.0f} ms, parser alone {parser:.1f} ms")

    too_large = {"wide.json": str([[]] * 500_000), "wide.yaml": str([[]] * 500_000), "deep.yaml": "[" * 10**6}
    for name, text in too_large.items():
        (folder / name).write_text(text)
    for name, seconds in interleaved({name: partial(load_and_check, folder / name) for name in too_large}, 3).items():
        print(f"refusing {name}: {seconds:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
