"""Fine-tunes DistilBERT to tell Python code from prose, with layer decay, no decay on norms, and a warmup.

python examples/finetune.py             # needs transformers, and downloads the model
python examples/finetune.py --untrained # the same architecture, small and with no download
"""

import argparse
import inspect
import random
from pydoc_data.topics import topics

import lightning as L
import torch
import transformers
from torch.utils.data import DataLoader

from lightning_sched import AdamWConfig, LayerDecay, Linear, ParamGroup, ScheduleCallback, Warmup

NAME = "distilbert/distilbert-base-uncased"
GROUPS = [
    LayerDecay(0.8, layers="model.distilbert.transformer.layer.*"),
    ParamGroup(max_ndim=1, weight_decay=0.0),  # biases and norms
]


class Classifier(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        is_right = self.model(**batch).logits.argmax(-1) == batch["labels"]
        self.log("val_accuracy", is_right.float().mean(), prog_bar=True, batch_size=len(is_right))

    def configure_optimizers(self):
        return AdamWConfig(weight_decay=0.01).init(self, groups=GROUPS)


def labelled_lines():
    """Lines of Python's help texts (0) and of one of its modules (1)."""
    texts = ["\n".join(topics.values()), inspect.getsource(argparse)]
    shuffler, examples = random.Random(0), []
    for label, text in enumerate(texts):
        lines = sorted({line.strip() for line in text.splitlines() if len(line.strip()) > 30})
        examples += [(line, label) for line in shuffler.sample(lines, 400)]
    return shuffler.sample(examples, len(examples))


def as_bytes(lines, **_):
    return {"input_ids": torch.tensor([list(line.encode()[:30]) for line in lines])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--untrained", action="store_true")
    L.seed_everything(0)
    if parser.parse_args().untrained:
        config = transformers.DistilBertConfig(vocab_size=256, dim=16, hidden_dim=32, n_layers=2, n_heads=2)
        model, tokenize = transformers.DistilBertForSequenceClassification(config), as_bytes
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
        tokenize = transformers.AutoTokenizer.from_pretrained(NAME)

    def collate(examples):
        lines, labels = zip(*examples)
        return {**tokenize(list(lines), padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}

    examples = labelled_lines()
    train, validation = (DataLoader(part, 16, collate_fn=collate) for part in (examples[:640], examples[640:]))
    schedule = ScheduleCallback(Warmup(Linear(1e-4, 0.0), "10%"))
    trainer = L.Trainer(max_epochs=1, devices=1, log_every_n_steps=1, enable_checkpointing=False, callbacks=[schedule])
    trainer.fit(Classifier(model), train, validation)
