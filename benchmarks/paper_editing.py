"""MEMIT, AlphaEdit and ROME as their papers run them: one edit at a time, whole passes, and the equations as written.

It is the baseline of `benchmarks.mass_editing`, and what the tests compare the batched methods with.
"""

import torch
from torch.nn.utils.rnn import pad_sequence

from lightning_lm.models.anatomy import is_transposed


def hidden(output):
    return output[0] if isinstance(output, tuple) else output


def padded(model, rows):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(model.device)


def search(model, module, fact, settings):
    """Return δ at the output of a block or an MLP matrix."""
    rows = [head + tail + fact.answer[:-1] for head, tail in fact.contexts] + [fact.subject]
    places = [len(head) - 1 for head, _ in fact.contexts] + [len(fact.subject) - 1]
    tokens, seen = padded(model, rows), []
    delta = torch.zeros(model.config.hidden_size, device=model.device, requires_grad=True)

    def add(_, __, output):
        states = hidden(output).view(*tokens.shape, -1)
        seen.append(states[range(len(rows)), places].detach())
        for row, place in enumerate(places):
            states[row, place] += delta

    with torch.enable_grad(), module.register_forward_hook(add):
        for step in range(settings.steps):
            log_p = model(tokens, use_cache=False).logits.log_softmax(-1)
            after_subject = log_p[-1, places[-1]]
            if step == 0:
                unedited = after_subject.detach()
                size = seen[0][0 if places[0] or len(rows) == 2 else 1].norm()
                optimizer = torch.optim.Adam([delta], settings.rate * float(size) / len(delta) ** 0.5)
            answers = [
                log_p[number, range(len(row) - len(fact.answer), len(row)), fact.answer]
                for number, row in enumerate(rows[:-1])
            ]
            loss = -torch.stack(answers).mean() + settings.decay * delta.norm() / size**2
            loss += settings.kl_weight * (after_subject.exp() * (after_subject - unedited)).sum()
            if loss < 0.05:
                break
            optimizer.zero_grad()
            loss.backward(inputs=[delta])
            optimizer.step()
            with torch.no_grad():
                delta *= min(1, settings.clip * size / delta.norm())
    return delta.detach()


def at_subjects(model, module, heads, of_input):
    seen = []
    with module.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0] if of_input else hidden(output))):
        for start in range(0, len(heads), 128):
            tokens = padded(model, part := heads[start : start + 128])
            model.base_model(tokens, use_cache=False)
            seen[-1] = seen[-1].view(*tokens.shape, -1)[range(len(part)), [len(head) - 1 for head in part]]
    return torch.cat(seen).double()


def keys(model, matrix, facts):
    """Return the keys as columns."""
    found = at_subjects(model, matrix, [head for fact in facts for head, _ in fact.contexts], of_input=True)
    found = found.view(len(facts), -1, found.shape[1])
    return ((found[:, 0] + found[:, 1:].mean(1)) / 2).T


def add_to(matrix, change):
    matrix.weight += (change.T if is_transposed(matrix) else change).to(matrix.weight)


@torch.no_grad()
def spread(model, last_block, matrices, facts, settings, solve):
    """`solve(number of the matrix, K, R)` returns its change."""
    bare = [fact.contexts[0].head for fact in facts]
    deltas = torch.stack([search(model, last_block, fact, settings) for fact in facts])
    targets = at_subjects(model, last_block, bare, of_input=False) + deltas
    for number, matrix in enumerate(matrices):
        residuals = (targets - at_subjects(model, last_block, bare, of_input=False)).T / (len(matrices) - number)
        add_to(matrix, solve(number, keys(model, matrix, facts), residuals))


def memit(model, last_block, matrices, facts, settings, second_moments):
    def solve(number, k, r):
        return r @ torch.linalg.solve(settings.preserve * len(k) * second_moments[number] + k @ k.T, k).T

    spread(model, last_block, matrices, facts, settings, solve)


def alphaedit(model, last_block, matrices, facts, settings, second_moments, earlier):
    """`earlier` has each matrix's M, and is added to."""

    def solve(number, k, r):
        values, vectors = torch.linalg.eigh(second_moments[number])
        rank = round(settings.null_share * len(k))
        p, ridge = vectors[:, :rank] @ vectors[:, :rank].T, settings.preserve * len(k) * values[:rank].mean()
        earlier[number] = earlier[number] + k @ k.T
        return torch.linalg.solve(p @ earlier[number] + ridge * torch.eye(len(k)).to(k), p @ k @ r.T).T

    spread(model, last_block, matrices, facts, settings, solve)


@torch.no_grad()
def rome(model, matrix, facts, settings, second_moment):
    for fact in facts:
        delta, k = search(model, matrix, fact, settings).double(), keys(model, matrix, [fact])[:, 0]
        direction = torch.linalg.solve(second_moment, k)
        add_to(matrix, torch.outer(delta, direction) / (direction @ k))
