"""The ways in which `rnn_gradient` computes one gradient."""
