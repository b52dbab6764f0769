"""This is a typical Lightning script. It resumes from its last checkpoint."""

import argparse
import os
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--pause", type=float, default=0)
parser.add_argument("--gpu", action="store_true")
options = parser.parse_args()
width = options.width


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, 10))

    def on_train_start(self):
        print("resuming from", self.global_step)

    def training_step(self, batch, index):
        print("at step", self.global_step)
        time.sleep(options.pause * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def train_dataloader(self):
        return DataLoader(data, width, sampler=DistributedSampler(data, shuffle=False))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.manual_seed(0)
# All batches are equal, because Lightning resumes at another place in the data.
inputs, labels = torch.randn(2 * width, width), torch.randint(10, (2 * width,))
data = TensorDataset(inputs.repeat(10, 1), labels.repeat(10))
trainer = lightning.Trainer(
    accelerator="gpu" if options.gpu else "cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_steps=options.steps,
    log_every_n_steps=2,
    logger=TensorBoardLogger("saved"),
    callbacks=[ModelCheckpoint("saved", save_last=True, save_on_train_epoch_end=True)],
    enable_progress_bar=False,
)
trainer.fit(Classifier(), ckpt_path="last")
if trainer.is_global_zero:
    torch.save(trainer.lightning_module.state_dict(), "saved/final.pt")
