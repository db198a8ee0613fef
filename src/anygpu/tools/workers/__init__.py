"""A model in a worker process of Ray: the Predictor, and the card that it runs on. Nothing here imports Ray."""

from anygpu.tools.workers.predictor import Predictor

__all__ = ["Predictor"]
