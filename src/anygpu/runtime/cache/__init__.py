"""The plan cache on disk. docs/cache.md describes it.

A model has several kinds of files: which `files` lie beside it, what its `source` declares, each `plan`, each large
`weight`, and a `note` of what compiling ahead of a run came to. Any of them may be missing.
"""
