"""Joins a Ray cluster, or starts one that only this machine can reach and that reaches nothing."""

import contextlib
import importlib.util
import logging
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from anygpu.errors import DeviceError, InputError, UnsupportedError, quoted

LOCAL = "local"

_CONNECT_SECONDS = 10
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DATA_USAGE_DISABLED": "1"}
_PRIVATE = {
    # Despite the name, this keeps Ray on loopback on any system. Otherwise it connects a socket to a public address to
    # learn its own, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Under `uv run`, Ray would pack up the current folder, and install packages for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


def require_ray() -> None:
    if not all(map(importlib.util.find_spec, ("ray", "pandas", "pyarrow"))):
        raise UnsupportedError('--ray needs Ray Data. Install it with: pip install "ray[data]"')


@contextlib.contextmanager
def connected(address: str, **local_options: Any) -> Iterator[None]:
    """`local_options` go to `ray.init` if the address is "local"."""
    variables = dict(_NO_REPORTS)
    if address == LOCAL:
        # The token keeps out this machine's other users. Ray would store one of its own in the home folder.
        variables |= _PRIVATE | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    elif address != "auto":
        _require_listening(address)
    # Ray prints its notices, such as that of a lost worker, where the command's JSON goes.
    with mock.patch.dict(os.environ, variables), contextlib.redirect_stdout(sys.stderr):
        import ray

        try:
            try:
                if address == LOCAL:
                    _start_private(**local_options)
                else:
                    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            # Ray raises the built-in classes, gRPC's and its own.
            except Exception as error:
                what = "start Ray" if address == LOCAL else f"join the Ray cluster at {quoted(address)}"
                raise DeviceError(f"cannot {what}: {str(error).strip() or type(error).__name__}") from error
            yield
        finally:
            ray.shutdown()


def _start_private(**options: Any) -> None:
    import ray
    from ray._private import node, ray_constants

    # Both fail, before anything starts, on a release of Ray that lacks the name.
    with (
        # The variable is too late for a Ray that was imported before.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage reports off, Ray still starts this server, which asks three clouds' metadata
        # addresses where it is. There is no setting against that.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        ray.init(
            LOCAL,
            include_dashboard=False,
            # On finding a TPU, Ray would ask a metadata address about it.
            resources={"TPU": 0},
            logging_level=logging.ERROR,
            log_to_driver=False,
            **options,
        )


def _require_listening(address: str) -> None:
    """Ray would try a dead address for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or "://" in address:
        raise InputError(
            f'--ray is {quoted(address)}. Expected HOST:PORT of the head node, or "auto". '
            "Ray Data does not work through ray://, so run the command on a machine of the cluster."
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DeviceError(f"no Ray cluster answers at {quoted(address)}: {cause}.") from error
