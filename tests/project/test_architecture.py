"""What docs/architecture.md says of the package's shape."""

import sys
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import pytest
import torch

import lightning_sched as ls

from support.harness import Memory, Probe, fit
from support.loops import Weights, loop

pytestmark = pytest.mark.usefixtures("global_hooks")
PACKAGE = Path(ls.__file__).parent


@contextmanager
def tracing(files):
    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(PACKAGE)):
            files.add(Path(frame.f_code.co_filename).relative_to(PACKAGE).as_posix())

    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)


def run(callback, **arguments):
    model = Probe(lambda module: torch.optim.AdamW(module.parameters()))
    return fit(callback, model, logger=Memory(), log_every_n_steps=1, **arguments)


def schedule():
    return ls.Warmup(ls.Cosine(0.1), 2)


def test_an_update_passes_through_at_most_8_files():
    files, clears = set(), L.Callback()
    clears.on_train_batch_end = lambda trainer, *_: {3: files.clear, 4: lambda: sys.setprofile(None)}.get(
        trainer.global_step, int
    )()
    with tracing(files):
        run(schedule(), max_steps=6, callbacks=[clears])
    assert "engine/engine.py" in files
    assert len(files) <= 8, sorted(files)


def test_so_does_one_in_a_loop():
    files, model = set(), Weights()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = ls.Scheduler(optimizer, schedule(), total_steps=6)
    loop(model, optimizer, scheduler, 3)
    with tracing(files):
        loop(model, optimizer, scheduler, 1)
    loop(model, optimizer, scheduler, 2)
    assert "engine/engine.py" in files
    assert len(files) <= 8, sorted(files)


def test_a_resume_with_a_change_passes_through_at_most_30_files():
    run(schedule(), max_steps=4, save=True)
    files, callback = set(), ls.ScheduleCallback(schedule())
    with tracing(files):
        run(callback, max_steps=6, ckpt=3)
    assert "plan/resume.py" in files
    assert len(files) <= 30, " ".join(sorted(files))


def test_only_the_integrations_name_their_libraries():
    words = ("deepspeed", "fsdp", "schedulefree")
    sources = {path.relative_to(PACKAGE).as_posix(): path.read_text().lower() for path in PACKAGE.rglob("*.py")}
    naming = {name for name, text in sources.items() if any(word in text for word in words)}
    # The hints for another library's scheduler are only text.
    assert {name for name in naming if not name.startswith("integrations/")} == {"schedules/foreign.py"}
