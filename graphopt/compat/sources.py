"""Where an equation came from: its function, its Python frames and its named scopes."""

from collections.abc import Iterator
from types import CodeType
from typing import Any

from jax._src import config as jax_config
from jax._src import source_info_util
from jax._src.lib import xla_client  # type: ignore[attr-defined]

from graphopt.compat.jaxprs import Jaxpr, open_jaxpr

# Ends the name of a backward pass. Nothing else tells it from a forward one when it is lowered.
BACKWARD = "(backward)"


def name_of(jaxpr: Jaxpr) -> str:
    """The function that it was traced from."""
    return str(open_jaxpr(jaxpr).debug_info.func_name)


def called_from(inner: Any, call: Any) -> Any:
    """The source of an equation that is inlined into the place of a call."""
    known = [info.traceback for info in (inner, call) if info.traceback is not None]
    joined = known[0] + known[1] if len(known) == 2 else next(iter(known), None)
    return source_info_util.SourceInfo(joined, call.name_stack + inner.name_stack)


def unscoped(source: Any) -> Any:
    """The same source, outside every named scope."""
    return source.replace(name_stack=type(source.name_stack)())


def scoped(source: Any, name: str) -> Any:
    """The same source, inside one more named scope."""
    return source.replace(name_stack=source.name_stack.extend(name))


def caching_by_metadata_too() -> Any:
    """Otherwise the persistent cache may answer with an equal program that has other names in it."""
    return jax_config.compilation_cache_include_metadata_in_key(True)


def current_source() -> Any:
    """Python's stack now. During lowering, JAX's own current source is that of an equation."""
    return source_info_util.new_source_info().replace(traceback=xla_client.Traceback.get_traceback())


def frames(source: Any) -> Iterator[tuple[CodeType, int]]:
    """The code and instruction offset of every frame, innermost first, as far out as the enclosing trace."""
    return zip(*source.traceback.raw_frames(), strict=True) if source.traceback else iter(())


def scopes(source: Any) -> tuple[list[str], list[str]]:
    """The named scopes around an equation, and the transformations that made it, such as "transpose"."""
    stack = source.name_stack.stack
    names = [each.name for each in stack if isinstance(each, source_info_util.Scope)]
    return names, [each.name for each in stack if isinstance(each, source_info_util.Transform)]
