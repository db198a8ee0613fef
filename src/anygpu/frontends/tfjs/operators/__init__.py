"""One function for each operator. Importing a module registers them.

Where TensorFlow.js and TensorFlow give different results, these follow TensorFlow.js. Where it ignores an attribute
or refuses a valid one, they follow TensorFlow.
"""

from anygpu.frontends.tfjs.registry import OPERATORS
from anygpu.support.families import import_families

import_families(__name__)

__all__ = ["OPERATORS"]
