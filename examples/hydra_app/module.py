import lightning as L
import torch


class Line(L.LightningModule):
    """Takes its optimizer and its scheduler as functions, as the template's module does."""

    def __init__(self, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Linear(8, 1))

    def on_save_checkpoint(self, checkpoint):
        checkpoint.pop("hyper_parameters", None)  # Lightning loads no functions, and the config has them

    def training_step(self, x):
        return (self.net(x) - 2 * x).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(160, 1), batch_size=16)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        if self.hparams.scheduler is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": self.hparams.scheduler(optimizer=optimizer)}
