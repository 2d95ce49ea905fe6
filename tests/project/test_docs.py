import re
import shlex

import lightning as L
import pytest
import torch
from torch import nn

from harness import COMMAND, ROOT, TINY, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
        return self(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_snippets_run(page, own_configs):
    names = {"model": Model(), "loader": torch.utils.data.DataLoader(torch.ones(8, 2)), "__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(block, names)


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
    length = "budget=3s" if "budget=" in line else "trainer.max_steps=20"
    smaller = [*TINY.split(), length] if arguments[0] == "train" else []
    result = run(*COMMAND, *arguments, *smaller)
    assert result.stdout
    assert "warning:" not in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", page.read_text()):
        path = page.parent / target
        assert path.exists(), target
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower(), anchor
