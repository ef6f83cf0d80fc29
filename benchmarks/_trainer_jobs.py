"""The training functions of the `trainers` benchmark. torchrun runs this file as a program."""

import os
import sys
import time
from pathlib import Path

import raymesh

MODEL = "distilbert/distilgpt2"
TURN = 50
ROWS_PER_RANK = 2


def model_and_rows(name):
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "small":
        config = transformers.GPT2Config(vocab_size=1000, n_layer=2, n_head=2, n_embd=128)
        model = transformers.GPT2LMHeadModel(config)
    else:
        model = transformers.GPT2LMHeadModel.from_pretrained(name).train()
    return model, [{"input_ids": row, "labels": row} for row in torch.randint(1000, (4000, 32))]


class Turns:
    """Call it after each step. It notes each turn's seconds, and sleeps until the next one."""

    def __init__(self, side, folder):
        self.side, self.folder, self.began = side, folder, None
        self(0)

    def __call__(self, step):
        if step % TURN:
            return
        if step and os.environ["RANK"] == "0":
            with open(self.folder / self.side, "a") as log:
                log.write(f"{time.perf_counter() - self.began}\n")
        while not (self.folder / f"{self.side}-{step // TURN}").exists():
            time.sleep(0.02)
        import torch.distributed as dist

        if dist.is_initialized():
            dist.barrier()
        self.began = time.perf_counter()


def new_trainer(model, folder, after_step, **options):
    import transformers

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= bool(after_step(state.global_step))

    model, rows = model_and_rows(model)
    options = {"per_device_train_batch_size": ROWS_PER_RANK, "save_strategy": "no"} | options
    args = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
    return transformers.Trainer(model, args, train_dataset=rows, callbacks=[AfterStep()])


def with_transformers(side, model, steps, folder):
    if side == "raymesh":
        raymesh.context().init_process_group()
    trainer = new_trainer(model, folder / "output", Turns(side, folder), max_steps=steps)
    if side == "raymesh":
        raymesh.transformers.prepare(trainer, global_batch_size=2 * ROWS_PER_RANK)
    trainer.train()


def with_lightning(side, model, steps, folder):
    import pytorch_lightning as pl
    import torch

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def on_train_batch_end(self, *_):
            turns(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)

    module = Module()
    module.model, rows = model_and_rows(model)
    options = {"max_steps": steps, "logger": False, "enable_checkpointing": False}
    options |= {"enable_progress_bar": False, "accelerator": "cpu", "strategy": "ddp"}
    if side == "raymesh":
        trainer = raymesh.lightning.Trainer(global_batch_size=2 * ROWS_PER_RANK, **options)
    else:
        trainer = pl.Trainer(devices=2, **options)
    turns = Turns(side, folder)
    trainer.fit(module, torch.utils.data.DataLoader(rows, ROWS_PER_RANK, shuffle=True))


JOBS = {"transformers": with_transformers, "lightning": with_lightning}


def until_stopped(model, folder, **options):
    """A step has six rows on two ranks or three. Rank 0 notes each step."""
    import torch
    import torch.distributed as dist

    def after_step(step):
        if dist.get_rank() == 0:
            with open(folder / "steps", "a") as log:
                log.write(f"{time.time()} {dist.get_world_size()} {step}\n")
        dist.all_reduce(stop := torch.tensor(int((folder / "stop").exists())))
        return stop.item()

    options |= {"max_steps": 1000, "per_device_train_batch_size": 6 // dist.get_world_size()}
    return new_trainer(model, folder / "output", after_step, **options)


def fit_with_raymesh(model, folder):
    from raymesh.transformers import prepare

    def train():
        raymesh.context().init_process_group()
        prepare(until_stopped(model, folder), global_batch_size=6, commit_every=5).train()

    with raymesh.start() as mesh:
        scale = raymesh.Scale(2, 3, resize_interval=1)
        mesh.run(train, scale=scale, checkpoint_dir=folder / "saved").result()


def fit_with_ray_train(model, folder):
    from ray import train
    from ray.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer
    from ray.train.torch import TorchTrainer

    def loop():
        saving = {"save_strategy": "steps", "save_steps": 5, "save_total_limit": 1}
        trainer = prepare_trainer(until_stopped(model, folder, **saving))
        trainer.add_callback(RayTrainReportCallback())
        if (checkpoint := train.get_checkpoint()) is None:
            return trainer.train()
        with checkpoint.as_directory() as saved:
            trainer.train(os.path.join(saved, RayTrainReportCallback.CHECKPOINT_NAME))

    TorchTrainer(
        loop,
        scaling_config=train.ScalingConfig(num_workers=(2, 3), elastic_resize_monitor_interval_s=1),
        run_config=train.RunConfig(
            storage_path=str(folder / "saved"),
            failure_config=train.FailureConfig(max_failures=-1),
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()


if __name__ == "__main__":
    library, model, steps, folder = sys.argv[1:]
    JOBS[library]("torchrun", model, int(steps), Path(folder))
