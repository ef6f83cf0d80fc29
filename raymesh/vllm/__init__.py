"""Feeds published weights to a running vLLM. docs/engines.md describes it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raymesh.vllm._engine import Engine, connect

__all__ = ["Engine", "connect"]

if not TYPE_CHECKING:
    # Every vLLM process imports this package for its entry point, so names load on first use.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'raymesh.vllm' has no attribute {name!r}")
        from raymesh.vllm import _engine

        return getattr(_engine, name)

    def __dir__() -> list[str]:
        return __all__
