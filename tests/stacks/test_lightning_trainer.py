"""Lightning's real Trainer through resizes and losses, against a plain loop in one process."""

import csv
import importlib
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from upsets import LONG, Upsets, assert_same_weights, refusals, whole_weights

import raymesh
import raymesh.lightning

ROWS, BATCH, STEPS_IN_EPOCH = 45, 7, 6
QUIET = {"enable_progress_bar": False, "enable_model_summary": False}
BARE = QUIET | {"logger": False, "enable_checkpointing": False}


def table(rows=ROWS, seed=0):
    features = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(features, features[:, :1].sin())


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 1))


def optimizer_for(net, steps):
    optimizer = torch.optim.Adam(net.parameters(), 0.02, eps=1e-4)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def plain_loop(steps, total=None):
    """Returns the weights and each step's loss."""
    net, data, batches, losses = network(), table(), raymesh.Batches(ROWS, BATCH), []
    optimizer, schedule = optimizer_for(net, total or steps)
    for step in range(steps):
        features, targets = data[batches[step]]
        loss = mse_loss(net(features), targets)
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return net.state_dict(), losses


class Regression:
    """It is joined with either package's `LightningModule`."""

    def __init__(self, upsets):
        super().__init__()
        self.net, self.upsets = network(), upsets

    def training_step(self, batch, _index):
        self.upsets(self.global_step)
        self.upsets.note("sizes", self.trainer.world_size, len(batch[0]))
        loss = mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=False)
        terms = {"on_step": False, "on_epoch": True}
        self.log("step_number", float(self.global_step), sync_dist=True, **terms)
        return loss

    def validation_step(self, batch, _index):
        self.log("val_loss", mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer, schedule = optimizer_for(self.net, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Module(Regression, pl.LightningModule):
    pass


def trainer_of(**options):
    return raymesh.lightning.Trainer(global_batch_size=BATCH, commit_every=4, **options)


def test_weights_logs_validations_and_saves_are_an_undisturbed_runs(mesh, tmp_path):
    class Counting(Module):
        """It keeps a count in a buffer, and another in its own part of a checkpoint."""

        def __init__(self, upsets):
            super().__init__(upsets)
            self.register_buffer("epochs_begun", torch.zeros(()))
            self.validated = []

        def prepare_data(self):
            self.upsets.note("prepared", raymesh.context().rank)

        def on_train_epoch_start(self):
            self.epochs_begun += 1

        def on_validation_end(self):
            self.validated.append(self.global_step)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["validated"] = list(self.validated)

        def on_load_checkpoint(self, checkpoint):
            self.validated = checkpoint["validated"]

    class Watching(pl.Callback):
        def on_exception(self, _trainer, module, exception):
            module.upsets.note("exceptions", type(exception).__name__)

    def train(upsets):
        loggers = [
            pl.loggers.CSVLogger(tmp_path, name="csv"),
            pl.loggers.TensorBoardLogger(tmp_path, name="board"),
            pl.loggers.MLFlowLogger(tracking_uri=f"file://{tmp_path}/mlflow"),
            pl.loggers.WandbLogger(save_dir=tmp_path, offline=True),
        ]
        saving = pl.callbacks.ModelCheckpoint(every_n_train_steps=10, save_top_k=-1)
        trainer = trainer_of(
            max_epochs=5,
            devices=8,
            logger=loggers,
            callbacks=[saving, Watching()],
            log_every_n_steps=1,
            val_check_interval=0.5,
        )
        module = Counting(upsets)
        loader = DataLoader(table(), batch_size=2, shuffle=True, num_workers=1)
        trainer.fit(module, loader, DataLoader(table(5, seed=1), batch_size=2))
        last = trainer.callback_metrics["val_loss"].item()
        return module.net.state_dict(), module.epochs_begun, module.validated, last

    upsets = Upsets(tmp_path, shrink=3, grow=9, kill_first=17, crash=26)
    weights, epochs_begun, validated, last_loss = upsets.run(mesh, train)
    expected, _ = plain_loop(30)
    assert_same_weights(weights, expected)
    assert {size for size, _ in upsets.noted("sizes")} == {1, 2, 3}
    assert max(rows for _, rows in upsets.noted("sizes")) == 2
    assert epochs_begun == 5 and validated == list(range(0, 31, 3))
    net, (features, targets) = network(), table(5, seed=1).tensors
    net.load_state_dict(expected)
    assert last_loss == pytest.approx(mse_loss(net(features), targets).item(), abs=1e-5)
    assert {name for (name,) in upsets.noted("exceptions")} == {"ValueError"}
    assert {rank for (rank,) in upsets.noted("prepared")} == {0}

    (folder,) = (tmp_path / "csv").iterdir()
    saves = sorted(path.name for path in (folder / "checkpoints").iterdir())
    assert saves == ["epoch=1-step=10.ckpt", "epoch=3-step=20.ckpt", "epoch=4-step=30.ckpt"]
    with open(folder / "metrics.csv") as file:
        lines = list(csv.DictReader(file))
    assert {int(line["step"]) for line in lines if line["loss"]} == set(range(30))
    means = {
        int(line["epoch"]): float(line["step_number"]) for line in lines if line["step_number"]
    }
    batches = raymesh.Batches(ROWS, BATCH)
    sums = [step * len(batches[step]) / ROWS for step in range(30)]
    assert means == pytest.approx({n: sum(sums[6 * n : 6 * n + 6]) for n in range(5)}, abs=1e-3)
    (board,) = (tmp_path / "board").iterdir()
    assert {each.step for each in EventAccumulator(str(board)).Reload().Scalars("loss")} == {
        *range(30)
    }
    (run,) = (tmp_path / "mlflow").glob("*/*/metrics")
    assert "status: 3" in (run.parent / "meta.yaml").read_text()  # Finished.
    assert (
        len({each.name.split("-")[-1] for each in (tmp_path / "wandb").glob("offline-run-*")}) == 1
    )


def test_fsdp2_and_early_stopping_in_the_lightning_package(mesh, tmp_path):
    def train(upsets):
        lightning = importlib.import_module("lightning.pytorch")

        class Sharded(Regression, lightning.LightningModule):
            def configure_model(self):
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

            def validation_step(self, _batch, _index):
                self.log("val_loss", abs(self.global_step - 6.0))

        class Data(lightning.LightningDataModule):
            def train_dataloader(self):
                return DataLoader(table(), batch_size=1, shuffle=True)

            def val_dataloader(self):
                return DataLoader(table(2))

        trainer = trainer_of(
            max_steps=60,
            strategy=lightning.strategies.ModelParallelStrategy(),
            callbacks=[lightning.callbacks.EarlyStopping("val_loss", patience=2)],
            **BARE,
        )
        module = Sharded(upsets)
        trainer.fit(module, Data())
        return trainer.global_step, whole_weights(module.net)

    upsets = Upsets(tmp_path, shrink=2, kill_last=14)
    steps, weights = upsets.run(mesh, train)
    assert steps == 18
    assert_same_weights(weights, plain_loop(18, total=60)[0])
    again = mesh.run(train, scale=1, args=(upsets,), checkpoint_dir=str(tmp_path / "commits"))
    steps, weights_again = again.result(LONG)[0]
    assert steps == 18
    assert_same_weights(weights_again, weights, 0)


def test_mixed_precision_limits_and_lightnings_own_checkpoint(mesh, tmp_path):
    """With a gradient scaler, which Lightning itself uses only on a GPU."""

    def train(upsets, start=None):
        importlib.import_module("lightning")  # Only the module tells which package is meant.
        scaler = torch.amp.GradScaler("cpu", growth_interval=3, init_scale=4)
        precision = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        saving = pl.callbacks.ModelCheckpoint(upsets.folder, every_n_train_steps=7, save_top_k=-1)
        trainer = trainer_of(
            max_epochs=3,
            accumulate_grad_batches=2,
            limit_train_batches=8,
            plugins=[precision],
            callbacks=[saving],
            logger=False,
            **QUIET,
        )
        module = Module(upsets)
        trainer.fit(module, DataLoader(table(), batch_size=3, shuffle=True), ckpt_path=start)
        return module.net.state_dict(), trainer.global_step, scaler.get_scale()

    def run(name, *args, **events):
        (tmp_path / name).mkdir()
        return mesh.run(train, scale=1, args=(Upsets(tmp_path / name, **events), *args))

    calm, killed = run("calm"), run("killed", kill_first=10)
    weights, *counts = calm.result(LONG)[0]
    assert counts == [12, 64]
    for other in (killed, run("resumed", tmp_path / "calm/epoch=1-step=7.ckpt")):
        others_weights, *others_counts = other.result(LONG)[0]
        assert others_counts == counts
        assert_same_weights(others_weights, weights, 0)


def test_what_cannot_be_elastic_is_refused_with_the_way_out(mesh, tmp_path):
    def fit(loader=None, automatic=True, **options):
        importlib.import_module("lightning")  # Only the module tells which package is meant.
        module = Module(Upsets(tmp_path))
        module.automatic_optimization = automatic
        loader = DataLoader(table()) if loader is None else loader
        trainer_of(max_steps=1, **BARE | options).fit(module, loader)

    def old_version():
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(pl.Trainer, "_fit_impl")
            fit()

    cases = {
        "needs a member with a GPU": lambda: fit(accelerator="gpu"),
        "instead of 'ddp_spawn'": lambda: fit(strategy="ddp_spawn"),
        "SingleDeviceStrategy": lambda: fit(strategy=pl.strategies.SingleDeviceStrategy()),
        "tensor_parallel_size=1": lambda: fit(strategy=pl.strategies.ModelParallelStrategy(1, 2)),
        "manual optimization": lambda: fit(automatic=False),
        "no position": lambda: fit(DataLoader(torch.utils.data.ChainDataset([]))),
        "one DataLoader, not a dict": lambda: fit({"first": DataLoader(table())}),
        "WeightedRandomSampler": lambda: fit(
            DataLoader(table(), sampler=WeightedRandomSampler([1], 9))
        ),
        "needs Lightning 2.6": old_version,
        "called twice": lambda: (fit(), fit()),
        "would be skipped or repeated": lambda: fit(DataLoader(table(44))),
    }
    for cause, message in refusals(mesh, cases).items():
        assert cause in message


def stored_training(upsets):
    module = Module(upsets)
    trainer_of(max_steps=12, **BARE).fit(module, DataLoader(table(), batch_size=8, shuffle=True))
    return module.net.state_dict()


def test_a_stored_checkpoint_goes_on(mesh, tmp_path):
    stored, upsets = Path(__file__).parents[1] / "stored/lightning-1", Upsets(tmp_path)
    running = mesh.run(stored_training, scale=1, args=(upsets,), resume_from=stored)
    assert_same_weights(running.result(LONG)[0], plain_loop(12)[0])
    assert len(upsets.noted("sizes")) == 4


def test_validate_gives_every_rank_the_loss_of_all_rows(mesh, tmp_path):
    def validate():
        return trainer_of(**BARE).validate(Module(Upsets(tmp_path)), DataLoader(table(5)))

    features, targets = table(5).tensors
    expected = [{"val_loss": pytest.approx(mse_loss(network()(features), targets).item())}]
    assert mesh.run(validate, scale=2).result(LONG) == [expected, expected]
