"""The peak FLOP/s of a card, against which MFU is measured.

Lightning's table will not do: it matches parts of names, and mixes dense with sparse and tensor-core with plain peaks.
"""

from typing import NamedTuple

import lightning as L
import torch
from torch import Tensor


class Peaks(NamedTuple):
    """Dense TFLOP/s, with sums in float32 as torch takes them. None is for a format that the card lacks."""

    bfloat16: float | None
    float16: float
    tf32: float | None
    float32: float


_A100 = Peaks(312, 312, 156, 19.5)
_H100_SXM = Peaks(989, 989, 495, 67)
_H100_NVL = Peaks(835, 835, 418, 60)
_V100_SXM = Peaks(None, 125, None, 15.7)
# By the whole name that the driver gives, since a variant or a MIG slice has another peak.
_CARDS = {
    "NVIDIA A100-SXM4-40GB": _A100,
    "NVIDIA A100-SXM4-80GB": _A100,
    "NVIDIA A100-PCIE-40GB": _A100,
    "NVIDIA A100 80GB PCIe": _A100,
    "NVIDIA H100 80GB HBM3": _H100_SXM,
    "NVIDIA H100 NVL": _H100_NVL,
    "NVIDIA H100 PCIe": Peaks(756, 756, 378, 51),
    "NVIDIA H200": _H100_SXM,
    "NVIDIA H200 NVL": _H100_NVL,
    "NVIDIA B200": Peaks(2250, 2250, 1125, 75),
    "NVIDIA L4": Peaks(121, 121, 60, 30.3),
    "NVIDIA L40": Peaks(181, 181, 90.5, 90.5),
    "NVIDIA L40S": Peaks(362, 362, 183, 91.6),
    "NVIDIA A40": Peaks(150, 150, 74.8, 37.4),
    "NVIDIA RTX A6000": Peaks(155, 155, 77.4, 38.7),
    "NVIDIA GeForce RTX 4090": Peaks(165, 165, 82.6, 82.6),
    "Tesla T4": Peaks(None, 65, None, 8.1),
    "Tesla V100-SXM2-16GB": _V100_SXM,
    "Tesla V100-SXM2-32GB": _V100_SXM,
}
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def peak_flops(trainer: L.Trainer) -> float | None:
    """Return one device's peak FLOP/s for the type of the run's products, or None where that is not known."""
    device = trainer.strategy.root_device
    peaks = _CARDS.get(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    if peaks is None or trainer.precision.startswith("transformer-engine"):
        return None
    # Without autocast the weights' type decides. Quantized ones are computed in the type of the embeddings.
    weights = max((p for p in trainer.lightning_module.parameters() if p.is_floating_point()), key=Tensor.numel)
    float32 = peaks.float32
    if peaks.tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        float32 = peaks.tf32
    by_type = {torch.bfloat16: peaks.bfloat16, torch.float16: peaks.float16, torch.float32: float32}
    peak = by_type.get(_AUTOCAST.get(trainer.precision, weights.dtype))
    return None if peak is None else peak * 1e12
