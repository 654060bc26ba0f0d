"""Runs a whole script on the virtual GPU, and skips the iterations that repeat earlier ones."""
