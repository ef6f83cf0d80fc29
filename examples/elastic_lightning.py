"""Fine-tunes distilgpt2 with Lightning, and goes on after a member is killed.

    python examples/elastic_lightning.py [MODEL]

The marked line of `train` is all that raymesh changes in it.
"""

import os
import signal
import sys
import tempfile
from pydoc_data.topics import topics

import pytorch_lightning as pl
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import raymesh
from raymesh.lightning import Trainer


class LanguageModel(pl.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, tokens):
        loss = self.model(tokens, labels=tokens).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)


def train(name, folder):
    tokens = AutoTokenizer.from_pretrained(name)(topics["assignment"][:3000]).input_ids
    blocks = torch.tensor(tokens[: 48 * 16]).view(48, 16)
    loader = torch.utils.data.DataLoader(blocks, batch_size=2, shuffle=True)
    options = {"max_steps": 12, "default_root_dir": folder, "enable_checkpointing": False}
    trainer = Trainer(global_batch_size=6, commit_every=4, **options)  # raymesh
    trainer.fit(LanguageModel(name), loader)
    return trainer.global_step, trainer.callback_metrics["loss"].item()


def main(name="distilbert/distilgpt2"):
    def kill_once(metrics):
        if metrics["step"] == 4:
            print("killing rank 0")
            os.kill(mesh.status().result().members[0].pid, signal.SIGKILL)

    with raymesh.start() as mesh, tempfile.TemporaryDirectory() as folder:
        running = mesh.run(train, scale=(1, 2), args=(name, folder), on_commit=kill_once)
        print("step {}: loss {:.2f}".format(*running.result()[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
