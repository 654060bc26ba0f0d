"""The search of `memrepro fit`. Its trials are ordinary scenarios of one worker."""
