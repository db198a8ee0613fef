"""Runs a model on a folder of files, here or on Ray's workers, so that it can stop at any moment and go on."""
