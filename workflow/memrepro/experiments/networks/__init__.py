"""The networks that `depth` compares."""
