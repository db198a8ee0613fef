"""The plan cache on disk. docs/cache.md describes it.

A model has several kinds of files: which `files` lie beside it, what its `source` declares, each `plan`, each large
`weight`, and a `note` if it cannot be compiled ahead of a run. Any of them may be missing.
"""
