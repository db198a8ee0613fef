"""Looks for cliffs: times many seeded shapes of single operators beside PyTorch. See docs/performance.md."""
