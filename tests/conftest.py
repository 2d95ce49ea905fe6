import gc
import os
import signal
from pathlib import Path

from support import offline  # noqa: F401

# isort: split
import sys
import weakref
from collections import OrderedDict

import pytest
import torch
from hypothesis import HealthCheck, settings

from lightning_sched.optim.groups.unscheduled import watch

from support.commands import own_config_classes

TESTS = Path(__file__).parent
os.environ.setdefault("OMP_NUM_THREADS", "1")  # for subprocesses: the tests themselves run in parallel
os.environ["PYTHONPATH"] = os.pathsep.join([str(TESTS), str(TESTS / "support" / "startup")])  # for its sitecustomize.py
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each subprocess would compile the package anew
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks through what the imports have made


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def keep_the_signal_handlers():
    """Lightning leaves its own behind when a fit is interrupted."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def own_configs():
    """The config classes that a test defines stay out of the other tests."""
    with own_config_classes():
        yield


class Clock:
    now = 1000.0

    def monotonic(self):
        return self.now

    def wait(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    """Our time, and that of Lightning's timer. It passes only in `wait`."""
    clock = Clock()
    monkeypatch.setattr("lightning_sched.engine.meter.time", clock)
    monkeypatch.setattr("lightning.pytorch.callbacks.timer.time", clock)
    return clock


@pytest.fixture
def eager_watch(monkeypatch):
    """A run looks into its control folder after every update, however fast these are."""
    monkeypatch.setattr("lightning_sched.engine.control._SECONDS_BETWEEN_LOOKS", 0)


@pytest.fixture
def global_hooks(monkeypatch):
    """torch's hooks on all optimizers, without the one that an earlier test's unfinished run has left."""
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_global_optimizer_pre_hooks", hooks := OrderedDict())
    monkeypatch.setattr("lightning_sched.optim.lookout.Lookout._active", weakref.WeakSet())
    monkeypatch.setattr("lightning_sched.optim.lookout.Lookout._shared_hook", None)
    monkeypatch.setattr(watch, "waiting", set())
    monkeypatch.setattr(watch, "_lookout", None)
    return hooks
