import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from support.commands import TINY, run
from support.harness import ROOT, logged_rates

NO_DEPENDENCIES = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture
def checkout():
    """The files that a release needs, as a git repository."""
    for name in ("lightning_sched", "conf"):
        shutil.copytree(ROOT / name, Path("checkout", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "checkout")
    git = ["git", "-C", "checkout", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *step)
    return Path("checkout").resolve()


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_command_runs_from_an_install(source, checkout):
    if source == "git":
        package = f"git+{checkout.as_uri()}"
    else:
        run(sys.executable, "-m", "build", "--no-isolation", f"--{source}", "--outdir", "dist", checkout)
        (package,) = Path("dist").iterdir()
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python, (site,) = Path("env/bin/python").absolute(), Path("env").absolute().glob("lib/*/site-packages")
    # A plain path brings our dependencies, and not the hook of this checkout's editable install.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", "--ignore-installed", *NO_DEPENDENCIES, package)

    assert (site / "lightning_sched" / "py.typed").exists()
    assert "repeat(warmup)" in run("env/bin/lightning-sched", "show", "schedule=cyclic").stdout
    if source == "wheel":
        assert "cosine" in run(python, "-m", "lightning_sched", "show", cwd=checkout).stdout
        run("env/bin/lightning-sched", "train", *TINY.split(), "trainer.max_steps=2", "hydra.run.dir=run")
        assert logged_rates() == [1e-3, 5e-4]


def test_the_scheduler_loads_no_lightning():
    script = """
import sys, torch, lightning_sched as ls
scheduler = ls.Scheduler(ls.SgdConfig().init([torch.zeros(1, requires_grad=True)]), 0.1)
scheduler.step()
scheduler.load_state_dict(scheduler.state_dict())
print([name for name in sys.modules if name.startswith(("lightning.", "pytorch_lightning", "hydra"))])
"""
    assert run(sys.executable, "-c", script).stdout == "[]\n"


def test_configs_and_schemas_load_neither_torch_nor_lightning():
    script = """
import sys, lightning_sched as ls, lightning_sched.conf
str(ls.Warmup(ls.Cosine(1), "5%")), ls.MuonConfig(), ls.ParamGroup(optimizer=ls.SgdConfig()), ls.Plateau("loss")
print({"torch", "lightning", "matplotlib"} & set(sys.modules))
"""
    assert run(sys.executable, "-c", script).stdout == "set()\n"


def test_configs_become_loadable_once_even_if_torch_is_imported_last():
    script = """
import lightning_sched as ls, torch
calls, add = [], torch.serialization.add_safe_globals
torch.serialization.add_safe_globals = lambda names: calls.append(add(names))
torch.save([ls.Cosine(0.1, count) for count in range(1, 9)], "a.pt")
print(len(torch.load("a.pt", weights_only=True)), len(calls))
"""
    assert run(sys.executable, "-c", script).stdout == "8 1\n"
