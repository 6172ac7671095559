import torch

# Autograd counts devices at its first use. After flex_attention it finds a fake one, and forked ranks then fail.
torch.ones(1, requires_grad=True).backward()
