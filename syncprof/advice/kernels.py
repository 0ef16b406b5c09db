"""Advice about the GPU's own work. A saving is the replay's, with the factors of analysis/changes.py."""

from __future__ import annotations

from collections.abc import Iterator

from syncprof.advice.context import AdviceContext
from syncprof.profile import Advice


def _offer(
    context: AdviceContext, code: str, what: str, change: str, **more: object
) -> Iterator[Advice]:
    if code in context.observed.savings:
        touched = context.observed.touched[code]
        evidence = f"The GPU spends {context.time(touched.total())} on {what}."
        yield context.advice(
            code,
            context.users_place(context.top(touched)),
            evidence,
            change,
            context.observed.savings[code],
            **more,
        )


def tf32(context: AdviceContext) -> Iterator[Advice]:
    change = context.for_trainer(
        'Add torch.set_float32_matmul_precision("high") before the loop.',
        "Pass TrainingArguments(tf32=True).",
    )
    yield from _offer(
        context,
        "tf32",
        "float32 products that use no tensor cores",
        change,
        alters_results=True,
        group="precision",
    )


def autocast(context: AdviceContext) -> Iterator[Advice]:
    if context.observed.capability >= (8, 0):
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
        context,
        "autocast",
        "products of float32 tensors",
        context.for_trainer(*changes),
        alters_results=True,
        group="precision",
    )


def attention(context: AdviceContext) -> Iterator[Advice]:
    place = context.top(context.observed.touched["attention"])
    change = "Replace the product, softmax and product with torch.nn.functional.scaled_dot_product_attention."
    if not context.is_editable(place):
        change = (
            'Load the model with attn_implementation="sdpa".'
            if "transformers" in place[0]
            else (
                "Use a model that calls scaled_dot_product_attention; "
                "for nn.MultiheadAttention, pass need_weights=False."
            )
        )
    yield from _offer(
        context,
        "attention",
        "the scores between attention's two products",
        change,
        alters_results=True,
    )


def channels_last(context: AdviceContext) -> Iterator[Advice]:
    change = "Convert the model and its inputs once, with .to(memory_format=torch.channels_last)."
    yield from _offer(
        context,
        "channels-last",
        "converting between memory layouts for convolutions",
        change,
    )


def fuse(context: AdviceContext) -> Iterator[Advice]:
    place = context.top(context.observed.touched["fuse"])
    function = context.function_at(place)
    if function and function.kind == "compiled":
        return
    is_named = function and context.is_editable(place) and function.name != "<module>"
    change = (
        f"Put @torch.compile on {function.name} at {context.short((function.file, function.first_line))}."
        if function and is_named
        else "Run this under torch.compile."
    )
    if context.profile.modules and function and not function.name.endswith("forward"):
        change, is_named = "Compile the model: model = torch.compile(model).", False
    change = (
        change
        if is_named
        else context.for_trainer(change, "Pass TrainingArguments(torch_compile=True).")
    )
    yield from _offer(
        context,
        "fuse",
        "chains of elementwise kernels, each of which passes over memory again",
        change,
        alters_results=True,
        group="launches",
    )


def fused_optimizer(context: AdviceContext) -> Iterator[Advice]:
    for name, _, *place in [
        optimizer for optimizer in context.observed.optimizers if optimizer[1] is False
    ][:1]:
        step = context.top(context.observed.touched["fused-optimizer"])
        step = step if step[0] else (str(place[0]), int(str(place[1])))
        # Fewer launches are less host time too, which the replay keeps as it was.
        idle = min(context.observed.idle_at["launch"][step], context.budget["launch"])
        usual, best = context.observed.savings.get("fused-optimizer", (0, 0))
        gpu = context.observed.touched["fused-optimizer"].total()
        evidence = (
            f"{name} takes {context.time(gpu)} on the GPU, in many kernels"
            + f", and keeps it waiting for {context.time(idle)}" * (idle > gpu / 5)
        )
        change = context.for_trainer(
            f"Pass fused=True to {name}.",
            'Pass TrainingArguments(optim="adamw_torch_fused").',
        )
        yield context.advice(
            "fused-optimizer",
            context.users_place(step),
            f"{evidence}.",
            change,
            (usual + 0.3 * idle, best + idle),
            alters_results=True,
        )


RULES = tf32, autocast, attention, channels_last, fuse, fused_optimizer
