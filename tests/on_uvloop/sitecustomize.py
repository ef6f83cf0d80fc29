"""`pytest --uvloop` puts this folder on PYTHONPATH, so that the tests' subprocesses use uvloop."""

import asyncio

import uvloop

asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
