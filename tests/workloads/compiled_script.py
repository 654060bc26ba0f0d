"""An endless script with one function that only Dynamo interprets, and one that is not reached."""

import torch


def square_values(values):
    return values * values


def save_weights():
    torch.save(weights, "weights.pt")


weights = torch.ones(8, requires_grad=True)
optimizer = torch.optim.SGD([weights])
compute_loss = torch.compile(lambda: square_values(weights).sum(), backend="eager", fullgraph=True)
while True:
    compute_loss().backward()
    optimizer.step()
