"""What the small model's entropy and the input token alone say of a target. A residual probe adds to it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_lm.errors import UserError

NAME = "entropy_and_token"

_KNOTS = 20
_CURVE_SCALE = 10.0  # Of the curve's features, so that the penalty all but spares it.
# A token's own term is about halved if it has so many training rows. The noisier the target, the more are needed.
_PENALTIES = (1.0, 4.0, 16.0, 64.0)


class Prior(nn.Module):
    """A curve through the entropy plus a term for each token, by ridge or logistic regression.

    It gives what is to be added to the mean of a value, or to the log shares of classes.
    """

    knots: Tensor
    curve: Tensor
    by_token: Tensor

    def __init__(self, vocabulary: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("knots", torch.arange(_KNOTS, dtype=torch.float32))
        self.register_buffer("curve", torch.zeros(_KNOTS, outputs))
        self.register_buffer("by_token", torch.zeros(vocabulary + 1, outputs))  # The last is for ids with no text.

    def forward(self, entropy: Tensor, tokens: Tensor) -> Tensor:
        left, along = self._between_knots(entropy)
        on_curve = torch.lerp(self.curve[left].float(), self.curve[left + 1].float(), along[:, None])
        return on_curve + self.by_token[tokens.long().clamp(max=len(self.by_token) - 1)]

    def fit(self, entropy: np.ndarray, tokens: np.ndarray, labels: np.ndarray) -> None:
        """The rows are in the order of their documents, and the last fifth chooses the penalty."""
        if (tokens < 0).any():
            raise UserError("residual needs the tokens. Import the shards again, with their prompts.")
        self.knots.copy_(torch.from_numpy(np.quantile(entropy, np.linspace(0, 1, _KNOTS))))
        features, cut = self._features(entropy, tokens), len(labels) * 4 // 5
        is_value = self.curve.shape[1] == 1

        def held_back_loss(penalty: float) -> float:
            self._solve(features[:cut], labels[:cut], penalty)
            outputs = self(torch.from_numpy(entropy[cut:]), torch.from_numpy(tokens[cut:])) + self._base(labels[:cut])
            wanted = torch.from_numpy(labels[cut:])
            return float(F.mse_loss(outputs[:, 0], wanted) if is_value else F.cross_entropy(outputs, wanted.long()))

        self._solve(features, labels, min(_PENALTIES, key=held_back_loss))

    def _between_knots(self, entropy: Tensor) -> tuple[Tensor, Tensor]:
        """Return the knot to the left of each entropy, and how far it lies towards the next. The ends are flat."""
        knots, entropy = self.knots.float(), entropy.float().contiguous()
        left = (torch.searchsorted(knots, entropy) - 1).clamp(0, _KNOTS - 2)
        return left, ((entropy - knots[left]) / (knots[left + 1] - knots[left]).clamp(min=1e-9)).clamp(0, 1)

    def _features(self, entropy: np.ndarray, tokens: np.ndarray) -> Any:
        from scipy.sparse import csr_array

        left, along = (part.numpy() for part in self._between_knots(torch.from_numpy(entropy)))
        values = np.stack([_CURVE_SCALE * (1 - along), _CURVE_SCALE * along, np.ones(len(along))], axis=1)
        columns = np.stack([left, left + 1, _KNOTS + tokens], axis=1).astype(np.int32)
        starts = np.arange(0, values.size + 1, 3, dtype=np.int32)
        return csr_array((values.ravel(), columns.ravel(), starts), (len(tokens), _KNOTS + len(self.by_token)))

    def _base(self, labels: np.ndarray) -> Tensor:
        if (classes := self.curve.shape[1]) == 1:
            return torch.tensor([labels.mean(dtype=float)]).float()
        return torch.tensor(np.maximum(np.bincount(labels.astype(int), minlength=classes), 0.5) / len(labels)).log()

    def _solve(self, features: Any, labels: np.ndarray, penalty: float) -> None:
        from sklearn.linear_model import LogisticRegression, Ridge

        if np.ptp(labels) == 0:
            return
        is_value = self.curve.shape[1] == 1
        # A class's loss bends at most a quarter as much as a squared error.
        # The usual tolerance would stop before the rare tokens' terms have moved.
        solver = (
            Ridge(penalty, tol=1e-7) if is_value else LogisticRegression(C=4 / penalty, solver="newton-cg", tol=1e-7)
        )
        solver.fit(features, labels)
        found = np.c_[np.atleast_2d(solver.coef_), np.atleast_1d(solver.intercept_)].T
        outputs = [0] if is_value else solver.classes_.astype(int).tolist()
        weights = torch.zeros(len(found), self.curve.shape[1])
        weights[-1] = self._base(labels)  # A class with no rows keeps its share.
        if len(outputs) == 2:  # For two classes scikit-learn gives only the second one's log-odds.
            found = np.c_[0 * found, found]
        weights[:, outputs] = torch.from_numpy(found).float()
        self.curve.copy_(_CURVE_SCALE * weights[:_KNOTS] + weights[-1] - self._base(labels))
        self.by_token.copy_(weights[_KNOTS:-1])
