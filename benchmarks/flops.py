"""The useful FLOPs of some work, and the most that this machine's matrix products reach."""

import statistics
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from lightning_lm.models.anatomy import stacks
from lightning_lm.models.flops import attention_flops, body_flops, forward_flops, step_flops
from lightning_lm.models.last_block import last_mlp


def matmul_peak(device):
    """Return the FLOPs a second that a float32 `torch.mm` sustains, in the fastest of several shapes."""

    def rate(left, right, out):
        start = time.perf_counter()
        torch.mm(left, right, out=out)[0, 0].item()  # Reading a value waits for a GPU.
        return 2 * out.numel() * len(right) / (time.perf_counter() - start)

    rates = []
    for rows, size in (
        ((1024, 1024), (4096, 1024), (16_384, 512)) if device == "cpu" else ((8192, 8192), (65_536, 4096))
    ):
        (left, out), right = torch.randn(2, rows, size, device=device), torch.randn(size, size, device=device)
        rates += [statistics.median(rate(left, factor, out) for _ in range(7)) for factor in (right, right.T)]
    return max(rates)


def useful_flops(model, reads, scored, training=False):
    """Return a causal model's FLOPs with no padding, attention only to earlier tokens, and `scored` rows of logits.

    Each of `reads` is a pair: the number of tokens that are read, and of those before them that are already known.
    """
    [stack], head = stacks(model), [model.get_output_embeddings()]
    body = sum(cost.step if training else cost.forward for cost in body_flops(model).values())
    pairs = sum(count * (known + (count + 1) / 2) for count, known in reads)
    attention = (3 if training else 1) * attention_flops(stack, 1) * pairs
    return (
        body * sum(count for count, _ in reads) + attention + scored * (step_flops if training else forward_flops)(head)
    )


def planned_flops(model, jobs):
    """Return the useful FLOPs of a `LikelihoodReader`'s jobs."""
    reads = [(job.shared, 0) for job in jobs] + [
        (row.length - job.shared, job.shared) for job in jobs for row in job.rows
    ]
    scored = sum(len(set(row.tree.reads)) for job in jobs for row in job.rows)
    mlp = last_mlp(model)
    unread = forward_flops(mlp.modules() if mlp else ()) * (sum(job.tokens for job in jobs) - scored)
    return useful_flops(model, reads, scored) - unread


class ProductCounter(TorchDispatchMode):
    """Counts by torch's formulas. `FlopCounterMode` would add module hooks, which `autograd.grad` refuses."""

    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = torch.ops.aten.addmm if operator.overloadpacket is torch.ops.aten.addmm_ else operator.overloadpacket
        if name in flop_registry:
            self.total += flop_registry[name](*args, **(kwargs or {}), out_val=result)
        return result


def counted_flops(side):
    """Return the FLOPs of the products that a side's work makes. On a CPU, torch leaves out fused attention."""
    work = side()
    with ProductCounter() as counter:
        work()
    return counter.total
