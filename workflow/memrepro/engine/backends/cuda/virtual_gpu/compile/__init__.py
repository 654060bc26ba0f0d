"""Runs `torch.compile`, Triton and CUDA graphs on the virtual GPU, with no kernel built."""
