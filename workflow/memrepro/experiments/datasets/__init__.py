"""MNIST-shaped images for `depth`, held in plain bytes so that no allocator counts them."""
