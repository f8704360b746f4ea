"""Sample with a seed for each row, so that a row's token does not depend on its batch. It needs no server."""

import torch

from samedraw import sampling

logits = torch.randn(4, 32_000, generator=torch.Generator().manual_seed(0))
seeds = torch.tensor([7, 7, 123, 2024])  # one for each request
offsets = torch.tensor([0, 41, 5, 0])  # how many tokens each has so far


def draw(rows):
    return sampling.top_k_top_p_sampling_from_logits(logits[rows], 50, 0.95, seed=seeds[rows], offset=offsets[rows])


together = draw([0, 1, 2, 3])
assert draw([3, 1]).tolist() == together[[3, 1]].tolist()
print(f"The tokens are {together.tolist()}, and rows 3 and 1 draw theirs again in a batch of their own.")
