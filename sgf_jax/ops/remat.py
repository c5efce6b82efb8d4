"""Rematerialization (gradient checkpointing): a block saves only its input, and runs again in the backward pass."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

import flax.linen as nn
import jax

_is_remat_enabled = jax.make_user_context(default_value=False)  # part of jit's cache key


def use_remat(enabled: bool) -> AbstractContextManager[None]:
    """Returns a context that enables or disables rematerialization for the methods that `maybe_remat` decorates."""
    return _is_remat_enabled(enabled)


def maybe_remat[Method: Callable[..., Any]](call: Method) -> Method:
    """Decorates a module's `__call__`, so that it is rematerialized if `use_remat` has enabled that.

    Positional arguments must be arrays. Keyword arguments, such as `train`, are static. Parameter names and results are
    the same either way.
    """

    @functools.wraps(call)
    def wrapper(module: nn.Module, *arrays: Any, **static_arguments: Any) -> Any:
        def method(module: nn.Module, *arrays: Any) -> Any:
            return call(module, *arrays, **static_arguments)

        if _is_remat_enabled.value:
            return nn.remat(method)(module, *arrays)
        return method(module, *arrays)

    return cast(Method, wrapper)
