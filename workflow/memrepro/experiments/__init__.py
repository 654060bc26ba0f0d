"""The built-in workloads, one a file, written against the public contract alone."""
