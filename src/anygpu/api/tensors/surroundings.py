"""Finds all that a function may read besides its inputs, so that `jit` can tell when a recording is stale.

The search follows the code: its globals, closure cells and defaults, the attributes that it names, and the functions
among those in turn. Where a value is handed on whole, all that it holds counts. Too much only costs another trace.
The code of Python's library, of NumPy and of anygpu is taken to depend on its arguments alone.
"""

import array
import collections
import contextvars
import ctypes
import datetime
import functools
import gc
import io
import logging
import mmap
import os
import pickle
import random
import sys
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anygpu.api.feeds import host_array
from anygpu.api.tensors.bytecode import WHOLE, Use, reads_of
from anygpu.api.tensors.snapshot import ATOMS, MISSING, Snapshot, namespace_of, own_attributes, slot_value
from anygpu.errors import InputError

_CONTAINERS = (dict, list, set, collections.deque)
# These methods of a container tell nothing of its items.
_WRITERS = frozenset({"append", "appendleft", "extend", "add", "__setitem__"})
_BUFFERS = (bytearray, memoryview, array.array, mmap.mmap, ctypes.Array, ctypes.Structure, ctypes._SimpleCData)
_INERT = (np.generic, np.dtype, np.ufunc, logging.Logger, io.IOBase, types.CodeType, types.FrameType)
# An object that exists already has no more use for these.
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__", "__init_subclass__", "__setstate__", "__del__"})
# Code with one of these words may reach a method whose name it does not hold.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller", "eval"})
_CLOCKS = [getattr(time, name + unit) for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")]
_NEVER_THE_SAME = frozenset(map(id, [*_CLOCKS, time.localtime, time.gmtime, os.urandom]))
_LIBRARY_FOLDER = str(Path(random.__file__).parent)
# In `type.__flags__`: the type is written in C, and takes no new attributes.
_IMMUTABLE_TYPE = 1 << 8
# Other packages' code can lead to tens of thousands of functions. A trace costs less than checking those.
_MOST_FUNCTIONS_ABROAD = 100


class TooWideError(Exception):
    """The function uses more of other packages' code than is worth following."""


def surroundings(function: Callable[..., Any], settings: Iterable[tuple[str, Any, bool]]) -> Snapshot:
    """Each setting comes with its parameter's name, and whether it is all of that argument."""
    search = _Search(_home(function if isinstance(function, types.FunctionType) else type(function)))
    search.visit(getattr(function, "__name__", "the function"), function)
    # A decorator's wrapper shows another function's parameters.
    is_plain = isinstance(function, types.FunctionType) and not {"__wrapped__", "__signature__"} & vars(function).keys()
    for name, value, is_argument in settings:
        search.visit(name, value, reads_of(function.__code__).of_parameter(name) if is_plain and is_argument else WHOLE)
    return search.finish()


class _Search:
    def __init__(self, home: str) -> None:
        self._snapshot = Snapshot()
        self._own_homes = {"", home}
        # The search is inside another installed package. Most have a clock or a counter somewhere, for their logs.
        self._is_abroad, self._functions_abroad = False, 0
        self._pending: list[tuple[str, Any, Use, bool]] = []
        # It keeps what it has seen alive, so that no id is used twice.
        self._seen: dict[tuple[int, object], object] = {}
        self._names: set[str] = set()
        self._reflective_homes: set[str] = set()
        # The functions of classes and modules that are handed on. One counts once some code names it.
        self._members: list[tuple[str, Any, str]] = []

    def visit(self, label: str, value: Any, use: Use = WHOLE) -> None:
        if type(value) in ATOMS or value is MISSING or issubclass(type(value), _INERT):
            return
        if id(value) in _NEVER_THE_SAME or _draws_entropy(value) or issubclass(type(value), Iterator):
            self._spoil(label)
        elif self._is_new(value, WHOLE if use.whole else use):
            self._pending.append((label, value, use, self._is_abroad))

    def finish(self) -> Snapshot:
        while self._pending:
            while self._pending:
                label, value, use, self._is_abroad = self._pending.pop()
                self._examine(label, value, use)
            members, self._members = self._members, []
            for label, owner, name in members:
                if name in self._names or (self._reflective_homes and _home(owner) in self._reflective_homes):
                    self._is_abroad = _home(owner) not in self._own_homes
                    self.visit(label, self._snapshot.entry(label, vars(owner), name, owner))
                else:
                    self._members.append((label, owner, name))
        return self._snapshot

    def _spoil(self, label: str) -> None:
        if not self._is_abroad:
            self._snapshot.spoil(label)

    def _is_new(self, value: object, aspect: object) -> bool:
        if (id(value), aspect) in self._seen:
            return False
        self._seen[id(value), aspect] = value
        return True

    def _examine(self, label: str, value: Any, use: Use) -> None:
        kind = type(value)
        if issubclass(kind, type | types.ModuleType) or _package(kind) != "anygpu":
            if use.whole:
                self._whole(label, value)
                return
            for name, inner in use.attributes.items():
                self._attribute(label, value, name, inner)
            for name in use.assigned:
                # A setter is code too.
                if isinstance(found := _in_classes(kind, name), property):
                    self._method(label, found.fset, value)
                self._method(label, _in_classes(kind, "__setattr__"), value, python_only=True)
        else:
            # Tensors and models never change, but a jit function has surroundings of its own.
            self.visit(label, namespace_of(value).get("__wrapped__"))

    def _attribute(self, owner: str, value: Any, name: str, use: Use) -> None:
        label, kind = f"{owner}.{name}", type(value)
        if issubclass(kind, types.ModuleType):
            if value is np and name == "random":
                # NumPy imports this part when it is first asked for.
                getattr(value, name)
            found = self._snapshot.entry(label, vars(value), name)
            self.visit(label, found, use)
            if found is MISSING and not _is_library(value):
                self.visit(owner, value)
        elif issubclass(kind, type):
            self._class_attribute(owner, value, name, use)
        elif isinstance(_in_classes(kind, "__getattribute__"), types.FunctionType):
            self.visit(owner, value)
        elif not (name in _WRITERS and issubclass(kind, _CONTAINERS) and _is_library(kind)):
            self._instance_attribute(owner, value, name, use)

    def _class_attribute(self, owner: str, kind: type, name: str, use: Use) -> None:
        label = f"{owner}.{name}"
        found = self._inherited(label, kind, name)
        if issubclass(kind, datetime.date) and name in ("now", "utcnow", "today"):
            self._spoil(label)
        elif isinstance(found, classmethod):
            self._method(label, found.__func__, kind)
        elif found is MISSING:
            self.visit(owner, kind)
        else:
            self.visit(label, found, WHOLE if hasattr(type(found), "__get__") else use)

    def _instance_attribute(self, owner: str, value: Any, name: str, use: Use) -> None:
        label = f"{owner}.{name}"
        self._identity(owner, value)
        own = self._snapshot.entry(label, namespace_of(value), name)
        found = self._inherited(label, type(value), name)
        if own is not MISSING and not hasattr(type(found), "__set__"):
            self.visit(label, own, use)
        elif isinstance(found, types.MemberDescriptorType) and "__slots__" in vars(found.__objclass__):
            self.visit(label, self._snapshot.reading(label, lambda: (slot_value(found, value),))[0], use)
        elif found is MISSING:
            self._method(label, _in_classes(type(value), "__getattr__"), value)
        elif not hasattr(type(found), "__get__"):
            self.visit(label, found, use)
        elif isinstance(found, staticmethod):
            self.visit(label, found.__func__)
        elif isinstance(found, classmethod):
            self._method(label, found.__func__, type(value))
        else:
            getter = found.fget if isinstance(found, property) else found
            self._method(label, getter.func if isinstance(getter, functools.cached_property) else getter, value, owner)

    def _inherited(self, label: str, kind: type, name: str) -> Any:
        for base in kind.__mro__:
            if not base.__flags__ & _IMMUTABLE_TYPE:
                self._snapshot.entry(label, vars(base), name, base)
            if name in vars(base):
                return vars(base)[name]
        return MISSING

    def _method(self, label: str, method: Any, value: Any, owner: str = "self", python_only: bool = False) -> None:
        """`method` is called with `value` as its first argument."""
        if _package(type(method)) == "anygpu":
            method = namespace_of(method).get("__wrapped__", method)
        is_python = isinstance(method, types.FunctionType) and not _is_library(method)
        if method is MISSING or (python_only and not is_python):
            return
        self.visit(label, method)
        code = method.__code__ if is_python else None
        self.visit(
            owner, value, reads_of(code).of_parameter(code.co_varnames[0]) if code and code.co_argcount else WHOLE
        )

    def _identity(self, label: str, value: object) -> None:
        if self._is_new(value, "identity"):
            self._snapshot.reading(label, lambda: (type(value), namespace_of(value)))

    def _whole(self, label: str, value: Any) -> None:
        kind = type(value)
        if value is os.getenv:
            self.visit("os.environ", os.environ)
        elif kind is types.FunctionType:
            self._function(label, value)
        elif kind is types.MethodType:
            self._method(label, value.__func__, value.__self__)
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType):
            self.visit(label, value.__self__)
        elif issubclass(kind, types.ModuleType):
            self._namespace(label, value)
        elif issubclass(kind, type):
            self._class(label, value)
            for name in _CONSTRUCTORS if not _is_library(value) else ():
                if isinstance(found := self._inherited(label, value, name), types.FunctionType | staticmethod):
                    self.visit(f"{label}.{name}", found)
        elif not self._generator(label, value):
            self._contents(label, value)
            if kind not in (*_CONTAINERS, tuple, frozenset, np.ndarray):
                # Another package's arrays are data, as NumPy's are.
                if _home(kind) in self._own_homes or not _is_foreign_array(value):
                    self._class(label, kind)
                self._snapshot.reading(label, functools.partial(_attribute_items, value))
                for name, attribute in own_attributes(value).items():
                    self.visit(f"{label}.{name}", attribute)

    def _generator(self, label: str, value: Any) -> bool:
        """Drawing random numbers changes the state, so a function that does is traced for every call."""
        if isinstance(value, random.SystemRandom):
            self._spoil(label)
        elif isinstance(value, random.Random):
            self._snapshot.reading(label, lambda: (hash(value.getstate()),))
        elif _package(type(value)) == "numpy" and type(value).__module__.startswith("numpy.random"):
            self._snapshot.reading(label, lambda: (pickle.dumps(value),))
        else:
            return False
        return True

    def _contents(self, label: str, value: Any) -> None:
        """What an object holds apart from its attributes."""
        snapshot, kind = self._snapshot, type(value)
        items: Sequence[Any] = ()
        if issubclass(kind, np.ndarray):
            if value.dtype.hasobject:
                items = snapshot.reading(label, lambda: (*value.shape, *np.asarray(value).flat))
            else:
                snapshot.array(label, value, functools.partial(np.asarray, value))
        elif issubclass(kind, _BUFFERS):
            snapshot.array(label, value, lambda: np.frombuffer(bytes(value), np.uint8))
        elif issubclass(kind, tuple | frozenset):
            items = tuple(value)
        elif issubclass(kind, dict | types.MappingProxyType):
            items = snapshot.reading(label, lambda: (*value, *value.values()))
        elif issubclass(kind, _CONTAINERS):
            items = snapshot.reading(label, functools.partial(tuple, value))
        elif issubclass(kind, weakref.ref):
            items = (value(),)
        elif kind is contextvars.ContextVar:
            items = snapshot.reading(label, lambda: (value.get(MISSING),))
        elif issubclass(kind, staticmethod | classmethod):
            items = (value.__func__,)
        elif _is_foreign_array(value):
            snapshot.array(label, value, functools.partial(host_array, value))
        elif kind.__flags__ & _IMMUTABLE_TYPE and "__wrapped__" not in namespace_of(value):
            # Such as a partial, a property or a dict's view.
            items = gc.get_referents(value)
        for item in items:
            self.visit(f"an item of {label}".replace("an item of an item", "an item"), item)

    def _function(self, label: str, function: types.FunctionType) -> None:
        snapshot, code = self._snapshot, function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        if _is_library(function):
            # A decorator's wrapper holds the function that it calls.
            if "__wrapped__" in vars(function):
                self.visit(label, vars(function)["__wrapped__"])
                self.visit(label, vars(function).get("registry"))
            return
        reads, self._is_abroad = reads_of(code), _home(function) not in self._own_homes
        self._functions_abroad += self._is_abroad
        if self._functions_abroad > _MOST_FUNCTIONS_ABROAD:
            raise TooWideError(f"for all that could be checked, something in {_package(function)}")
        self._names |= reads.names
        if reads.names & _REFLECTION:
            self._reflective_homes.add(_home(function))
        for part in snapshot.reading(
            label, lambda: (function.__code__, function.__defaults__, function.__kwdefaults__)
        ):
            self.visit(f"a default argument of {label}", part)
        if vars(function):
            self.visit(label, vars(function))
        for name, cell in cells.items():
            if (use := reads.variables.get(name)) is not None:
                self.visit(name, snapshot.reading(name, functools.partial(_cell_contents, cell))[0], use)
        uses: Mapping[str, Use] = reads.globals
        if "globals" in uses or "eval" in uses:
            uses = {name: WHOLE for name in function.__globals__ if not name.startswith("__")}
        for name, use in uses.items():
            self.visit(name, snapshot.entry(name, function.__globals__, name), use)
        for name in _modules_named(reads.imports, function.__globals__.get("__package__") or ""):
            module = snapshot.entry(name, sys.modules, name)
            if not isinstance(module, types.ModuleType):
                continue
            if not _is_library(module):
                self._members += [(f"{name}.{word}", module, word) for word in vars(module) if word[:2] != "__"]
            else:
                # The module, or a part of it, lands in one of the variables.
                for variable, use in reads.variables.items():
                    self.visit(variable, module, use)
                    self.visit(variable, vars(module).get(variable), use)

    def _class(self, label: str, kind: type) -> None:
        for base in kind.__mro__:
            if self._is_new(base, "members"):
                self._namespace(label, base)

    def _namespace(self, owner: str, holder: type | types.ModuleType) -> None:
        if _is_library(holder):
            return
        namespace = vars(holder)
        self._snapshot.reading(owner, lambda: (len(namespace),))
        for name, member in list(namespace.items()):
            label, is_special = f"{owner}.{name}", name.startswith("__") and name.endswith("__")
            is_code = isinstance(member, type | types.ModuleType) or hasattr(type(member), "__get__")
            if is_special and (not callable(member) or name in _CONSTRUCTORS):
                continue
            if is_code and not is_special:
                self._members.append((label, holder, name))
            else:
                self.visit(label, self._snapshot.entry(label, namespace, name, holder))


def _in_classes(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def _attribute_items(value: object) -> tuple[Any, ...]:
    attributes = own_attributes(value) if hasattr(type(value), "__slots__") else namespace_of(value)
    return type(value), *attributes, *attributes.values()


def _cell_contents(cell: types.CellType) -> tuple[Any]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return (MISSING,)


def _modules_named(imports: Iterable[str], package: str) -> set[str]:
    """Each import, whether it is absolute or relative, and the packages that it lies in."""
    parents = package.split(".") if package else []
    paths = [
        [*parents[:depth], *filter(None, name.split("."))] for name in imports for depth in range(len(parents) + 1)
    ]
    return {".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)}


def _is_foreign_array(value: object) -> bool:
    """Such as PyTorch's tensors and Pillow's pictures, whose numbers are in no attribute."""
    if not (hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")):
        return False
    try:
        return not host_array(value).dtype.hasobject
    except (InputError, ValueError, TypeError, RuntimeError):
        return False


def _draws_entropy(value: object) -> bool:
    # Asking NumPy for the module would import it.
    return value is getattr(sys.modules.get("numpy.random"), "default_rng", MISSING)


def _module_name(code: Any) -> str:
    """Of a function, a class or a module. A wrapper copies `__module__`, so a function goes by its globals."""
    if isinstance(code, types.FunctionType):
        return str(code.__globals__.get("__name__"))
    return str(code.__name__ if isinstance(code, types.ModuleType) else code.__module__)


def _package(code: Any) -> str:
    return _module_name(code).partition(".")[0]


def _file(code: Any) -> str:
    module = code if isinstance(code, types.ModuleType) else sys.modules.get(_module_name(code))
    return str(namespace_of(module).get("__file__") or "")


def _is_library(code: Any) -> bool:
    if (package := _package(code)) not in sys.stdlib_module_names:
        return package in ("anygpu", "numpy")
    # A user's own `code.py` or `test.py` shadows the library's.
    return not (file := _file(code)).endswith(".py") or file.startswith(_LIBRARY_FOLDER)


def _home(code: Any) -> str:
    """An installed package's name. All other code is the user's, and has one home."""
    return _package(code) if "-packages" in _file(code) else ""
