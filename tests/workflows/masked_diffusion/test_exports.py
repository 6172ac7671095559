"""An export opens again and samples as its run does, and what release 0.1.0 stored still opens."""

import shutil
from pathlib import Path

import pytest
import torch

from lightning_lm import MaskedDiffusionDataModule, MaskedDiffusionModule, MemorizationModule, RunFolder
from lightning_lm.errors import UserError
from tests.running import trainer

STORED = Path(__file__).parents[2] / "stored_runs" / "0.1.0" / "runs"


def test_an_export_keeps_the_noise_sampler_window_and_prompts_of_its_run():
    Path("pairs.csv").write_text("prompt,completion\n" + "".join(f"q{n},a{n * n}\n" for n in range(20)))
    data = MaskedDiffusionDataModule("pairs.csv", prompt_column="prompt", tokenizer="characters", block_size=12)
    options = {"noise": "cosine", "parameterization": "d3pm", "diffusion_steps": 5, "sampler": "remasking"}
    module = MaskedDiffusionModule(
        layers=1, width=16, head_size=8, time_conditioning=True, learning_rate=0.1, **options
    )
    trainer(max_steps=3, limit_val_batches=0).fit(module, data)
    module.export("export")
    opened = MaskedDiffusionModule.from_export("export")
    assert not MemorizationModule.is_export("export")
    assert (opened.objective, opened.sampler, opened.window) == (module.objective, module.sampler, 12)
    for length in (None, 30):
        assert opened.generate("q1", 3, length) == module.generate("q1", 3, length)
    with pytest.raises(UserError, match="prompt_column"):
        opened.generate("q1", guidance=1.0)
    assert MaskedDiffusionModule.from_export("export", sampler="confidence").sampler.name == "confidence"


def test_an_export_of_text_and_images_draws_as_its_run():
    run = MaskedDiffusionModule.from_run(STORED / "masked_diffusion-digits")
    run.export("export")
    opened = MaskedDiffusionModule.from_export("export")
    assert opened.modalities == run.modalities
    for ours, theirs in zip(opened.draw(count=2, guidance=1.0), run.draw(count=2, guidance=1.0), strict=True):
        assert (ours.image.tobytes(), ours.caption) == (theirs.image.tobytes(), theirs.caption)


def test_an_export_of_the_first_release_asks_for_what_it_lacks(capsys):
    run = MaskedDiffusionModule.from_run(STORED / "masked_diffusion")
    run.export("export")
    Path("export/diffusion.json").unlink()
    opened = MaskedDiffusionModule.from_export("export", sampling_steps=4)
    assert "records no noise schedule" in capsys.readouterr().err
    assert opened.generate(length=9) == run.generate(length=9)
    with pytest.raises(UserError, match="window=BLOCK_SIZE"):
        opened.generate()
    assert MaskedDiffusionModule.from_export("export", window=run.window, sampling_steps=4).generate() == run.generate()


def test_the_first_releases_attention_dropout_is_read_as_modality_isolation():
    folder = Path(shutil.copytree(STORED / "masked_diffusion-digits", "run"))
    checkpoint = folder / "checkpoints" / "step-000004.ckpt"
    assert RunFolder(folder).config()["model"]["init_args"]["modality_isolation"] == 0.3
    module = MaskedDiffusionModule.load_from_checkpoint(checkpoint, weights_only=True)
    assert module.modalities.modality_isolation == 0.3
    changes = module.changes_since(torch.load(checkpoint, weights_only=True), resuming=True)
    assert [change for change in changes if not change.startswith("data.")] == []  # It has no data module.
    with pytest.raises(TypeError, match="attention_dropout"):
        MaskedDiffusionModule(attention_dropout=0.3)
