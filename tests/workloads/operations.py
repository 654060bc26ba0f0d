"""Single operations with their backward passes, on operands with several memory layouts."""

import torch
from torch.nn import functional

SIDE = 256
CASES = {
    "residual": lambda x, rows: x + (x * x).tanh(),
    "reused": lambda x, rows: x.sin() * x.cos() + x.exp(),
    "product": lambda x, rows: x @ x,
    "batched": lambda x, rows: x.unflatten(0, (4, -1)) @ x[:4, :, None].expand(4, -1, 64),
    "vector": lambda x, rows: x @ x[0],
    "softmax": lambda x, rows: x.softmax(0),
    "entropy": lambda x, rows: functional.cross_entropy(x, rows),
    "squared_error": lambda x, rows: functional.mse_loss(x, x.detach() + 1),
    "layer_norm": lambda x, rows: functional.layer_norm(x, [SIDE]),
    "normalize": lambda x, rows: functional.normalize(x),
    "embedding": lambda x, rows: functional.embedding(rows, x),
    "index": lambda x, rows: x[rows],
    "index_select": lambda x, rows: x.index_select(1, rows),
    "gather": lambda x, rows: x.gather(0, rows.expand(SIDE, -1)),
    "reductions": lambda x, rows: x.mean(0) + x.amax(1) + x.argmax(0),
    "widened_sum": lambda x, rows: x.sum(0, dtype=torch.float64),
    "variance": lambda x, rows: x.var(0),
    "joined": lambda x, rows: torch.cat([x, x.double()]),
    "stacked": lambda x, rows: torch.stack(x.chunk(4)),
    "repeated": lambda x, rows: x.repeat(2, 2),
    "chosen": lambda x, rows: torch.where(x > 0, x, 0.0).masked_fill(x < -1, 1).tril(),
    "chosen_widened": lambda x, rows: torch.where(x > 0, x, x.double()),
    "activations": lambda x, rows: functional.softplus(functional.silu(functional.gelu(x))),
    "gelu": lambda x, rows: functional.gelu(x),  # its gradient is an expanded scalar
    "clamped": lambda x, rows: x.clamp(0, 1).pow(3).abs().sqrt(),
    "log_sigmoid": lambda x, rows: functional.logsigmoid(x),
    "dropout": lambda x, rows: functional.dropout(x),
    "random": lambda x, rows: x * torch.empty_like(x).exponential_() * torch.randn_like(x),
    "sorted": lambda x, rows: x.sort(0).values,
    "half": lambda x, rows: x.bfloat16() @ x.bfloat16(),
}


def setup(variant: str, layout: str = "plain", backward: bool = True):
    base = torch.randn(SIDE, SIDE * (2 if layout == "strided" else 1), requires_grad=backward)
    rows = torch.randint(SIDE, (SIDE,))

    def step():
        x = {"plain": base, "transposed": base.t(), "strided": base[:, ::2]}[layout]
        result = CASES[variant](x, rows)
        if backward:
            result.sum().backward()

    return step
