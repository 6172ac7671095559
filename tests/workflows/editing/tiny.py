"""How the contract tests shrink this workflow's recipes."""

DROPOUT = None
SGD_RATE = 1e-5
KEEPS_COPIES_TOGETHER = ("editing",)
NO_FSDP = NO_COMPILE = True


def shrink(config, tiny):
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    folder = tiny.folder("t5") if "t5" in model["pretrained"] else tiny.folder(initializer_range=0.2)
    model.update(pretrained=folder, rank=4, learning_rate=0.001, many_edits=[2], finetune_steps=2)
    data.update(train="builtin:facts", val_share=0.1, test_share=0.0, max_rows=21, max_eval_rows=4)


def distinct_rows(tiny, recipe):
    return [{"prompt": f"City {n} is in", "target": "Rome", "locality_prompt": f"Town {n} is in"} for n in range(40)]
