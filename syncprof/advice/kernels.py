"""Advice about the GPU's own work. A saving is the replay's, with the factors of analysis/changes.py."""

from __future__ import annotations

from collections.abc import Iterator

from syncprof.advice.case import Case
from syncprof.profile import Advice


def _offer(
    case: Case, code: str, what: str, change: str, **more: object
) -> Iterator[Advice]:
    if code in case.findings.savings:
        touched = case.findings.touched[code]
        evidence = f"The GPU spends {case.time(touched.total())} on {what}."
        yield case.advice(
            code,
            case.users_place(case.top(touched)),
            evidence,
            change,
            case.findings.savings[code],
            **more,
        )


def tf32(case: Case) -> Iterator[Advice]:
    change = case.for_trainer(
        'Add torch.set_float32_matmul_precision("high") before the loop.',
        "Pass TrainingArguments(tf32=True).",
    )
    yield from _offer(
        case,
        "tf32",
        "float32 products that use no tensor cores",
        change,
        alters_results=True,
        group="precision",
    )


def autocast(case: Case) -> Iterator[Advice]:
    if case.findings.capability >= (8, 0):
        changes = (
            'Run the forward pass under torch.autocast("cuda", torch.bfloat16).',
            "Pass TrainingArguments(bf16=True).",
            'Pass Trainer(precision="bf16-mixed").',
        )
    else:
        changes = (
            'Run the forward pass under torch.autocast("cuda", torch.float16), with a GradScaler.',
            "Pass TrainingArguments(fp16=True).",
            'Pass Trainer(precision="16-mixed").',
        )
    yield from _offer(
        case,
        "autocast",
        "products of float32 tensors",
        case.for_trainer(*changes),
        alters_results=True,
        group="precision",
    )


def attention(case: Case) -> Iterator[Advice]:
    place = case.top(case.findings.touched["attention"])
    change = "Replace the product, softmax and product with torch.nn.functional.scaled_dot_product_attention."
    if not case.is_editable(place):
        change = (
            'Load the model with attn_implementation="sdpa".'
            if "transformers" in place[0]
            else (
                "Use a model that calls scaled_dot_product_attention; "
                "for nn.MultiheadAttention, pass need_weights=False."
            )
        )
    yield from _offer(
        case,
        "attention",
        "the scores between attention's two products",
        change,
        alters_results=True,
    )


def channels_last(case: Case) -> Iterator[Advice]:
    change = "Convert the model and its inputs once, with .to(memory_format=torch.channels_last)."
    yield from _offer(
        case,
        "channels-last",
        "converting between memory layouts for convolutions",
        change,
    )


def fuse(case: Case) -> Iterator[Advice]:
    place = case.top(case.findings.touched["fuse"])
    function = case.function_at(place)
    if function and function.kind == "compiled":
        return
    is_named = function and case.is_editable(place) and function.name != "<module>"
    change = (
        f"Put @torch.compile on {function.name} at {case.short((function.file, function.first_line))}."
        if function and is_named
        else "Run this under torch.compile."
    )
    if case.profile.modules and function and not function.name.endswith("forward"):
        change, is_named = "Compile the model: model = torch.compile(model).", False
    change = (
        change
        if is_named
        else case.for_trainer(change, "Pass TrainingArguments(torch_compile=True).")
    )
    yield from _offer(
        case,
        "fuse",
        "chains of elementwise kernels, each of which passes over memory again",
        change,
        alters_results=True,
        group="launches",
    )


def fused_optimizer(case: Case) -> Iterator[Advice]:
    for name, _, *place in [
        optimizer for optimizer in case.findings.optimizers if optimizer[1] is False
    ][:1]:
        step = case.top(case.findings.touched["fused-optimizer"])
        step = step if step[0] else (str(place[0]), int(str(place[1])))
        # Fewer launches are less host time too, which the replay keeps as it was.
        idle = min(case.findings.idle_at["launch"][step], case.budget["launch"])
        usual, best = case.findings.savings.get("fused-optimizer", (0, 0))
        gpu = case.findings.touched["fused-optimizer"].total()
        evidence = (
            f"{name} takes {case.time(gpu)} on the GPU, in many kernels"
            + f", and keeps it waiting for {case.time(idle)}" * (idle > gpu / 5)
        )
        change = case.for_trainer(
            f"Pass fused=True to {name}.",
            'Pass TrainingArguments(optim="adamw_torch_fused").',
        )
        yield case.advice(
            "fused-optimizer",
            case.users_place(step),
            f"{evidence}.",
            change,
            (usual + 0.3 * idle, best + idle),
            alters_results=True,
        )


RULES = tf32, autocast, attention, channels_last, fuse, fused_optimizer
