"""One transcript is far too long, and a transducer's joiner is as large as frames times tokens.

Source: https://github.com/k2-fsa/icefall/issues/521
GPU: t4
Expected: oom after step 2717, since utterance 43,480 is in the next batch of 16. The logits are at
most 16 * 400 * 60 * 500 * 4 = 768 MB before it. With 900 tokens they are 11.5 GB, twice.
"""

import random

import torch
from torch import nn
from torch.utils.data import DataLoader


class Transducer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.predictor = nn.Linear(80, 500), nn.Embedding(500, 500)

    def forward(self, frames, tokens):
        logits = self.encoder(frames)[:, :, None] + self.predictor(tokens)[:, None]
        return -logits.log_softmax(-1).mean()


def pad_transcripts(lengths):
    return torch.ones(len(lengths), max(lengths), dtype=torch.long)


generator = random.Random(0)
token_counts = [generator.randint(10, 60) for _ in range(64_000)]
token_counts[43_480] = 900
loader = DataLoader(token_counts, batch_size=16, collate_fn=pad_transcripts)
model = Transducer().cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(10):
    for tokens in loader:
        optimizer.zero_grad()
        model(torch.randn(16, 400, 80, device="cuda"), tokens.cuda()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
