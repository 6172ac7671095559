"""How the contract tests shrink this workflow's recipes."""

DROPOUT = "dropout"
SGD_RATE = 0.02


def models(tiny):
    """A small model with opinions and a large one with hardly any."""
    return {"small_model": tiny.folder(initializer_range=0.5), "large_model": tiny.folder("llama")}


def shrink(config, tiny):
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    data.update(models(tiny), train=tiny.text, block_size=40, max_tokens=900, max_document_tokens=60, val_share=0.4)
    data.update(max_rows=61, max_eval_rows=29, dtype="float32", device_map=None)
    if data.get("layers") == [3]:  # The tiny model has two.
        data["layers"] = [1]
    if model["target"] == "log_jsd":  # Between random models it hardly varies, so there is no loss to lower.
        model["target"] = "small_entropy"
    if model["target"] == "gap":
        data["large_model"] = tiny.folder("llama", initializer_range=0.5)
        data["balance"] = data.get("balance", "none").replace("token", "class")
        model.update(target="gapless", band=[0.0, None], epistemic_below=2.5)
    if "InContext" in config["model"]["class_path"]:
        model.update(top_k=3, continuation_length=4)
    else:  # One row of a linear probe's weights cannot be shared between ranks.
        model.update(head="mlp", hidden_layers=1, hidden_width=32, learning_rate=0.02)


def distinct_rows(tiny, recipe):
    return tiny.distinct_texts
