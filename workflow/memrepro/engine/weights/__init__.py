"""Lets a prediction load a pretrained model whose weights are not on this machine."""
