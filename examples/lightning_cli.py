"""LightningCLI, with the schedule in its YAML file and its flags. Needs jsonargparse[signatures].

python examples/lightning_cli.py fit --config examples/lightning_cli.yaml --trainer.callbacks.schedule.num_iters=20%
"""

from lightning.pytorch.cli import LightningCLI
from plain_trainer import Regression

if __name__ == "__main__":
    LightningCLI(Regression)
