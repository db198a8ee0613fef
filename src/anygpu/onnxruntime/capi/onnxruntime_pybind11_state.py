"""The names of ONNX Runtime's extension module."""

# ruff: noqa: F403
from anygpu.api.session.descriptions import ModelMetadata as ModelMetadata
from anygpu.api.session.descriptions import NodeArg as NodeArg
from anygpu.api.session.errors import *
from anygpu.api.session.options import *
from anygpu.api.session.values import OrtValue as OrtValue
from anygpu.onnxruntime.environment import *
