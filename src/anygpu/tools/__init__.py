"""The command line, batches over folders, and Ray."""
