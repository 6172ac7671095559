"""Token and position embeddings that are frozen, or taken from a pretrained model by PCA."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_lm.errors import UserError
from lightning_lm.torch_internals import is_faking


def embedding_tables(model: Any) -> dict[str, nn.Embedding]:
    """The "token" table, and the "position" table where the model learns one."""
    tokens = model.get_input_embeddings()
    others = [module for module in model.modules() if isinstance(module, nn.Embedding) and module is not tokens]
    return {"token": tokens, **({"position": others[0]} if others else {})}


def principal_components(table: Tensor, width: int, seed: int, std: float | None) -> Tensor:
    """The rows' first `width` principal components, rescaled together to a deviation of `std` if that is given."""
    if is_faking():  # There are no values to reduce.
        return table[:, :width]
    from sklearn.decomposition import PCA

    components = torch.from_numpy(PCA(width, random_state=seed).fit_transform(table.detach().double().numpy()))
    return (components if std is None else components * (std / components.std())).float()


def copy_principal_components(model: nn.Module, source: nn.Module, seed: int, std: float | None) -> None:
    """Set the model's embeddings from the source's."""
    sources = embedding_tables(source)
    for kind, table in embedding_tables(model).items():
        if kind not in sources:
            raise UserError("pca_from has no learned position embeddings. Name a model that does, such as GPT-2.")
        # OPT keeps two unused rows before its first position.
        target = table.weight[getattr(table, "offset", 0) :]
        original = sources[kind].weight[getattr(sources[kind], "offset", 0) :]
        if len(target) > len(original) or target.shape[1] > min(original.shape):
            raise UserError(
                f"pca_from has {kind} embeddings of shape {tuple(original.shape)}, too small for this model's "
                f"{tuple(target.shape)}. Lower the width or the context, or name a larger model."
            )
        with torch.no_grad():
            target.copy_(principal_components(original, target.shape[1], seed, std)[: len(target)])
