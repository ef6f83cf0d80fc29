"""Fine-tunes distilgpt2 with Hugging Face's Trainer, and goes on after a member is killed.

    python examples/elastic_transformers.py [MODEL]

The two marked lines of `train` are all that raymesh adds to it.
"""

import os
import signal
import sys
import tempfile
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import raymesh
import raymesh.transformers


def train(name, folder):
    raymesh.context().init_process_group()  # raymesh
    tokens = AutoTokenizer.from_pretrained(name)(topics["assignment"][:3000]).input_ids
    blocks = [tokens[start : start + 16] for start in range(0, 48 * 16, 16)]
    dataset = [{"input_ids": block, "labels": block} for block in blocks]
    args = TrainingArguments(
        folder, max_steps=12, per_device_train_batch_size=2, logging_steps=2, save_strategy="no"
    )
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(name), args, train_dataset=dataset)
    raymesh.transformers.prepare(trainer, global_batch_size=6, commit_every=4)  # raymesh
    trainer.train()
    return {line["step"]: line["loss"] for line in trainer.state.log_history if "loss" in line}


def main(name="distilbert/distilgpt2"):
    def kill_once(metrics):
        if metrics["step"] == 4:
            print("killing rank 0")
            os.kill(mesh.status().result().members[0].pid, signal.SIGKILL)

    with raymesh.start() as mesh, tempfile.TemporaryDirectory() as folder:
        running = mesh.run(train, scale=(1, 2), args=(name, folder), on_commit=kill_once)
        for step, loss in running.result()[0].items():
            print(f"step {step}: loss {loss:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
