"""The probes of one run: one for each layer, and a control that learns shuffled labels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from lightning_lm.errors import UserError, require_at_least, require_choice, require_share
from lightning_lm.models.flops import forward_flops, step_flops
from lightning_lm.models.loss import Head
from lightning_lm.workflows.distance_head import prior
from lightning_lm.workflows.distance_head.batches import ProbeInputs, TokenBatch, probe_inputs_of
from lightning_lm.workflows.distance_head.windows import FINAL

HeadName = Literal["linear", "mlp"]
Inputs = Literal["states", "third", "logits", "probabilities"]

CONTROL = "shuffled_labels"


@dataclass(frozen=True)
class Design:
    """A probe's architecture. The fields are the module's arguments of the same names."""

    head: HeadName
    hidden_layers: int
    hidden_width: int
    dropout: float
    inputs: Inputs
    train_lm_head: bool
    append_entropy: bool
    append_top_token: bool
    residual: bool

    def __post_init__(self) -> None:
        require_choice("head", self.head, get_args(HeadName))
        require_choice("inputs", self.inputs, get_args(Inputs))
        require_at_least(1, hidden_layers=self.hidden_layers, hidden_width=self.hidden_width)
        require_share(dropout=self.dropout)
        if self.train_lm_head and not self.reads_logits:
            raise UserError(
                "train_lm_head needs a probe behind the LM head. Set inputs to 'logits' or 'probabilities'."
            )

    @property
    def reads_logits(self) -> bool:
        return self.inputs in ("logits", "probabilities")

    def network(self, width: int, outputs: int) -> nn.Sequential:
        layers: list[nn.Module] = []
        for _ in range(self.hidden_layers if self.head == "mlp" else 0):
            layers += [nn.Linear(width, self.hidden_width), nn.Dropout(self.dropout), nn.ReLU()]
            width = self.hidden_width
        last = nn.Linear(width, outputs)
        for parameter in last.parameters():  # A probe starts as the best constant guess.
            nn.init.zeros_(parameter)
        return nn.Sequential(*layers, last)


class LMHead(nn.Module):
    def __init__(self, head: Head, trained: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(head.weight.clone(), trained)
        self.bias = None if head.bias is None else nn.Parameter(head.bias.clone(), trained)
        self.finish = head.scale, head.softcap

    def forward(self, states: Tensor) -> Tensor:
        # GPT-2's logits lie near −100, where bfloat16 has steps of 0.5.
        with torch.autocast(states.device.type, enabled=False):
            return Head(self.weight, self.bias, *self.finish)(states.to(self.weight.dtype))


class Probe(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, column: str, width: int, network: nn.Module, own_head: LMHead | None) -> None:
        super().__init__()
        self.column, self.network, self.own_head = column, network, own_head
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))


class Probes(nn.Module):
    """Outputs are values, or logits of classes. With `corrects_logits`, they are the small model's logits, corrected.

    Args:
        design: What every probe is like.
        widths: Of each column that is probed. The last has the control beside it.
        outputs: How many numbers a probe gives.
        lm_head: The small model's, if the design or `corrects_logits` needs it.
        embeddings: The small model's, for `append_top_token`.
        corrects_logits: Whether the target is the large model's distribution.
        vocabulary: The number of tokens, for a residual probe.
    """

    offset: Tensor
    scale: Tensor

    def __init__(
        self,
        design: Design,
        widths: Mapping[str, int],
        outputs: int,
        lm_head: Head | None,
        embeddings: Tensor | None,
        corrects_logits: bool,
        vocabulary: int,
    ) -> None:
        super().__init__()
        self.design, self.corrects_logits = design, corrects_logits
        self.headline = list(widths)[-1]
        shares_head = lm_head is not None and (corrects_logits or not design.train_lm_head)
        self.lm_head = LMHead(lm_head, trained=False) if lm_head and shares_head else None
        self.embeddings = None if embeddings is None else nn.Embedding.from_pretrained(embeddings.clone())
        self.prior = prior.Prior(vocabulary, outputs) if design.residual else None
        appended = design.append_entropy + (0 if embeddings is None else embeddings.shape[1])

        def probe(column: str) -> Probe:
            behind_head = lm_head if design.reads_logits and column != "logits" else None
            width = (len(behind_head.weight) if behind_head else widths[column]) + appended
            own_head = LMHead(behind_head, trained=True) if behind_head and design.train_lm_head else None
            return Probe(column, width, design.network(width, outputs), own_head)

        self.probes = nn.ModuleDict({**{column: probe(column) for column in widths}, CONTROL: probe(self.headline)})
        self.register_buffer("offset", torch.zeros(outputs))
        self.register_buffer("scale", torch.ones(()))

    @property
    def columns(self) -> tuple[str, ...]:
        """Return the columns that `forward` reads from a batch."""
        design = self.design
        optional = {
            "small_entropy": design.append_entropy or design.residual,
            "small_top": design.append_top_token,
            "token": design.residual,
        }
        wanted = {FINAL: self.corrects_logits, **optional, **{name: name != CONTROL for name in self.probes}}
        return tuple(name for name, needed in wanted.items() if needed)

    def forward(self, batch: ProbeInputs, only: str | None = None) -> dict[str, Tensor]:
        base = self.lm_head(batch[FINAL]) if self.corrects_logits and self.lm_head else self.offset
        known = base + self.prior(batch["small_entropy"], batch["token"]) if self.prior else base
        outputs = {}
        if (self.corrects_logits or self.prior) and not (self.training or only):
            outputs[prior.NAME if self.prior else "small_model"] = known
        for name in [only] if only else self.probes:
            probe = self._probe(name)
            standardized = (self._features(probe, batch) - probe.mean) / probe.deviation
            learned = self.scale * probe.network(standardized.to(probe.mean.dtype)).float()
            outputs[name] = (base if name == CONTROL else known) + learned
        return outputs

    def training_flops(self) -> int:
        """Return the FLOPs of training on one row. A probe's first layer computes no gradient for stored inputs."""
        total = 2 * self.lm_head.weight.numel() if self.corrects_logits and self.lm_head else 0
        for probe in map(self._probe, self.probes):
            layers = [layer for layer in probe.network.modules() if isinstance(layer, nn.Linear)]
            total += step_flops(layers) - (0 if probe.own_head else forward_flops(layers[:1]))
            if self.design.reads_logits and probe.column != "logits" and (head := probe.own_head or self.lm_head):
                total += 2 * head.weight.numel() * (1 + head.weight.requires_grad)
        return total

    @torch.no_grad()
    def standardize(self, batches: Iterable[TokenBatch]) -> None:
        """Set each input's mean and deviation to those in these batches of training rows."""
        rows, sums = 0, dict.fromkeys(self.probes, torch.zeros(2, 1, dtype=torch.float64))
        for batch in batches:
            rows += len(batch["place"])
            for name in self.probes:
                features = self._features(self._probe(name), probe_inputs_of(batch)).double()
                sums[name] = sums[name] + torch.stack([features.sum(0), features.square().sum(0)])
        for name, (total, squares) in sums.items():
            deviation = (squares / rows - (total / rows).square()).clamp(min=0).sqrt()
            if self.design.inputs == "probabilities":  # A token that was never likely here would explode elsewhere.
                deviation = deviation.clamp(min=1e-3)
            self._probe(name).mean.copy_(total / rows)
            self._probe(name).deviation.copy_(torch.where(deviation > 1e-6, deviation, 1))

    def _probe(self, name: str) -> Probe:
        return self.probes[name]  # type: ignore[return-value]

    def _features(self, probe: Probe, batch: ProbeInputs) -> Tensor:
        features = batch[probe.column]
        if self.design.reads_logits and probe.column != "logits":
            features = (probe.own_head or self.lm_head)(features)  # type: ignore[misc]
        parts = [features.softmax(-1) if self.design.inputs == "probabilities" else features]
        if self.design.append_entropy:
            parts.append(batch["small_entropy"][:, None])
        if self.embeddings is not None:
            parts.append(self.embeddings(batch["small_top"].long()))
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
