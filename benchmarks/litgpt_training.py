"""A GPT-2 as litgpt's model, trained with litgpt's loss through Fabric, as its `pretrain` does."""

import lightning as L
import torch
from litgpt import GPT, Config
from litgpt.utils import chunked_cross_entropy

_NAMES = {
    "ln_1": "norm_1",
    "ln_2": "norm_2",
    "attn.c_attn": "attn.qkv",
    "attn.c_proj": "attn.proj",
    "mlp.c_fc": "mlp.fc",
    "mlp.c_proj": "mlp.proj",
}


class Embeddings(torch.nn.Module):
    """litgpt has only rotary positions, so GPT-2's learned ones come in with the tokens."""

    def __init__(self, gpt2):
        super().__init__()
        self.tokens, self.positions = gpt2.transformer.wte, gpt2.transformer.wpe

    def forward(self, tokens):
        return self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]


def converted(gpt2):
    """Return the same function, with the same weights, from Hugging Face's GPT-2."""
    own = gpt2.config
    shape = {"n_layer": own.n_layer, "n_embd": own.n_embd, "n_head": own.n_head, "block_size": own.n_positions}
    design = {"parallel_residual": False, "rotary_percentage": 0, "gelu_approximate": "tanh"}
    model = GPT(Config(**shape, **design, padded_vocab_size=own.vocab_size))
    for block, source in zip(model.transformer.h, gpt2.transformer.h, strict=True):
        for name, new_name in _NAMES.items():
            layer = source.get_submodule(name)
            block.get_submodule(new_name).load_state_dict({"weight": layer.weight.t(), "bias": layer.bias})
    model.transformer.wte, model.transformer.ln_f, model.lm_head = Embeddings(gpt2), gpt2.transformer.ln_f, gpt2.lm_head
    return model


def train(model, batches, rate, device, step_ends, compiled=False, head_chunk=0):
    """Return the mean loss of one step on each batch, at a rate that falls linearly."""
    fabric = L.Fabric(accelerator=device, devices=1)
    model = fabric.setup(torch.compile(model) if compiled else model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True))
    losses = []
    for step, batch in enumerate(fabric.to_device(batches)):
        optimizer.param_groups[0]["lr"] = rate * (1 - step / len(batches))
        loss = chunked_cross_entropy(model(batch[:, :-1], lm_head_chunk_size=head_chunk), batch[:, 1:])
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        step_ends()
    return torch.stack(losses).mean().item()
