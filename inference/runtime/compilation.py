"""Compiling and running JAX programs in float64, without changing a global setting."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np

_CPU_COMPILER_OPTIONS = {
    # With YNN fusions, one program run on two threads leaks memory and takes twice as long.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_multi_thread_eigen": False,
    # Where the CPU has 512-bit vectors, they shorten a pass over the rows by a quarter.
    "xla_cpu_prefer_vector_width": 512,
    # These shorten compilation by a quarter, and programs of many small loops run no slower.
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
}
_MAX_CACHED_PROGRAMS = 64

#: An LRU cache, keyed by function, device, argument structure, argument shapes and static arguments.
_programs: OrderedDict[Any, _Program] = OrderedDict()
_tracing_lock = threading.RLock()


@contextmanager
def tracing_context() -> Iterator[None]:
    """Enable float64 and admit one thread at a time, because NumPyro keeps its handlers on a global stack."""
    with _tracing_lock, jax.enable_x64(True):
        yield


def get_default_device() -> Any:
    """Return JAX's default device for the calling thread."""
    configured = jax.config.jax_default_device  # type: ignore[attr-defined]
    return configured if isinstance(configured, jax.Device) else jax.local_devices(backend=configured)[0]


def has_accelerator() -> bool:
    """Return whether the default device is a GPU or another accelerator."""
    return get_default_device().platform != "cpu"


def copy_to_device[T](tree: T, device: Any = None) -> T:
    """Return `tree` with its arrays on `device`: by default that of its first JAX array, or JAX's default."""
    device = device or _find_device(tree)
    with jax.enable_x64(True):
        return jax.device_put(jax.tree.map(_to_array, tree), device)


class _Program:
    """A lowered computation that the first thread to need it compiles."""

    def __init__(self, lowered: jax.stages.Lowered, device: Any) -> None:
        self._lowered: Any = lowered
        self._options = _CPU_COMPILER_OPTIONS if device.platform == "cpu" else {}
        self._lock = threading.Lock()

    @property
    def is_compiled(self) -> bool:
        return self._lowered is None

    def compile(self) -> jax.stages.Compiled:
        with self._lock:
            if not self.is_compiled:
                try:
                    self._executable = self._lowered.compile(dict(self._options))
                except jax.errors.JaxRuntimeError as error:
                    # XLA removes options without notice, and these only affect speed.
                    if "No such compile option" not in str(error):
                        raise
                    self._executable = self._lowered.compile()
                self._lowered = None
            return self._executable


class JitFunction:
    """`function`, compiled once for each shape of its positional arguments and each value of its keyword arguments.

    It runs on the device of its first JAX array, or else on JAX's default device. `convert_result` is applied to
    what it returns.
    """

    def __init__(self, function: Callable[..., Any], convert_result: Callable[[Any], Any]) -> None:
        self._function = function
        self._convert_result = convert_result
        self.__doc__ = function.__doc__

    def __call__(self, *arguments: Any, **static: Any) -> Any:
        with self._lower(arguments, static) as (program, leaves):
            return self._convert_result(program.compile()(*leaves))

    def compile(self, *arguments: Any, **static: Any) -> jax.stages.Compiled:
        """Return the executable for `arguments` and `static`, without running it."""
        with self._lower(arguments, static) as (program, _):
            return program.compile()

    def precompile(self, *arguments: Any, **static: Any) -> None:
        """Trace now and compile on a background thread, for a later call with `static` and arrays like `arguments`."""
        with self._lower(arguments, static) as (program, _):
            if not program.is_compiled:
                # A compilation error is discarded here, and raised again by the later call.
                pool = ThreadPoolExecutor(1)
                pool.submit(program.compile)
                pool.shutdown(wait=False)

    @contextmanager
    def _lower(self, arguments: tuple[Any, ...], static: dict[str, Any]) -> Iterator[tuple[_Program, list[Any]]]:
        """Yield the cached program and the flattened `arguments`, under the device and precision of the program."""
        leaves, structure = jax.tree.flatten(arguments)
        leaves = [_to_array(leaf) for leaf in leaves]
        device = _find_device(leaves)
        signature = [(leaf.shape, leaf.dtype) for leaf in leaves]
        key = (self._function, device, structure, *signature, *sorted(static.items()))
        with jax.default_device(device), jax.enable_x64(True):
            with tracing_context():
                if key not in _programs:
                    flat_function = partial(_call_flat, partial(self._function, **static), structure)
                    _programs[key] = _Program(jax.jit(flat_function).lower(*leaves), device)
                    if len(_programs) > _MAX_CACHED_PROGRAMS:
                        _programs.popitem(last=False)
                _programs.move_to_end(key)
                program = _programs[key]
            yield program, leaves


def jit_on_device(function: Callable[..., Any]) -> JitFunction:
    """Return `function` as a `JitFunction` whose results stay on the device."""
    return JitFunction(function, lambda result: result)


def jit_to_numpy(function: Callable[..., Any]) -> JitFunction:
    """Return `function` as a `JitFunction` whose results are NumPy arrays."""
    return JitFunction(function, jax.device_get)


def _to_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)


def _find_device(tree: Any) -> Any:
    devices = (leaf.device for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return next(devices, None) or get_default_device()


def _call_flat(function: Callable[..., Any], structure: Any, *leaves: Any) -> Any:
    return function(*jax.tree.unflatten(structure, leaves))
