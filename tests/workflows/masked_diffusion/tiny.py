"""How the contract tests shrink this workflow's recipes."""

DROPOUT = "dropout"
SGD_RATE = 0.1
KEEPS_COPIES_TOGETHER = ("masked_diffusion/digits",)


def shrink(config, tiny):
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    if "pretrained" in model:
        model["pretrained"] = (
            tiny.folder(initializer_range=0.1) if model.get("diffusion_block") else tiny.masked_lm_folder()
        )
    else:
        model.update(layers=2, width=16, head_size=8, condition_width=8)
    model["sampling_steps"] = 4
    if "/" in data.get("tokenizer", ""):
        data["tokenizer"] = tiny.folder()
    if "TextImage" in config["data"]["class_path"]:
        return _shrink_images(config, tiny)
    if "Instruction" in config["data"]["class_path"]:
        return data.update(
            train="builtin:python-docstrings", block_size=128, max_rows=21, max_eval_rows=7, val_share=0.1
        )
    data.pop("framed", None)
    # Rows of unequal lengths, in numbers that no batch divides.
    data.update(train=tiny.text, val=None, vocab_size=300, block_size=40, join=False, overlong="split", val_share=0.1)
    data.update(max_rows=21, max_eval_rows=7)
    if "Diffusion" in config["data"]["class_path"]:
        data["padding"] = "invisible"
    for callback in config["trainer"]["callbacks"]:
        if callback["class_path"].endswith("SampleQuality"):
            callback["init_args"].update(count=3, judge=callback["init_args"]["judge"] and tiny.folder())
    return None


def _shrink_images(config, tiny):
    data, callbacks = config["data"]["init_args"], config["trainer"]["callbacks"]
    (quality,) = (callback["init_args"] for callback in callbacks if callback["class_path"].endswith("SampleQuality"))
    config["model"]["init_args"].update(modality_dropout=0.3, text_given=0.2)
    if "pretrained" not in config["model"]["init_args"]:
        config["model"]["init_args"]["modality_isolation"] = 0.3
    data.update(train=tiny.digits, column=None, class_names=None, image_size=8, max_rows=21, max_eval_rows=7)
    data.update(val_share=0.2, caption_length=None, test=None)
    if data.get("patch_size") == 7:
        data["patch_size"] = 4
    if "/" in data["image_tokenizer"]:
        data["image_tokenizer"] = tiny.vq
    quality.update(count=3, every_n_steps=None, clip=quality.get("clip") and tiny.clip)
    quality.update(encoder=quality.get("encoder") and tiny.clip)


def distinct_rows(tiny, recipe):
    if "digits" not in recipe:
        return tiny.distinct_texts
    return [{"file_name": f"{tiny.digits}/{number}.png", "text": "digit"} for number in range(40)]
