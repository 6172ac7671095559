"""How the contract tests shrink this workflow's recipes."""

DROPOUT = "dropout"
SGD_RATE = 0.1
KEEPS_COPIES_TOGETHER = ("instruction_tuning",)


def shrink(config, tiny):
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    kind = "t5" if "t5" in model["pretrained"] else "llama" if model["method"] == "full" else "gpt2"
    model.update(
        pretrained=tiny.folder(kind, **({} if kind == "t5" else {"initializer_range": 0.2})), learning_rate=0.01
    )
    data.update(train="builtin:python-docstrings", block_size=120, val_share=0.1, max_rows=21, max_eval_rows=7)
    for callback in config["trainer"]["callbacks"]:
        if callback["class_path"].endswith("MMLU"):
            callback["init_args"].update(data=tiny.mmlu, shots=1)


def distinct_rows(tiny, recipe):
    """With an instruction of over 50 tokens in common, which is no overlap."""
    return [{"prompt": tiny.distinct_texts[0]["text"] * 2 + f" {n}?", "completion": f"{n * n}"} for n in range(40)]
