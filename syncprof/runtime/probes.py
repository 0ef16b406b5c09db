"""Watches a few functions of torch and its neighbours, for phases, ranges, steps, captures and collectives.

The recorder reports their outermost calls as it does any other, so nothing is patched.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from types import CodeType, FrameType
from typing import Any, Protocol

from syncprof.ipc import layout
from syncprof.model import steps
from syncprof.runtime import children, torch_internals
from syncprof.runtime.activities import Activities, python_threads
from syncprof.runtime.child_client import ChildClient
from syncprof.runtime.owners import Owners
from syncprof.runtime.tracing.compiled import Compiles
from syncprof.runtime.tracing.kinds import LIBRARY_IMPORT, USER_IMPORT
from syncprof.runtime.tracing.libraries import users_line
from syncprof.runtime.tracing.targets import is_users_file
from syncprof.runtime.tracing.tracer import Tracer, modules_being_called
from syncprof.runtime.tracing.weak import ByIdentity
from syncprof.unpatched import get_ident, monotonic_ns, thread_time_ns

MAX_RANGE_NAMES = 500
PATIENCE = (
    16  # steps of other optimizers before the one being counted is taken to be retired
)
_COLLECTIVES = """all_reduce all_reduce_coalesced all_gather all_gather_into_tensor all_gather_single all_gather_object
    broadcast broadcast_object_list reduce reduce_scatter reduce_scatter_tensor reduce_scatter_single gather
    gather_object scatter scatter_object_list all_to_all all_to_all_single barrier monitored_barrier send recv
    send_object_list recv_object_list init_process_group new_group destroy_process_group""".split()
_DDP, _LOADER = (
    "torch.nn.parallel.distributed:DistributedDataParallel",
    "torch.utils.data.dataloader",
)
_AUTOTUNER = "torch._inductor.runtime.triton_heuristics:CachingAutotuner"
# Each name has a method below. The first two are numbered in kinds.py.
_WATCHED: dict[str, list[str]] = {
    "user_import": [],
    "library_import": [],
    "optimizer": [],
    "closure": [],
    "range_opens": ["torch.autograd.profiler:record_function.__enter__"],
    "range_closes": ["torch.autograd.profiler:record_function.__exit__"],
    "forward": ["torch.nn.modules.module:Module._call_impl"],
    "backward": ["torch.autograd:backward", "torch.autograd:grad"],
    "data": [
        f"{_LOADER}:_BaseDataLoaderIter.__next__",
        f"{_LOADER}:DataLoader.__iter__",
    ],
    "new_loader": [f"{_LOADER}:DataLoader.__init__"],
    "stream": ["torch.cuda:set_stream"],
    "capture_begins": ["torch.cuda.graphs:CUDAGraph.capture_begin"],
    "capture_ends": ["torch.cuda.graphs:CUDAGraph.capture_end"],
    "empty_cache": [
        "torch.cuda.memory:empty_cache",
        "torch.accelerator.memory:empty_cache",
    ],
    "collective": [
        *(f"torch.distributed.distributed_c10d:{name}" for name in _COLLECTIVES),
        *(f"{_DDP}.__init__", f"{_DDP}._pre_forward"),
    ],
    "checkpoint": [
        *(
            "torch.serialization:save",
            "torch.serialization:load",
            "safetensors.torch:save_file",
        ),
        *(
            "safetensors.torch:load_file",
            "torch.distributed.checkpoint.state_dict_saver:save",
        ),
        *(
            "transformers.trainer:Trainer._save_checkpoint",
            "transformers.modeling_utils:PreTrainedModel.save_pretrained",
        ),
        *(
            f"{name}.trainer.trainer:Trainer.save_checkpoint"
            for name in ("lightning.pytorch", "pytorch_lightning")
        ),
    ],
    "compile": [
        *(
            "torch._dynamo.convert_frame:_compile",
            "torch._inductor.compile_fx:compile_fx_inner",
        ),
        *(
            f"{_AUTOTUNER}.autotune_to_one_config",
            f"{_AUTOTUNER}.precompile",
            "triton.compiler.compiler:compile",
        ),
    ],
    "graph": ["torch._inductor.compile_fx:compile_fx"],
    "wrapper": ["torch._inductor.output_code:CompiledFxGraph.post_compile"],
    "signal": ["signal:signal"],
    "ray_shutdown": [],
    "early_launch": ["torch.cuda:_sleep"],
    "fetch": [
        f"torch.utils.data._utils.fetch:_{kind}DatasetFetcher.fetch"
        for kind in ("Map", "Iterable")
    ],
    "child": [
        "subprocess:Popen._execute_child",
        "multiprocessing.process:BaseProcess.start",
    ],
    "child_exit": ["multiprocessing.process:BaseProcess._bootstrap"],
    "hand_over": [
        "threading:Thread.start",
        "concurrent.futures.thread:_WorkItem.__init__",
    ],
    "pool_job": ["concurrent.futures.thread:_WorkItem.run"],
}
_NUMBERS = {name: number for number, name in enumerate(_WATCHED, 1)}
_BY_NAME: dict[str, list[tuple[int, str, list[str]]]] = defaultdict(list)


def watch(probe: str, path: str) -> None:
    module, _, name = path.partition(":")
    _BY_NAME[name.rpartition(".")[2]].append((_NUMBERS[probe], module, name.split(".")))


for _probe, _paths in _WATCHED.items():
    for _path in _paths:
        watch(_probe, _path)


def _code_of(function: Any) -> CodeType | None:
    for _ in range(8):
        function = getattr(function, "__wrapped__", None) or getattr(
            function, "func", function
        )
    code = getattr(function, "__code__", None)
    if code is None and callable(function):
        code = getattr(type(function).__call__, "__code__", None)
    return code if isinstance(code, CodeType) else None


class ProbeListener(Protocol):
    child: ChildClient | None

    def on_step(self, key: int, start: int = 0) -> None: ...
    def on_mark(self, tag: str) -> None: ...
    def on_pass(self, is_backward: bool) -> None: ...
    def on_empty_cache(self, entering: bool) -> None: ...
    def on_collective(self) -> bool: ...
    def arm_signals(self) -> None: ...
    def on_ray_shutdown(self) -> None: ...


class Probes:
    tracer: Tracer  # which needs our callbacks to be made

    def __init__(
        self,
        activities: Activities,
        owners: Owners,
        send: Callable[..., None],
        listener: ProbeListener,
    ) -> None:
        self._activities = activities
        self._owners = owners
        self._send = send
        self._listener = listener
        self._handlers = [None, *(getattr(self, f"_on_{name}") for name in _WATCHED)]
        self._closures: ByIdentity[bool] = ByIdentity()
        self._range_numbers: dict[str, int] = {}
        self._module_keys: dict[str, int] = {}
        self._began: dict[
            tuple[int, int], int
        ] = {}  # (thread, activity): a clock's reading
        self._optimizer = self._other_optimizer_steps = 0
        self._loader_places: ByIdentity[tuple[str, int]] = ByIdentity()
        self._told: set[object] = set()
        self._threads: list[int] = []
        self._has_met_autograd = False
        self._known_breaks = len(torch_internals.graph_breaks())

    def number_of(self, code: CodeType, frame: FrameType) -> int:
        name = code.co_name
        if name == "<module>":
            module = frame.f_globals
            if module.get("__name__") != "__main__" and getattr(
                module.get("__spec__"), "_initializing", False
            ):
                return (
                    USER_IMPORT if is_users_file(code.co_filename) else LIBRARY_IMPORT
                )
        elif name == "wrapper" and code.co_filename == torch_internals.find(
            "torch.optim.optimizer", "__file__"
        ):
            return _NUMBERS["optimizer"] if "profile_name" in code.co_varnames else 0
        for number, module_name, path in _BY_NAME.get(name, ()):
            is_moot = (
                number == _NUMBERS["early_launch"] and torch_internals.cuda_is_started()
            )
            if (
                not is_moot
                and _code_of(torch_internals.find(module_name, *path)) is code
            ):
                return number
        return _NUMBERS["closure"] if self._closures.get(code) else 0

    def on_probe(self, number: int, entering: bool, frame: FrameType) -> None:
        self._handlers[number](entering, frame)  # type: ignore[misc]

    def _tell_once(self, *message: Any) -> None:
        if message not in self._told and len(self._told) < 1000:
            self._told.add(message)
            self._send(*message)

    def note(self, activity: int, entering: bool) -> None:
        self._activities.note(activity, entering)
        self.tracer.recorder.mark(activity, entering)

    def _phase(self, activity: int, entering: bool, frame: FrameType) -> bool:
        """Says whether it is the program's own, and not part of a backward pass or of compiling."""
        if self._activities.backward_caller() or self._activities.is_in(layout.COMPILE):
            return False
        if entering:
            self.tracer.learn_the_way_to(frame)
        self._listener.on_mark("phase")
        self.note(activity, entering)
        return True

    def _on_user_import(self, entering: bool, frame: FrameType) -> None:
        """The recorder itself takes no call under it for a step."""

    def _on_library_import(self, entering: bool, frame: FrameType) -> None:
        self.note(layout.IMPORT, entering)

    def _on_optimizer(self, entering: bool, frame: FrameType) -> None:
        arguments, keywords = (
            frame.f_locals.get("args") or (None,),
            frame.f_locals.get("kwargs") or {},
        )
        if entering and (
            closure := _code_of(keywords.get("closure", [*arguments, None][1]))
        ):
            if not self._closures.get(closure):
                self._closures.set(closure, True)
                self.tracer.reselect([closure])
        if not self._phase(layout.OPTIMIZER, entering, frame):
            return
        if entering:
            if id(arguments[0]) != self._optimizer:
                self._tell_once(
                    "optimizer",
                    *torch_internals.describe_optimizer(arguments[0]),
                    *users_line(frame),
                )
            return
        self._other_optimizer_steps += 1
        if (
            self._optimizer in (0, id(arguments[0]))
            or self._other_optimizer_steps > PATIENCE
        ):
            self._optimizer, self._other_optimizer_steps = id(arguments[0]), 0
            self._listener.on_step(steps.OPTIMIZER)

    def _on_closure(self, entering: bool, frame: FrameType) -> None:
        if self._activities.is_in(layout.OPTIMIZER):
            self._phase(layout.CLOSURE, entering, frame)

    def _range(self, entering: bool, frame: FrameType) -> None:
        name = frame.f_locals["self"].name
        if name.startswith(("Optimizer.", "enumerate(DataLoader)")):
            return
        name = (name.rstrip("0123456789").removesuffix("#") if "#" in name else name)[
            :200
        ]
        if (
            name not in self._range_numbers
            and len(self._range_numbers) < MAX_RANGE_NAMES
        ):
            self._range_numbers[name] = len(self._range_numbers) + 1
            self._send("range", self._range_numbers[name], str(name))
        if number := self._range_numbers.get(name):
            self._listener.on_mark("range")
            self.tracer.recorder.mark(layout.RANGE, number if entering else -number)

    def _on_range_opens(self, entering: bool, frame: FrameType) -> None:
        if entering:
            self._range(True, frame)

    def _on_range_closes(self, entering: bool, frame: FrameType) -> None:
        if entering:
            self._range(False, frame)

    def _pass(self, activity: int, key: int, entering: bool) -> None:
        if entering:
            self._began[get_ident(), activity] = monotonic_ns()
        elif start := self._began.pop((get_ident(), activity), 0):
            self._listener.on_pass(activity == layout.BACKWARD)
            self._listener.on_step(key, start)

    def _on_forward(self, entering: bool, frame: FrameType) -> None:
        # A module that a loader or a backward pass calls is part of that.
        if self._activities.is_in(
            layout.DATA, layout.BACKWARD, layout.IMPORT
        ) or not self._phase(layout.FORWARD, entering, frame):
            return
        name = type(frame.f_locals["self"]).__name__
        if name not in self._module_keys:
            self._module_keys[name] = min(
                steps.FIRST_MODULE_KEY + len(self._module_keys),
                steps.FIRST_CALL_KEY - 1,
            )
            self._send("step_name", self._module_keys[name], name)
            device = torch_internals.unmeasured_device(frame.f_locals["self"])
            if device:
                self._tell_once("unmeasured_device", device)
        self._pass(layout.FORWARD, self._module_keys[name], entering)

    def _on_backward(self, entering: bool, frame: FrameType) -> None:
        if not self._phase(layout.BACKWARD, entering, frame):
            return
        ident = get_ident()
        if self._owners.set_in_backward(entering):
            self.tracer.recorder.forget_owners()
        if entering:
            self._meet_autograd_threads()
            self._activities.backward_callers[ident] = self.tracer.recorder.position()[
                0
            ]
        else:
            self._activities.backward_callers.pop(ident, None)
        # On the CPU, DDP waits for its peers inside backward(), which shows as time without CPU use.
        if not torch_internals.cuda_is_started() and self._listener.on_collective():
            self._note_peer_wait(
                layout.PEER_WAIT, entering, monotonic_ns() - thread_time_ns()
            )
        if not self._activities.is_in(layout.FORWARD):
            self._pass(layout.BACKWARD, steps.BACKWARD, entering)

    def _meet_autograd_threads(self) -> None:
        if (threads := python_threads()) != self._threads:
            self._threads = threads
            self._send("python_threads", threads)
        # Before Python 3.12 a thread needs its own trace function, and autograd starts its threads lazily.
        if (
            not (self._has_met_autograd or self.tracer.hook.covers_all_threads)
            and torch_internals.cuda_is_started()
        ):
            self._has_met_autograd = True
            torch_internals.start_autograd_threads()
            self.tracer.hook.reach_new_threads()

    def _on_data(self, entering: bool, frame: FrameType) -> None:
        self._phase(layout.DATA, entering, frame)
        if entering and frame.f_code.co_name == "__iter__":
            loader = frame.f_locals["self"]
            pins = (
                bool(loader.pin_memory)
                and torch_internals.torch().backends.cuda.is_built()
            )
            self._tell_once(
                "loader",
                int(loader.num_workers),
                pins,
                *(self._loader_places.get(loader) or ("", 0)),
            )
        elif entering and not self._loader_places.get(
            iterator := frame.f_locals["self"]
        ):
            self._loader_places.set(
                iterator, ("", 0)
            )  # it may have been made before recording began
            self._tell_once(
                "loader",
                int(getattr(iterator, "_num_workers", 0)),
                bool(getattr(iterator, "_pin_memory", 0)),
                "",
                0,
            )

    def _on_new_loader(self, entering: bool, frame: FrameType) -> None:
        if entering:
            self._loader_places.set(frame.f_locals["self"], users_line(frame))

    def _on_collective(self, entering: bool, frame: FrameType) -> None:
        self._listener.on_collective()
        if not entering and torch_internals.has_subgroups():
            self._tell_once("subgroups")
        self._note_peer_wait(layout.COLLECTIVE, entering, monotonic_ns())

    def _note_peer_wait(self, activity: int, entering: bool, clock: int) -> None:
        key = get_ident(), activity
        if entering:
            self._began[key] = clock
        elif key in self._began:
            self.tracer.recorder.mark(
                layout.PEER_WAIT, max(clock - self._began.pop(key), 0)
            )

    def _on_checkpoint(self, entering: bool, frame: FrameType) -> None:
        if entering:
            self.tracer.learn_the_way_to(frame, is_new=True)
        self.note(layout.CHECKPOINT, entering)

    def _on_compile(self, entering: bool, frame: FrameType) -> None:
        self.note(layout.COMPILE, entering)
        key = get_ident(), layout.COMPILE
        if entering:
            self._began[key] = monotonic_ns()
        elif key in self._began:
            self._compiles.on_compiled(
                frame, (monotonic_ns() - self._began.pop(key)) / 1e9
            )

    def _on_graph(self, entering: bool, frame: FrameType) -> None:
        if entering:
            self._compiles.on_graph(
                frame, self.tracer.modules, modules_being_called(frame)
            )

    def _on_wrapper(self, entering: bool, frame: FrameType) -> None:
        if entering:
            self._compiles.on_wrapper(frame)

    @cached_property
    def _compiles(self) -> Compiles:
        return Compiles(self._send, self.tracer.selection.sources, self._known_breaks)

    def _on_stream(self, entering: bool, frame: FrameType) -> None:
        if entering:
            self._listener.on_mark("stream")

    def _on_capture_begins(self, entering: bool, frame: FrameType) -> None:
        if entering:
            self._listener.on_mark("capture")
            self._activities.is_capturing = True
            self.note(layout.CAPTURE, True)

    def _on_capture_ends(self, entering: bool, frame: FrameType) -> None:
        self._activities.is_capturing = entering
        if not entering:
            self.note(layout.CAPTURE, False)

    def _on_empty_cache(self, entering: bool, frame: FrameType) -> None:
        self._listener.on_empty_cache(entering)

    def _on_signal(self, entering: bool, frame: FrameType) -> None:
        if not entering:
            self._listener.arm_signals()

    def _on_ray_shutdown(self, entering: bool, frame: FrameType) -> None:
        if entering:
            self._listener.on_ray_shutdown()

    def _on_early_launch(self, entering: bool, frame: FrameType) -> None:
        """It starts the driver without telling torch, and its kernel would come before our recording."""
        if entering and not torch_internals.cuda_is_started():
            with contextlib.suppress(
                RuntimeError, AssertionError
            ):  # the program is about to meet its own
                torch_internals.torch().cuda.init()
        elif not entering:
            self.tracer.reselect([frame.f_code])

    def _on_fetch(self, entering: bool, frame: FrameType) -> None:
        child = self._listener.child
        if not child or not torch_internals.is_loader_worker():
            return
        if entering:
            fetcher, indices = (
                frame.f_locals["self"],
                frame.f_locals["possibly_batched_index"],
            )
            self.tracer.follow_dataset(fetcher.dataset, frame)
            child.begin_batch(
                len(indices) if fetcher.auto_collation and type(indices) is list else 1
            )
        else:
            child.end_batch()

    def _on_child(self, entering: bool, frame: FrameType) -> None:
        if not entering and (started := children.users_python(frame)):
            self._send("started", *started)

    def _on_child_exit(self, entering: bool, frame: FrameType) -> None:
        """multiprocessing ends a forked child without running its exit handlers."""
        if not entering and self._listener.child:
            self._listener.child.leave(
                "error" if frame.f_locals.get("exitcode") else "ok"
            )

    def _on_hand_over(self, entering: bool, frame: FrameType) -> None:
        if entering and self._owners.has_open:
            self._owners.hand_over(frame.f_locals["self"])

    def _on_pool_job(self, entering: bool, frame: FrameType) -> None:
        if entering and self._owners.has_open:
            self._owners.begin_job(frame.f_locals["self"])
