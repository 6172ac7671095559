"""The weights measured are the weights asked for."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lm import FSDP2Strategy, InstructionTuningModule, RunFolder, UserError
from lightning_lm.callbacks import EMA, Checkpointer
from lightning_lm.cli.main import COMMANDS
from lightning_lm.models.identity import model_revision, what_differs
from lightning_lm.runs.checkpoints.files import read_checkpoint
from lightning_lm.runs.checkpoints.record import evaluation_weights
from lightning_lm.workflows.distance_head.store import Store
from lightning_lm.workflows.masked_diffusion.images.vq_models import load_vq
from tests import running
from tests.contracts.discovery import WORKFLOWS, instance, tiny_config
from tests.foreign import ForeignModule, loader
from tests.running import command, fit, refusal


def loss_of(trainer, module, data=None, ckpt_path=None):
    data = loader(seed=1) if data is None else data
    return trainer.validate(module, data, ckpt_path=ckpt_path, verbose=False)[0]["val/loss"]


def weights_only_saver():
    return ModelCheckpoint("saved", "{step}", monitor="val/loss", save_top_k=-1, save_weights_only=True)


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_a_weights_only_checkpoint_keeps_the_average_that_chose_it(workflow, tiny, capsys):
    config, saver = tiny_config(workflow, tiny), weights_only_saver()
    module, data = instance(config["model"]), instance(config["data"])
    trainer = running.trainer(max_steps=4, val_check_interval=2, num_sanity_val_steps=0, callbacks=[EMA(), saver])
    trainer.fit(module, data)
    (first, score), (last, _) = saver.best_k_models.items()
    expected = pytest.approx(float(score), rel=1e-6)

    torch.testing.assert_close(module.from_run(last, ema=False).state_dict(), module.state_dict(), rtol=0, atol=0)
    assert f"training weights of {last}" in capsys.readouterr().err
    assert loss_of(trainer, module, data, first) == expected
    assert f"EMA weights of {first}" in capsys.readouterr().out
    assert loss_of(running.trainer(), instance(config["model"]), data, first) == expected
    assert f"EMA weights of {first}" in capsys.readouterr().out
    loaded = type(module).load_from_checkpoint(first, weights_only=True)
    assert "EMA weights" in capsys.readouterr().out
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(module.from_run(first).state_dict(), module.state_dict(), rtol=0, atol=0)


def test_a_foreign_weights_only_checkpoint_loads_as_it_was_validated():
    saver = weights_only_saver()
    trainer = running.trainer(max_epochs=3, callbacks=[EMA(0.9), saver])
    trainer.fit(ForeignModule(), loader(), loader(seed=1))
    assert len(saver.best_k_models) == 3
    for path, score in saver.best_k_models.items():
        assert loss_of(trainer, ForeignModule(), ckpt_path=path) == score
        assert loss_of(running.trainer(), ForeignModule(), ckpt_path=path) == score
        assert loss_of(running.trainer(), ForeignModule.load_from_checkpoint(path, weights_only=True)) == score


def test_a_sharded_weights_only_checkpoint_keeps_both_weights():
    def train():
        saver = weights_only_saver()
        trainer = running.trainer(max_epochs=1, devices=2, strategy=FSDP2Strategy(), callbacks=[EMA(0.9), saver])
        trainer.fit(ForeignModule(), loader(), loader(seed=1))
        trainer.save_checkpoint("full.ckpt", weights_only=False)

    running.on_ranks(train)
    short, full = read_checkpoint(next(Path("saved").iterdir())), read_checkpoint("full.ckpt")
    for ema in (True, False):
        torch.testing.assert_close(evaluation_weights(short, ema), evaluation_weights(full, ema), rtol=0, atol=0)


def test_an_average_is_applied_to_its_own_weights_alone(capsys):
    module, ema, plain = ForeignModule(), EMA(0.9), running.trainer()
    untrained = loss_of(plain, module)
    plain.save_checkpoint("untrained.ckpt", weights_only=True)
    trainer = running.trainer(max_epochs=2, callbacks=[ema])
    trainer.fit(module, loader(), loader(seed=1))
    averaged = loss_of(trainer, module)
    assert len({untrained, averaged, loss_of(plain, module)}) == 3
    assert capsys.readouterr().out.count("Using the EMA weights") == 1

    assert loss_of(trainer, ForeignModule()) == untrained
    assert "as they are" in capsys.readouterr().out
    assert loss_of(trainer, module) == averaged
    module.load_state_dict(ForeignModule().state_dict())
    assert loss_of(trainer, module) == untrained
    with pytest.raises(UserError, match="average of other weights"), ema.averaged(module):
        module.model.save_pretrained("stale")
    assert loss_of(trainer, module, ckpt_path="untrained.ckpt") == untrained
    assert "training weights of untrained.ckpt" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_an_average_still_belongs_to_weights_that_were_cast(dtype):
    module, ema = ForeignModule(), EMA(0.9)
    running.trainer(max_epochs=2, callbacks=[ema]).fit(module, loader())
    with ema.averaged(module):
        average = {name: weights.to(dtype, copy=True) for name, weights in module.state_dict().items()}
    with ema.averaged(module.to(dtype)):
        torch.testing.assert_close(module.state_dict(), average, rtol=0, atol=0)


def test_a_foreign_checkpoint_is_measured_on_its_average_without_the_ema_callback(capsys):
    module, trainer = ForeignModule(), running.trainer(max_epochs=2, callbacks=[EMA(0.9), Checkpointer()])
    trainer.fit(module, loader(), loader(seed=1))
    averaged = loss_of(trainer, module)
    capsys.readouterr()
    assert loss_of(running.trainer(callbacks=[Checkpointer()]), ForeignModule(), ckpt_path="last") == averaged
    assert "EMA weights of" in capsys.readouterr().out


def test_best_and_last_are_found_by_any_trainer():
    def new_trainer(folder="run", epochs=4):
        return running.trainer(max_epochs=epochs, default_root_dir=folder, callbacks=[Checkpointer(monitor="val/loss")])

    trainer = new_trainer()
    trainer.fit(ForeignModule(), loader(), loader(seed=1), ckpt_path="last")
    last = float(trainer.callback_metrics["val/loss"])
    best = loss_of(running.trainer(), ForeignModule(), ckpt_path=trainer.checkpoint_callback.best_model_path)
    assert best < last
    for name, expected in (("best", best), ("last", last)):
        assert loss_of(trainer, ForeignModule(), ckpt_path=name) == expected
        assert loss_of(new_trainer(), ForeignModule(), ckpt_path=name) == expected
        with pytest.raises(UserError, match="no complete checkpoint"):
            loss_of(new_trainer("empty"), ForeignModule(), ckpt_path=name)
    longer = new_trainer(epochs=5)
    longer.fit(ForeignModule(), loader(), loader(seed=1), ckpt_path="last")
    assert Path(longer.ckpt_path).name == "step-000008.ckpt" and longer.global_step == 10


# The workflow and the arguments of each command that loads a run.
LOADING_COMMANDS = {
    "generate": ("memorization", ["--length=2"]),
    "export": ("memorization", ["--to=exported"]),
    "mmlu": ("instruction_tuning", ["--data={tiny.mmlu}", "--shots=0"]),
    "score": ("distance_head", ["text.txt"]),
    "calibrate": ("distance_head", ["--data=judged.csv", "--risk=0.6"]),
    "edit": ("editing", ["--prompt=The sky is", "--target=green"]),
    "evaluate": ("memorization", ["--tasks={tiny.questions[0]}", "--to=exported"]),
    "audit": ("memorization", ["--data=text.txt", "--prefix-length=2", "--suffix-length=2", "--to=exported"]),
}


def test_every_command_that_loads_a_run_is_listed():
    sources = {name: Path(running.main.__code__.co_filename).with_stem(file) for name, (file, _) in COMMANDS.items()}
    assert {name for name, file in sources.items() if "add_run_arguments(" in file.read_text()} == set(LOADING_COMMANDS)


@pytest.mark.parametrize("name", LOADING_COMMANDS)
def test_a_command_says_which_weights_it_took(name, tiny, capsys):
    workflow, words = LOADING_COMMANDS[name]
    config = tiny_config(workflow, tiny, max_steps=1)
    trainer = running.trainer(max_steps=1, limit_val_batches=0, callbacks=[EMA(), Checkpointer(dirpath="run")])
    trainer.fit(instance(config["model"]), instance(config["data"]))
    Path("text.txt").write_text("Some words to score.\n")
    Path("judged.csv").write_text("prompt,answer,correct\n" + "".join(f"{number},a,1\n" for number in range(8)))
    for flags, expected in (([], "Using the EMA weights"), (["--no-ema"], "Using the training weights")):
        shutil.rmtree("exported", ignore_errors=True)
        command(name, "run", *flags, *(word.format(tiny=tiny) for word in words))
        assert expected in capsys.readouterr().err


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def with_local_model(workflow, tiny):
    """The recipe with its model in the folder `base`, and the part and the argument that name it."""
    config = tiny_config(workflow, tiny, max_steps=2, num_sanity_val_steps=0)
    config["trainer"]["callbacks"] = []
    model = config["model"]["init_args"]
    if workflow in ("memorization", "masked_diffusion"):
        model.update(layers=None, width=None)
        config["data"]["init_args"].pop("vocab_size")
    if workflow == "memorization":
        model.update(heads=None, pretrained=tiny.folder(), freeze_embeddings=True)
    if workflow == "masked_diffusion":
        model.update(head_size=None, pretrained=tiny.masked_lm_folder())
    part, argument = ("model", "pretrained") if "pretrained" in model else ("data", "small_model")
    shutil.copytree(config[part]["init_args"][argument], "base")
    config[part]["init_args"][argument] = str(Path("base").resolve())
    return config, part, argument


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_a_local_model_may_move_but_not_change(workflow, tiny, capsys):
    config, part, argument = with_local_model(workflow, tiny)
    run, kind = fit(config, "run"), type(instance(config["model"]))
    shutil.move("base", "moved")
    shutil.copytree("moved", "changed")
    edit_config("changed", layer_norm_epsilon=0.5, layer_norm_eps=0.5)

    resume = ("fit", "--ckpt_path=run", "--trainer.max_steps=3")
    assert "config" in refusal(capsys, *resume, f"--{part}.{argument}=changed")
    command("validate", "--ckpt_path=run", f"--{part}.{argument}=moved", "--trainer.default_root_dir=measured")
    assert RunFolder(Path("measured")).summary()["val/loss"] == pytest.approx(run.summary()["val/loss"], rel=1e-6)
    command("export", "run", "--to=exported", f"--{argument.replace('_', '-')}=moved")
    opened = kind.from_run("run", **{argument: "moved"})
    config[part]["init_args"][argument] = "moved"
    measured = loss_of(running.trainer(), opened, instance(config["data"]))
    assert measured == pytest.approx(run.summary()["val/loss"], rel=1e-6)
    started = kind(**config["model"]["init_args"], init_from="run")
    assert loss_of(running.trainer(), started, instance(config["data"])) == pytest.approx(measured, rel=1e-6)

    command(*resume, f"--{part}.{argument}=moved")
    assert run.record()["step"] == 3
    kind.from_run("run")  # The run has noted the new folder.


def test_an_adapter_refuses_a_changed_base_and_finds_a_moved_one(tiny):
    fit(with_local_model("instruction_tuning", tiny)[0], "run")
    InstructionTuningModule.from_run("run").export("exported")
    shutil.copytree("base", "moved")
    edit_config("base", activation_function="relu")
    openings = (InstructionTuningModule.from_run, "run"), (InstructionTuningModule.from_export, "exported")
    for open_module, name in openings:
        with pytest.raises(UserError, match="differs in its config"):
            open_module(name)
        assert open_module(name, pretrained="moved").model.config.activation_function == "gelu_new"
    shutil.rmtree("base")
    with pytest.raises(UserError, match="--pretrained DIR"):
        InstructionTuningModule.from_run("run")


def test_a_store_is_not_served_for_a_changed_config(tiny):
    config = with_local_model("distance_head", tiny)[0]

    def entropies(**changes):
        data = instance({**config["data"], "init_args": config["data"]["init_args"] | changes})
        data.setup("fit")
        return data.stores["train"].read("scores", 0)["small_entropy"].copy()

    before = entropies()
    entropies(store="kept")
    edit_config("base", layer_norm_epsilon=0.5)
    assert abs(entropies() - before).max() > 0.01
    with pytest.raises(UserError, match=r"small_model \(config\)"):
        entropies(store="kept")

    saved = Store(Path("kept/train")).manifest  # 0.1.0 recorded no config.
    saved["identity"] = {name: value for name, value in saved["identity"].items() if "(config)" not in name}
    Store.write_manifest(Path("kept/train"), **saved)
    assert (entropies(store="kept") == before).all()


def test_an_identity_covers_the_config_but_not_its_layout(tiny):
    shutil.copytree(tiny.folder(), "base")
    identity = model_revision("base")
    edit_config("base", transformers_version="9.0")
    assert model_revision("base") == identity
    edit_config("base", n_head=1)
    assert what_differs(identity, model_revision("base")) == "config"
    assert what_differs(identity[:40], model_revision("base")) is None
    assert what_differs(identity[:40], model_revision(tiny.folder(seed=1))) == "weights"


def test_a_vq_model_that_changes_in_the_same_process_is_refused(tiny):
    shutil.copytree(tiny.vq, "vq")
    commit = load_vq("vq").commit
    edit_config("vq/vqvae", act_fn="relu")
    with pytest.raises(UserError, match="differs in its config"):
        load_vq("vq", commit)


def test_principal_components_leave_the_model_random(tiny, capsys):
    config = tiny_config("memorization/pca_embeddings", tiny)
    loss_of(running.trainer(), instance(config["model"]), instance(config["data"]))
    assert "random weights" in capsys.readouterr().out


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_the_logged_rate_is_the_one_that_was_set(workflow, tiny):
    config = tiny_config(workflow, tiny)
    config["model"]["init_args"].update(learning_rate=0.001, schedule="constant", warmup_steps=2)
    if workflow == "masked_diffusion":
        config["model"]["init_args"].update(mup_base_width=8)
    trainer = running.trainer(max_steps=2, limit_val_batches=0)
    trainer.fit(instance(config["model"]), instance(config["data"]))
    assert trainer.callback_metrics["train/learning_rate"] == pytest.approx(0.0005)


@pytest.mark.parametrize("workflow", ["memorization", "masked_diffusion"])
def test_training_is_compiled_whatever_ran_the_model_first(workflow, tiny, monkeypatch):
    compiled_passes = []

    def backend(graph, inputs):
        return lambda *values: compiled_passes.append(torch.is_grad_enabled()) or graph(*values)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    config = tiny_config(workflow, tiny)
    config["model"]["init_args"]["compile"] = True
    module, data = instance(config["model"]), instance(config["data"])
    with torch._dynamo.config.patch(recompile_limit=2):  # As if a callback had used the others up.
        loss_of(running.trainer(), module, data)
        module.generate("The", length=3)
        running.trainer(max_steps=1).fit(module, data)
    torch.compiler.reset()
    assert len(compiled_passes) >= 2 and all(compiled_passes)
