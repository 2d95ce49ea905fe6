import ast
import doctest
import inspect
import math
import re
import shlex
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import transformers
from torch import nn

import lightning_sched as ls

from support.commands import TINY, command, fork
from support.harness import ROOT, close, column, cosine, logged_rates

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_OWN_TESTS = [ROOT / "docs" / f"{name}.md" for name in ("tutorial", "recipes", "hydra-app", "transformers")]
TUTORIAL, RECIPES, HYDRA_APP, TRANSFORMERS = WITH_OWN_TESTS


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


class Model(L.LightningModule):
    """The reader's own `model`."""

    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 1)

    def forward(self, batch):
        return self.head(self.blocks(batch)).square().mean()

    def training_step(self, batch):
        loss = self(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


WITH_SNIPPETS = [page for page in PAGES if blocks(page, "python") and page not in WITH_OWN_TESTS]


@pytest.mark.parametrize("page", WITH_SNIPPETS, ids=lambda page: page.name)
def test_python_snippets_run(page, own_configs):
    names = {"model": Model(), "loader": torch.utils.data.DataLoader(torch.ones(8, 2)), "__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(block, names)


@pytest.mark.parametrize("recipe", range(len(blocks(RECIPES, "python"))))
def test_a_recipe_runs_on_its_own(recipe):
    """Its functions go into the reader's class, as the page says."""
    names = {"model": type("Mine", (Model,), {})(), "loader": torch.utils.data.DataLoader(torch.ones(8, 500, 2))}
    for statement in ast.parse(blocks(RECIPES, "python")[recipe]).body:
        exec(ast.unparse(statement), names)
        if isinstance(statement, ast.FunctionDef):
            setattr(type(names["model"]), statement.name, names[statement.name])
    assert isinstance(names["schedule"], ls.ScheduleCallback)


def test_the_recipe_with_bad_batches_skips_just_those():
    torch.manual_seed(0)
    exec(next(block for block in blocks(RECIPES, "python") if "poison" in block), {})
    skipped = column("outputs/poisoned/metrics.csv", "skipped")
    assert [step for step in range(1, 200) if skipped[step] > skipped[step - 1]] == [40, 90, 150]
    assert logged_rates("outputs/poisoned", "train_loss")[-1] == pytest.approx(math.log(3), rel=0.05)
    assert len(logged_rates("outputs/poisoned", "update_ratio/Embedding")) == 20


def test_the_recipe_for_transformers():
    """A small model with random weights stands in for the published one."""
    sizes = {"vocab_size": 9, "dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 32}
    transformers.DistilBertModel(transformers.DistilBertConfig(**sizes)).save_pretrained("distilbert-base-uncased")
    Path("distilbert-base-uncased/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\ndull\nfine\nfilm\n")
    exec(blocks(TRANSFORMERS, "python")[0], names := {})
    rows = [row for row in names["trainer"].state.log_history if "loss" in row]
    rates = [5e-5, 1e-4, *cosine(1e-4, 18)]
    assert [row["learning_rate"] for row in rows] == close(rates)
    assert [row["lr/layer0"] for row in rows] == close([0.64 * rate for rate in rates])


def test_the_study_of_rates():
    sweep, ranking, *branches, picture = (
        line.split()[1:] for line in blocks(ROOT / "docs/command.md", "bash")[0].splitlines()
    )
    command("", *sweep, *TINY.split(), "data.batch_size=16", "trainer.max_steps=60", warns="minus sign")
    assert "The best is sweep/2 (lr=0.5)" in command("", *ranking).stdout
    assert Path("ranking.csv").read_text().splitlines()[-1].endswith("diverged")
    for arguments in (*branches, picture):
        command("", *arguments)
    assert logged_rates("linear") == close([0.5 * (1 - t / 100) for t in range(100)])
    assert logged_rates("sqrt") == close([0.5 * (1 - math.sqrt(t / 100)) for t in range(100)])
    assert Path("sweep.png").exists() and Path("branches.png").exists()


def test_the_tutorial_shows_its_real_output():
    result = fork(sys.executable, "-c", "\n".join(blocks(TUTORIAL, "python")))
    printed = " ".join((result.stdout + result.stderr).split())
    for line in "".join(blocks(TUTORIAL, "text")).splitlines():
        assert " ".join(line.split()) in printed


def test_a_hydra_app_of_another_layout():
    Path("config.yaml").write_text(blocks(HYDRA_APP, "yaml")[-1])
    Path("app.py").write_text(blocks(HYDRA_APP, "python")[0])
    Path("mine.py").write_text(MINE)
    fork(sys.executable, "app.py", "schedule.initial_lr=0.1", "optimizer=lion")
    assert logged_rates("logs/version_0") == close(cosine(0.1, 4))


MINE = """
import lightning as L, torch
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger

class Net(BoringModel):
    def __init__(self, optimizer):
        super().__init__()
        self.optimizer = optimizer

    def configure_optimizers(self):
        return self.optimizer.init(self)

def make_trainer(callbacks):
    return L.Trainer(max_steps=4, devices=1, log_every_n_steps=1, logger=CSVLogger(".", "logs"), callbacks=callbacks)
"""


def test_each_listed_warning_is_one_that_the_source_gives():
    nodes = (node for path in ROOT.glob("lightning_sched/**/*.py") for node in ast.walk(ast.parse(path.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    page = (ROOT / "docs" / "warnings.md").read_text()
    cells = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    quoted = re.findall(r"`(.*?)`", " ".join(cells))
    assert len(cells) == page.count("\n| ") - page.count("\n| The warning says") > 0
    assert [words for words in quoted if words not in texts] == []


@pytest.mark.parametrize("name", sorted(set(ls.__all__) - {"Duration"}))  # which is only a type
def test_a_public_name_is_in_the_reference_with_its_arguments_and_an_example(name):
    assert f":: {name}\n" in (ROOT / "docs" / "reference.rst").read_text()
    item = getattr(ls, name)
    assert ">>>" in item.__doc__
    if name not in ("ConfigError", "LearningRate", "Phase", "ScheduleWarning"):  # we construct these
        arguments = inspect.signature(item).parameters
        assert [each for each in arguments if f" {each}: " not in item.__doc__] == []


def test_the_example_of_duration():
    """A type alias has no `__doc__`, so pytest does not find this example."""
    source = (ROOT / "lightning_sched" / "schedules" / "durations.py").read_text()
    docstring = source.partition("\nDuration = ")[2].split('"""')[1]
    example = doctest.DocTestParser().get_doctest(docstring, {}, "Duration", None, 0)
    assert tuple(doctest.DocTestRunner().run(example)) == (0, 2)


COMMANDS = [
    line
    for page in PAGES
    for block in blocks(page, "sh")
    for line in block.splitlines()
    if line.startswith("lightning-sched")
]


@pytest.mark.parametrize("line", COMMANDS)
def test_commands_run_without_a_warning(line):
    arguments = shlex.split(line)[1:]
    # A budget in time would let one pause of the machine use up the cooldown.
    length = "budget=200samples" if "budget=" in line else "trainer.max_steps=20"
    smaller = [*TINY.split(), length] if arguments[0] == "train" else []
    result = command("", *arguments, *smaller)
    assert result.stdout
    assert "warning:" not in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", page.read_text()):
        path = page.parent / target
        assert path.exists(), target
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower(), anchor
