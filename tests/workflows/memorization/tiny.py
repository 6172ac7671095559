"""How the contract tests shrink this workflow's recipes."""

DROPOUT = "dropout"
SGD_RATE = 0.1


def shrink(config, tiny):
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    if "pretrained" in model:
        model["pretrained"] = tiny.folder()
    else:
        model.update(layers=2, width=16, heads=2)
    if "pca_from" in model:
        model["pca_from"] = tiny.folder()
    if "/" in data.get("tokenizer", ""):
        data["tokenizer"] = tiny.folder()
    if "duplication" in data:
        data["duplication"] = [[0.1, 2], [0.05, 4]]
    # Rows of unequal lengths, in numbers that no batch divides.
    data.update(train=tiny.text, vocab_size=300, block_size=40, join=False, val_share=0.1, max_rows=21, max_eval_rows=7)
    data.update(canary_candidates=20, canaries=min(data.get("canaries", 0), 1))


def distinct_rows(tiny, recipe):
    return tiny.distinct_texts
