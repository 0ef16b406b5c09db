"""The private torch APIs that syncprof uses, each with a check and a fallback. The GPU trace is in gpu_trace.py.

Nothing here imports torch: it is only used once the program has imported it.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any


class Unavailable(Exception):
    """This torch, or this machine, cannot do it."""


def torch() -> Any:
    return sys.modules["torch"]


def find(module: str, *path: str) -> Any:
    """An attribute of a module that is already imported, or None."""
    found: Any = sys.modules.get(module)
    for name in path:
        found = getattr(found, name, None)
    return found


# Dynamo

_dynamo_switch: list[Callable[[Any], Any]] = []  # only where it is needed


def code_before_compiling(code: CodeType) -> CodeType | None:
    originals = find("torch._dynamo.utils", "orig_code_map")
    return originals.get(code) if originals is not None else None


def is_compiling() -> bool:
    return "torch" in sys.modules and torch().compiler.is_dynamo_compiling()


def hide_from_dynamo(code: CodeType) -> None:
    """Dynamo would otherwise compile our callbacks when they run under a compiled function."""
    frames = find("torch._C", "_dynamo", "eval_frame")
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    elif hasattr(frames, "skip_code"):
        frames.skip_code(code)
        for nested in filter(inspect.iscode, code.co_consts):
            hide_from_dynamo(nested)
        _dynamo_switch[:] = [frames.set_eval_frame]


def without_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a hidden function. Before torch 2.7, hiding does not reach its callees."""

    def call(*arguments: Any) -> Any:
        if not _dynamo_switch:
            return function(*arguments)
        before = _dynamo_switch[0](None)
        try:
            return function(*arguments)
        finally:
            _dynamo_switch[0](before)

    return call


# Devices and streams


def cuda_is_started() -> bool:
    return bool(find("torch.cuda", "_initialized"))


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Starting CUDA any earlier than the program does would break its forked workers."""
    queue = find("torch.cuda", "_queued_calls")
    if queue is None:
        raise Unavailable("this torch does not say when CUDA starts")
    queue.append((callback, []))


def stream_is_capturing() -> bool:
    return cuda_is_started() and torch().cuda.is_current_stream_capturing()


def devices_with_context() -> list[int]:
    has_context = find("torch._C", "_cuda_hasPrimaryContext") or torch().cuda.memory_reserved
    return [device for device in range(torch().cuda.device_count()) if has_context(device)]


def allocator_statistics(device: int) -> Any:
    """Four times as quick as torch.cuda.memory_stats(), which flattens and sorts it."""
    return (find("torch._C", "_cuda_memoryStats") or torch().cuda.memory_stats_as_nested_dict)(device)


def allocation_count(device: int) -> int:
    return allocator_statistics(device)["allocation"]["all"]["allocated"]


def current_device_reader() -> Callable[[], int]:
    return find("torch._C", "_cuda_getDevice") or torch().cuda.current_device


def raw_stream_reader() -> Callable[[int], int]:
    """From a device to the address of its current stream."""
    return find("torch._C", "_cuda_getCurrentRawStream") or (lambda n: torch().cuda.current_stream(n).cuda_stream)


def plain_event_type() -> Any:
    """Without the Python subclass, recording costs a third as much."""
    return find("torch._C", "_CudaEventBase") or torch().cuda.Event


def observe_out_of_memory(observer: Callable[..., None]) -> bool:
    attach = find("torch._C", "_cuda_attach_out_of_memory_observer")
    if attach:
        attach(observer)
    return bool(attach)


# The activity profiler under torch.profiler


@contextlib.contextmanager
def _quiet_kineto() -> Iterator[None]:
    was_set = "KINETO_LOG_LEVEL" in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        yield
    finally:
        if not was_set:
            del os.environ["KINETO_LOG_LEVEL"]


def prepare_kineto(cuda: bool, operators: bool) -> Callable[[], None]:
    """Returns what starts it. The thread that calls that is the one that must stop it."""
    profiler, autograd = find("torch._C", "_profiler"), torch().autograd
    try:
        kinds = profiler.ProfilerActivity
        # Asked for even before CUDA starts: after a first session without it, no later one has it.
        activities = {kinds.CUDA} & autograd._supported_activities()
        if cuda and not activities:
            raise Unavailable("this torch was built without CUPTI")
        activities |= {kinds.CPU} if operators else set()
        extras = profiler._ExperimentalConfig(enable_cuda_sync_events=True)
        config = profiler.ProfilerConfig(profiler.ProfilerState.KINETO, False, False, False, False, False, extras)
        with _quiet_kineto():
            autograd._prepare_profiler(config, activities)
    except (AttributeError, TypeError, RuntimeError) as error:
        raise Unavailable(f"torch's profiler would not start: {error}") from error
    return lambda: autograd._enable_profiler(config, activities)


def stop_kineto() -> Any:
    return torch().autograd._disable_profiler()


def program_is_profiling() -> bool:
    return bool(find("torch.autograd.profiler", "_is_profiler_enabled"))


def before_program_profiles(yield_profiler: Callable[[], bool]) -> Callable[[], None]:
    """Hook the start of torch.profiler, since a second session silently empties the first.

    `yield_profiler` says whether it stopped ours. Returns what removes the hook.
    """
    module = importlib.import_module("torch.autograd.profiler")
    prepare, enable = getattr(module, "_prepare_profiler", None), getattr(module, "_enable_profiler", None)
    if not prepare or not enable:
        raise Unavailable("this torch does not say when its profiler starts")

    def prepare_after_yielding(*arguments: Any, **keywords: Any) -> Any:
        yield_profiler()
        return prepare(*arguments, **keywords)

    def enable_after_yielding(config: Any, activities: Any, *arguments: Any) -> Any:
        if activities and yield_profiler():  # it was warming up when ours began, which undid that
            prepare(config, activities)
        return enable(config, activities, *arguments)

    vars(module).update(_prepare_profiler=prepare_after_yielding, _enable_profiler=enable_after_yielding)
    return lambda: vars(module).update(_prepare_profiler=prepare, _enable_profiler=enable)


def start_autograd_threads() -> None:
    """Any backward pass starts them. This one is on the CPU, and draws no random numbers."""
    torch().zeros((), device="cpu", requires_grad=True).backward()
