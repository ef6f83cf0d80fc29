"""Hugging Face's real Trainer through resizes and losses, against a plain loop in one process."""

import os
from pathlib import Path

import accelerate
import datasets
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy
from upsets import LONG, Upsets, assert_same_weights, refusals, whole_weights

import raymesh
import raymesh.transformers

ROWS, BATCH, RATE = 45, 7, 0.3
CONFIG = {"vocab_size": 32, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
CONFIG |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "summary_first_dropout": 0}
CONFIG |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}


def gpt(kind=transformers.GPT2LMHeadModel, **config):
    torch.manual_seed(0)
    return kind(transformers.GPT2Config(**CONFIG | config))


def texts(rows=ROWS, seed=0):
    """Of different lengths, so that a mean over rows isn't the mean over tokens."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 12, (rows,), generator=generator).tolist()
    return [
        {"input_ids": torch.randint(2, 32, (n,), generator=generator).tolist()} for n in lengths
    ]


def collate(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": ids.ne(0),
        "labels": ids.masked_fill(ids == 0, -100),
    }


def arguments(folder, kind=transformers.TrainingArguments, **options):
    defaults = {"per_device_train_batch_size": 2, "learning_rate": RATE, "optim": "sgd", "seed": 5}
    defaults |= {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    return kind(str(Path(folder) / "output"), **defaults | options)


def stock_loss(model, batch):
    """For GPT-2, Trainer counts each row's first label too."""
    return model(**batch, num_items_in_batch=batch["labels"].ne(-100).sum()).loss


def plain_loop(model, steps, total=None, loss_of=stock_loss, optimizer=None):
    """Returns the weights and each step's loss."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), RATE)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, total or steps)
    data, batches, losses = texts(), raymesh.Batches(ROWS, BATCH, seed=5), []
    for step in range(steps):
        batch = collate([data[row] for row in batches[step]])
        loss = loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model.state_dict(), losses


class Upsetting(transformers.TrainerCallback):
    def __init__(self, upsets):
        self.upsets = upsets

    def on_step_begin(self, args, state, control, **_):
        self.upsets(state.global_step)
        self.upsets.note("sizes", args.world_size)

    def on_save(self, args, state, control, **_):
        self.upsets.note("saves", state.global_step)


def elastic(trainer, upsets):
    trainer.add_callback(Upsetting(upsets))
    return raymesh.transformers.prepare(trainer, global_batch_size=BATCH, commit_every=4)


def test_weights_logs_evaluations_and_saves_are_an_undisturbed_runs(mesh, tmp_path):
    def adam(model):
        return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)

    def train(upsets):
        raymesh.context().init_process_group()
        os.environ.update(MLFLOW_TRACKING_URI=f"file://{tmp_path}/mlflow", WANDB_DIR=str(tmp_path))
        args = arguments(
            tmp_path,
            num_train_epochs=5,
            gradient_accumulation_steps=3,
            logging_steps=3,
            eval_on_start=True,
            eval_strategy="steps",
            eval_steps=4,
            per_device_eval_batch_size=2,
            save_strategy="steps",
            save_steps=10,
            report_to=["tensorboard", "mlflow", "wandb"],
            dataloader_num_workers=1,
        )
        model = gpt()
        trainer = transformers.Trainer(
            model, args, collate, texts(), texts(10, seed=1), optimizers=(adam(model), None)
        )
        output = elastic(trainer, upsets).train()
        assert args.gradient_accumulation_steps == 3 and args.average_tokens_across_devices
        return model.state_dict(), trainer.state.log_history, output.training_loss

    upsets = Upsets(tmp_path, shrink=3, grow=9, kill_first=17, crash=26)
    weights, history, mean_loss = upsets.run(mesh, train)
    model = gpt()
    expected, losses = plain_loop(model, 30, optimizer=adam(model))
    assert_same_weights(weights, expected)
    assert {size for (size,) in upsets.noted("sizes")} == {1, 2, 3}
    logged = {line["step"]: line["loss"] for line in history if "loss" in line}
    means = {step: sum(losses[step - 3 : step]) / 3 for step in range(3, 31, 3)}
    assert logged == pytest.approx(means, abs=1e-4)
    assert mean_loss == pytest.approx(sum(losses) / 30, abs=1e-4)
    assert [line["step"] for line in history if "eval_loss" in line] == [*range(0, 30, 4), 30]
    assert {step for (step,) in upsets.noted("saves")} == {10, 20, 30}

    (board,) = (tmp_path / "output/runs").iterdir()
    assert {each.step for each in EventAccumulator(str(board)).Reload().Scalars("train/loss")} == {
        *means
    }
    (run,) = (tmp_path / "mlflow").glob("*/*/metrics")
    assert {int(line.split()[2]) for line in (run / "loss").read_text().splitlines()} == {*means}
    assert "status: 3" in (run.parent / "meta.yaml").read_text()  # Finished.
    assert (
        len({each.name.split("-")[-1] for each in (tmp_path / "wandb").glob("offline-run-*")}) == 1
    )

    saved = raymesh.load(tmp_path / "commits")
    assert_same_weights(saved["model"], expected)


def test_a_loss_of_the_users_own_and_early_stopping(mesh, tmp_path):
    """The model accepts `num_items_in_batch`, and the loss ignores it. Some passes have no row."""

    def loss_of(model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())

    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss_of(model, inputs)

        def evaluate(self, **_):
            metrics = {"eval_loss": abs(self.state.global_step - 6)}
            self.control = self.callback_handler.on_evaluate(
                self.args, self.state, self.control, metrics
            )
            return metrics

    def train(upsets):
        raymesh.context().init_process_group()
        args = arguments(
            tmp_path,
            per_device_train_batch_size=1,
            max_steps=60,
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=1,
            load_best_model_at_end=True,
        )
        stopping = transformers.EarlyStoppingCallback(early_stopping_patience=2)
        trainer = OwnLoss(gpt(), args, collate, texts(), texts(2), callbacks=[stopping])
        return elastic(trainer, upsets).train().global_step, trainer.model.state_dict()

    upsets = Upsets(tmp_path, kill_last=2, crash=14)
    steps, weights = upsets.run(mesh, train)
    assert steps == 18
    assert_same_weights(weights, plain_loop(gpt(), 6, total=60, loss_of=loss_of)[0])
    again = mesh.run(train, scale=1, args=(upsets,), checkpoint_dir=str(tmp_path / "commits"))
    steps, weights_again = again.result(LONG)[0]
    assert steps == 18
    assert_same_weights(weights_again, weights)


def test_fsdp2(mesh, tmp_path):
    def train(upsets):
        raymesh.context().init_process_group()
        wrapping = {
            "transformer_layer_cls_to_wrap": ["GPT2Block"],
            "cpu_ram_efficient_loading": False,
        }
        args = arguments(tmp_path, max_steps=12, fsdp=True, fsdp_config=wrapping)
        model = gpt()
        optimizer = torch.optim.SGD, {"lr": RATE, "momentum": 0.5}
        trainer = transformers.Trainer(
            model, args, collate, texts(), optimizer_cls_and_kwargs=optimizer
        )
        # accelerate shards only on accelerators, although FSDP2 runs on the CPU too.
        state = trainer.accelerator.state
        state.distributed_type = accelerate.DistributedType.FSDP
        state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(**args.fsdp_plugin_args)
        trainer.is_fsdp_enabled = True
        elastic(trainer, upsets).train()
        assert isinstance(trainer.model, torch.distributed.fsdp.FSDPModule)
        return whole_weights(trainer.model)

    weights = Upsets(tmp_path, shrink=2, kill_first=9).run(mesh, train)
    model = gpt()
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.5)
    assert_same_weights(weights, plain_loop(model, 12, optimizer=optimizer)[0])


def test_sft_trainer_in_mixed_precision(mesh, tmp_path, model_folder):
    def train(upsets):
        import trl

        raymesh.context().init_process_group()
        args = arguments(
            tmp_path, trl.SFTConfig, max_steps=9, bf16=True, use_cpu=True, logging_steps=1
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
        data = datasets.Dataset.from_list(texts())
        model = gpt(vocab_size=len(tokenizer))
        trainer = trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer)
        elastic(trainer, upsets).train()
        return model.state_dict(), trainer.state.log_history[-2]["num_tokens"]

    weights, tokens = Upsets(tmp_path, kill_first=6).run(mesh, train)
    start = gpt(vocab_size=50257).state_dict()
    expected, _ = plain_loop(gpt(vocab_size=50257), 9)
    error = sum((weights[name] - expected[name]).square().sum() for name in start)
    change = sum((start[name] - expected[name]).square().sum() for name in start)
    assert 0 < (error / change).sqrt() < 0.05
    batches, data = raymesh.Batches(ROWS, BATCH, seed=5), texts()
    assert tokens == sum(len(data[row]["input_ids"]) for step in range(9) for row in batches[step])


def test_dropout_repeats_and_the_trainers_own_checkpoint_is_a_start(mesh, tmp_path):
    def train(upsets, folder=None):
        raymesh.context().init_process_group()
        args = arguments(upsets.folder, max_steps=10, save_strategy="steps", save_steps=7)
        trainer = transformers.Trainer(gpt(resid_pdrop=0.3), args, collate, texts())
        elastic(trainer, upsets).train(resume_from_checkpoint=folder)
        return trainer.model.state_dict()

    def run(name, *args, **events):
        (tmp_path / name).mkdir()
        return mesh.run(train, scale=1, args=(Upsets(tmp_path / name, **events), *args))

    calm, killed = run("calm"), run("killed", kill_first=5)
    assert_same_weights(killed.result(LONG)[0], calm.result(LONG)[0], 0)
    resumed = run("resumed", str(tmp_path / "calm/output/checkpoint-7"))
    assert_same_weights(resumed.result(LONG)[0], calm.result(LONG)[0], 0)


def test_what_cannot_be_elastic_is_refused_with_the_way_out(mesh, tmp_path):
    def trainer(data=None, batch=BATCH, **options):
        args = arguments(tmp_path, max_steps=1, **options)
        made = transformers.Trainer(gpt(), args, collate, data or texts())
        return raymesh.transformers.prepare(made, global_batch_size=batch)

    def begin():
        raymesh.context().init_process_group()
        raymesh.transformers.prepare(gpt(), global_batch_size=BATCH)

    def old_version():
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(transformers.Trainer, "_run_epoch")
            trainer()

    def own_backward():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(transformers.Trainer, "training_step", lambda *_: torch.zeros(()))
            trainer().train()

    def twice():
        trainer().train()
        trainer().train()

    def others_commit():
        raymesh.context().commit({"step": 1})
        trainer().train()

    cases = {
        "init_process_group": trainer,
        "takes a transformers.Trainer": begin,
        "global_batch_size is a whole number": lambda: trainer(batch=0),
        "more rows than the 45": lambda: trainer(batch=46).train(),
        "no position": lambda: trainer(
            datasets.Dataset.from_list(texts()).to_iterable_dataset()
        ).train(),
        "LengthGroupedSampler": lambda: trainer(train_sampling_strategy="group_by_length").train(),
        "auto_find_batch_size": lambda: trainer(auto_find_batch_size=True),
        "needs transformers 5.27": old_version,
        "instead of loss.backward()": own_backward,
        "called twice": twice,
        "would be skipped or repeated": lambda: trainer(batch=5).train(),
        "wasn't made by trainer.train": others_commit,
    }
    for cause, message in refusals(mesh, cases).items():
        assert cause in message


def test_accelerate_knows_a_survivors_new_rank(mesh, tmp_path):
    def train(upsets):
        raymesh.context().init_process_group()
        accelerator = accelerate.Accelerator()
        loader = accelerator.prepare(torch.utils.data.DataLoader(range(8), batch_size=2))
        upsets(0)
        accelerator.wait_for_everyone()
        return accelerator.is_main_process, torch.cat(list(loader)).tolist()

    running = mesh.run(train, scale=2, args=(Upsets(tmp_path, kill_first=0),))
    assert running.result(LONG) == [(True, [0, 1, 4, 5]), (False, [2, 3, 6, 7])]


def stored_training(folder, upsets):
    raymesh.context().init_process_group()
    trainer = transformers.Trainer(gpt(), arguments(folder, max_steps=12), collate, texts())
    elastic(trainer, upsets).train()
    return trainer.model.state_dict()


def test_a_stored_checkpoint_goes_on(mesh, tmp_path):
    stored, upsets = Path(__file__).parents[1] / "stored/trainer-1", Upsets(tmp_path)
    running = mesh.run(stored_training, scale=1, args=(tmp_path, upsets), resume_from=stored)
    assert_same_weights(running.result(LONG)[0], plain_loop(gpt(), 12)[0])
    assert len(upsets.noted("sizes")) == 4


def test_a_classifier_and_its_evaluation_do_not_depend_on_the_size(mesh, tmp_path):
    """This model takes any keyword, and so the stock trainer multiplies its loss by the size."""

    def train():
        raymesh.context().init_process_group()
        data = [
            {"input_ids": row["input_ids"][:3], "labels": n % 2} for n, row in enumerate(texts())
        ]
        model = gpt(transformers.GPT2ForSequenceClassification)
        args = arguments(tmp_path, max_steps=8, per_device_eval_batch_size=5)
        trainer = transformers.Trainer(model, args, train_dataset=data, eval_dataset=data)
        raymesh.transformers.prepare(trainer, global_batch_size=BATCH).train()
        return model.state_dict(), trainer.evaluate()["eval_loss"]

    runs = [mesh.run(train, scale=size) for size in (1, 2)]
    assert_same_weights(*(running.result(LONG)[0] for running in runs))
