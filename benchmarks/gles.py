"""OpenGL ES 3 through EGL's device platform, which needs no display: a context, integer textures and draws."""

import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from OpenGL import EGL
from OpenGL import GLES3 as gl
from OpenGL.EGL.devices import devices
from OpenGL.EGL.EXT.platform_base import eglGetPlatformDisplayEXT
from OpenGL.EGL.EXT.platform_device import EGL_PLATFORM_DEVICE_EXT

from benchmarks.cases import Array

_TRIANGLE = "void main() { gl_Position = vec4(gl_VertexID == 1 ? 3 : -1, gl_VertexID == 2 ? 3 : -1, 0, 1); }"
_TIME_ELAPSED = 0x88BF
_LOCK = threading.Lock()


@functools.cache
def _context() -> tuple[Any, Any]:
    """On a GPU if there is one."""
    for device in sorted(devices(), key=lambda device: device.software):
        try:
            display = eglGetPlatformDisplayEXT(EGL_PLATFORM_DEVICE_EXT, device.handle, None)
            EGL.eglInitialize(display, None, None)
            EGL.eglBindAPI(EGL.EGL_OPENGL_ES_API)
            wanted = [EGL.EGL_SURFACE_TYPE, EGL.EGL_PBUFFER_BIT, EGL.EGL_RENDERABLE_TYPE, EGL.EGL_OPENGL_ES3_BIT]
            config, count = EGL.EGLConfig(), EGL.EGLint()
            EGL.eglChooseConfig(display, _attributes(*wanted), ctypes.pointer(config), 1, ctypes.pointer(count))
            version = _attributes(EGL.EGL_CONTEXT_CLIENT_VERSION, 3)
            return display, EGL.eglCreateContext(display, config, EGL.EGL_NO_CONTEXT, version)
        except EGL.EGLError:
            continue
    raise RuntimeError("EGL has no device with OpenGL ES 3")


def _attributes(*values: int) -> Any:
    return (EGL.EGLint * (len(values) + 1))(*values, EGL.EGL_NONE)


@contextmanager
def current() -> Iterator[None]:
    """All else here needs this. The context is let go again, since wgpu may want the thread for its own."""
    with _LOCK:
        display, context = _context()
        EGL.eglMakeCurrent(display, EGL.EGL_NO_SURFACE, EGL.EGL_NO_SURFACE, context)
        try:
            yield
        finally:
            EGL.eglMakeCurrent(display, EGL.EGL_NO_SURFACE, EGL.EGL_NO_SURFACE, EGL.EGL_NO_CONTEXT)


def renderer() -> tuple[str, str]:
    """Its name and its version."""
    name, version = (ctypes.string_at(gl.glGetString(key)).decode() for key in (gl.GL_RENDERER, gl.GL_VERSION))
    return name, version


def has_timers() -> bool:
    """A software renderer's are left aside: they miss the work that it does on other threads."""
    is_software = all(device.software for device in devices())
    return not is_software and b"GL_EXT_disjoint_timer_query" in ctypes.string_at(gl.glGetString(gl.GL_EXTENSIONS))


def _generated(generate: Any) -> int:
    name = (ctypes.c_uint * 1)()
    generate(1, name)
    return int(name[0])


class Texture:
    """A TEXTURE_2D_ARRAY of RGBA32UI. It starts as zeros, as in WebGL."""

    def __init__(self, width: int, texels: int, layers: int) -> None:
        self.width, self.height, self.layers = width, max(-(-texels // width), 1), layers
        self.name, self.framebuffer = _generated(gl.glGenTextures), _generated(gl.glGenFramebuffers)
        gl.glBindTexture(gl.GL_TEXTURE_2D_ARRAY, self.name)
        gl.glTexStorage3D(gl.GL_TEXTURE_2D_ARRAY, 1, gl.GL_RGBA32UI, width, self.height, layers)
        for setting in (gl.GL_TEXTURE_MIN_FILTER, gl.GL_TEXTURE_MAG_FILTER):
            gl.glTexParameteri(gl.GL_TEXTURE_2D_ARRAY, setting, gl.GL_NEAREST)
        gl.glBindFramebuffer(gl.GL_FRAMEBUFFER, self.framebuffer)
        attachments = [gl.GL_COLOR_ATTACHMENT0 + layer for layer in range(layers)]
        for layer, attachment in enumerate(attachments):
            gl.glFramebufferTextureLayer(gl.GL_FRAMEBUFFER, attachment, self.name, 0, layer)
        gl.glDrawBuffers(layers, np.array(attachments, np.uint32))
        for layer in range(layers):
            gl.glClearBufferuiv(gl.GL_COLOR, layer, np.zeros(4, np.uint32))

    def write(self, words: Array) -> None:
        """From the start of the first layer."""
        rows = np.pad(words.ravel(), (0, -words.size % (4 * self.width)))
        region = (0, 0, 0, self.width, rows.size // (4 * self.width), 1)
        gl.glBindTexture(gl.GL_TEXTURE_2D_ARRAY, self.name)
        gl.glTexSubImage3D(gl.GL_TEXTURE_2D_ARRAY, 0, *region, gl.GL_RGBA_INTEGER, gl.GL_UNSIGNED_INT, rows)

    def read(self, count: int) -> Array:
        """The first words of each layer."""
        height = -(-count // (4 * self.width))
        words = np.zeros((self.layers, 4 * self.width * height), np.uint32)
        gl.glBindFramebuffer(gl.GL_FRAMEBUFFER, self.framebuffer)
        for layer, into in enumerate(words):
            gl.glReadBuffer(gl.GL_COLOR_ATTACHMENT0 + layer)
            gl.glReadPixels(0, 0, self.width, height, gl.GL_RGBA_INTEGER, gl.GL_UNSIGNED_INT, into)
        return words[:, :count]

    def copy_to(self, other: "Texture", texels: int) -> None:
        gl.glBindFramebuffer(gl.GL_FRAMEBUFFER, self.framebuffer)
        gl.glReadBuffer(gl.GL_COLOR_ATTACHMENT0)
        gl.glBindTexture(gl.GL_TEXTURE_2D_ARRAY, other.name)
        gl.glCopyTexSubImage3D(gl.GL_TEXTURE_2D_ARRAY, 0, 0, 0, 0, 0, 0, *self.extent(texels))

    def extent(self, texels: int) -> tuple[int, int]:
        return min(self.width, texels), -(-texels // self.width)

    def delete(self) -> None:
        gl.glDeleteFramebuffers(1, np.array([self.framebuffer], np.uint32))
        gl.glDeleteTextures(1, np.array([self.name], np.uint32))


class Program:
    def __init__(self, fragment: str, inputs: int) -> None:
        self.name = gl.glCreateProgram()
        status = (ctypes.c_int * 1)()
        for stage, text in ((gl.GL_VERTEX_SHADER, _TRIANGLE), (gl.GL_FRAGMENT_SHADER, fragment)):
            shader = gl.glCreateShader(stage)
            gl.glShaderSource(shader, [f"#version 300 es\n{text}"])
            gl.glCompileShader(shader)
            gl.glGetShaderiv(shader, gl.GL_COMPILE_STATUS, status)
            if not status[0]:
                raise RuntimeError(f"a shader does not compile: {_log(gl.glGetShaderInfoLog, shader)}\n{text}")
            gl.glAttachShader(self.name, shader)
            gl.glDeleteShader(shader)
        gl.glLinkProgram(self.name)
        gl.glGetProgramiv(self.name, gl.GL_LINK_STATUS, status)
        if not status[0]:
            raise RuntimeError(f"a shader does not link: {_log(gl.glGetProgramInfoLog, self.name)}\n{fragment}")
        gl.glUseProgram(self.name)
        for unit in range(inputs):
            gl.glUniform1i(gl.glGetUniformLocation(self.name, f"input{unit}".encode()), unit)
        self.sizes = gl.glGetUniformLocation(self.name, b"sizes")

    def delete(self) -> None:
        gl.glDeleteProgram(self.name)


def _log(get: Any, name: int) -> str:
    text = ctypes.create_string_buffer(4096)
    get(name, len(text), None, text)
    return text.value.decode()


@dataclass(frozen=True)
class Draw:
    program: Program
    inputs: Sequence[Texture]
    output: Texture
    sizes: Array
    texels: int

    def __call__(self) -> None:
        gl.glUseProgram(self.program.name)
        if self.sizes.size:
            gl.glUniform1iv(self.program.sizes, self.sizes.size, self.sizes)
        for unit, texture in enumerate(self.inputs):
            gl.glActiveTexture(gl.GL_TEXTURE0 + unit)
            gl.glBindTexture(gl.GL_TEXTURE_2D_ARRAY, texture.name)
        gl.glBindFramebuffer(gl.GL_FRAMEBUFFER, self.output.framebuffer)
        gl.glViewport(0, 0, *self.output.extent(self.texels))
        gl.glDrawArrays(gl.GL_TRIANGLES, 0, 3)


def timed(draws: Sequence[Draw]) -> float:
    """The seconds that a timer query gives."""
    query, nanoseconds = _generated(gl.glGenQueries), (ctypes.c_uint * 1)()
    gl.glBeginQuery(_TIME_ELAPSED, query)
    for draw in draws:
        draw()
    gl.glEndQuery(_TIME_ELAPSED)
    gl.glGetQueryObjectuiv(query, gl.GL_QUERY_RESULT, nanoseconds)
    gl.glDeleteQueries(1, np.array([query], np.uint32))
    return float(nanoseconds[0] * 1e-9)


def finish() -> None:
    gl.glFinish()
