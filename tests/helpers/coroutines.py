"""Runs a coroutine from a test."""

import asyncio
from concurrent.futures import ThreadPoolExecutor


def awaited(coroutine):
    """In another thread, as Playwright keeps a loop running in this one."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
