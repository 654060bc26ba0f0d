"""The changes of `apply`. Each executes the same source text that `memrepro fit` prints."""
