"""Prediction keeps each batch's probabilities on the GPU until the dataset ends.

Source: https://github.com/Imageomics/pybioclip/issues/145
GPU: rtx5090
Expected: oom after step 228, give or take 1. A batch's probabilities are 32 * 2**20 * 4 = 128 MiB,
and 245 such blocks fit. The text embeddings take 16, and the running batch 2.
"""

import torch
from torch import nn

encoder = nn.Sequential(nn.Linear(768, 512), nn.GELU(), nn.Linear(512, 512)).cuda().eval()
text_embeddings = torch.randn(512, 2**20, device="cuda")


@torch.no_grad()
def compute_probabilities(images):
    features = nn.functional.normalize(encoder(images.cuda()), dim=-1)
    return (features @ text_embeddings).softmax(dim=-1)


probabilities = [compute_probabilities(images) for images in torch.randn(11_200, 768).split(32)]
print([batch.topk(5).indices.shape for batch in probabilities][-1])
