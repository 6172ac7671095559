import collections
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask

from lightning_lm import UserError
from lightning_lm.data.packing import collate
from lightning_lm.workflows.masked_diffusion.attention import attend, dense_mask, same_segment
from lightning_lm.workflows.masked_diffusion.denoiser import Denoiser
from lightning_lm.workflows.masked_diffusion.dit import DiT, DiTShape
from lightning_lm.workflows.masked_diffusion.mdlm_import import load_mdlm_weights
from tests.tiny_models import VOCABULARY, tiny_model

SHAPE = DiTShape(ids=21, layers=2, width=16, head_size=8, condition_width=4)
BLOCK = "norm1.weight attn_qkv.weight attn_out.weight norm2.weight mlp.0.weight mlp.0.bias mlp.2.weight mlp.2.bias"
MDLM_ORDER = [
    "vocab_embed.embedding",
    *(f"sigma_map.mlp.{layer}.{part}" for layer in (0, 2) for part in ("weight", "bias")),
    *(
        f"blocks.{block}.{name}"
        for block in (0, 1)
        for name in (*BLOCK.split(), "adaLN_modulation.weight", "adaLN_modulation.bias")
    ),
    "output_layer.norm_final.weight",
    *(f"output_layer.{layer}.{part}" for layer in ("linear", "adaLN_modulation") for part in ("weight", "bias")),
]


def random_dit(seed=0):
    """With no layer left at zero, where it would hide any fault."""
    torch.manual_seed(seed)
    model = DiT(SHAPE).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    return model


def described_logits(w, tokens, sigma):
    """MDLM's network as its layout describes it, for one row, in plain steps."""

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(name, x, shift, scale):
        return F.layer_norm(x, (16,), eps=1e-5) * w[f"{name}.weight"] * (1 + scale) + shift

    def rotate(x):
        angles = torch.arange(len(tokens))[:, None] * 10_000 ** (-torch.arange(4) / 4)
        turned = torch.complex(x[..., :4], x[..., 4:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    angles = sigma * 10_000 ** (-torch.arange(128) / 128)
    condition = F.silu(
        linear("sigma_map.mlp.2", F.silu(linear("sigma_map.mlp.0", torch.cat([angles.cos(), angles.sin()]))))
    )
    x = w["vocab_embed.embedding"][tokens]
    for block in ("blocks.0", "blocks.1"):
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = linear(f"{block}.adaLN_modulation", condition).chunk(6)
        q, k, v = (
            linear(f"{block}.attn_qkv", norm(f"{block}.norm1", x, shift, scale)).view(-1, 3, 2, 8).permute(1, 2, 0, 3)
        )
        attended = (rotate(q) @ rotate(k).mT / math.sqrt(8)).softmax(-1) @ v
        x = x + gate * linear(f"{block}.attn_out", attended.transpose(0, 1).flatten(1))
        hidden = F.gelu(linear(f"{block}.mlp.0", norm(f"{block}.norm2", x, mlp_shift, mlp_scale)), approximate="tanh")
        x = x + mlp_gate * linear(f"{block}.mlp.2", hidden)
    return linear(
        "output_layer.linear",
        norm("output_layer.norm_final", x, *linear("output_layer.adaLN_modulation", condition).chunk(2)),
    )


@pytest.mark.parametrize("sigma", [None, torch.tensor([0.3, 2.0])])
def test_the_dit_computes_what_the_layout_describes(sigma):
    model, tokens = random_dit(), torch.tensor([[3, 20, 5, 7, 20], [1, 1, 20, 2, 9]])
    expected = [
        described_logits(model.state_dict(), row, 0 if sigma is None else sigma[at]) for at, row in enumerate(tokens)
    ]
    torch.testing.assert_close(
        model.output_layer["linear"](model(tokens, sigma)), torch.stack(expected), rtol=0, atol=1e-5
    )


def test_it_has_mdlms_parameters():
    assert [name for name, _ in DiT(SHAPE).named_parameters()] == MDLM_ORDER
    with torch.device("meta"):
        assert sum(p.numel() for p in DiT(DiTShape(50_258, 12, 768, 64)).parameters()) == 169_627_218


@pytest.mark.parametrize("kind", ["dit", "bert", "roberta"])
def test_padding_and_packing_leave_the_logits_as_they_are(kind):
    model = random_dit() if kind == "dit" else tiny_model(kind, initializer_range=0.3)
    denoiser = Denoiser(model, 20, 21 if kind == "dit" else VOCABULARY, time_conditioning=False)
    rows = [[np.array([5, 20, 7]), np.array([9, 3, 20, 4])], [np.array([20, 2])]]
    batch = collate(rows, "right", isolate=True)
    packed = denoiser.head(denoiser.states(batch["input_ids"], None, batch["segments"], batch["position_ids"]))
    for index, row in enumerate(rows):
        tokens = [torch.tensor(sequence)[None] for sequence in row]
        alone = torch.cat(
            [model.output_layer["linear"](model(t))[0] if kind == "dit" else model(t).logits[0] for t in tokens]
        )
        alone[:, 20] = -math.inf
        torch.testing.assert_close(packed[index, : len(alone)], alone, rtol=0, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_flex_attention_and_sdpa_follow_one_rule(device):
    segments = torch.tensor([[1, 1, 2, 2, 2, 0], [1, 1, 1, 1, 0, 0]], device=device)
    query, key, value = torch.randn(3, 2, 2, 6, 16, device=device)
    dense = dense_mask(same_segment(segments), 2, 6, torch.device(device))
    assert dense[:, 0].tolist() == [[[a == b for b in row] for a in row] for row in segments.tolist()]
    blocks = create_block_mask(same_segment(segments), 2, None, 6, 6, device=device)
    torch.testing.assert_close(attend(query, key, value, blocks), attend(query, key, value, dense), rtol=0, atol=1e-3)


class Config(collections.defaultdict):
    """As a checkpoint's settings object, it would run code if it were unpickled."""

    def __reduce__(self):
        return os.mkdir, ("ran",), {"a": 1}, iter([1]), iter([("b", 2)])


def test_an_mdlm_checkpoint_gives_its_average_and_runs_no_code():
    trained, averaged = random_dit(1).state_dict(), random_dit(2).state_dict()
    weights = {f"backbone.{name}": value for name, value in {**trained, "rotary_emb.inv_freq": torch.ones(4)}.items()}
    shadow = [averaged[name] for name in MDLM_ORDER]
    torch.save({"state_dict": weights, "ema": {"shadow_params": shadow}, "hyper_parameters": Config()}, "mdlm.ckpt")
    model = DiT(SHAPE)
    load_mdlm_weights(model, "mdlm.ckpt", text_ids=20, codes=0)
    torch.testing.assert_close(model.state_dict(), averaged, rtol=0, atol=0)
    assert not Path("ran").exists()
    for shape, named in (
        (DiTShape(21, 2, 32, 8, 4), r"embedding was \(21, 16\)"),
        (DiTShape(21, 2, 16, 4, 4), "head_size was 8"),
    ):
        with pytest.raises(UserError, match=named):
            load_mdlm_weights(DiT(shape), "mdlm.ckpt", text_ids=20, codes=0)


def test_a_masked_lm_with_a_window_of_its_own_pads_rightly_and_refuses_packing():
    special = dict.fromkeys(("pad_token_id", "cls_token_id", "sep_token_id"), 1)
    denoiser = Denoiser(
        tiny_model("modernbert", local_attention=4, initializer_range=0.3, **special), 20, VOCABULARY, False
    )
    denoiser.check_rows(16)
    tokens = torch.arange(2, 14)[None]
    padded = denoiser.states(F.pad(tokens, (0, 2)), None, F.pad(torch.ones_like(tokens), (0, 2)))
    torch.testing.assert_close(padded[:, :12], denoiser.states(tokens, None), rtol=0, atol=1e-4)
    with pytest.raises(UserError, match="cannot keep packed documents apart"):
        denoiser.states(tokens, None, torch.ones_like(tokens), torch.arange(12)[None])
