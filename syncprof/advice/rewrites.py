"""The fix for one sync: a library's own switch, or the rewrite of the user's expression."""

from __future__ import annotations

import re

from syncprof.model.ownership import USER, owner_of
from syncprof.model.source import unversioned_name
from syncprof.model.timeline import Site

_PIN_FOR_TRAINER = 'Pass TrainingArguments(accelerator_config={"non_blocking": True}), with dataloader_pin_memory=True.'
_LIGHTNING = r"(lightning/pytorch|pytorch_lightning)/"
# The sync's kind, a function on the way to it as "file:function", its expression, and the switch. The first match wins.
LIBRARY_RULES = [
    (
        "",
        r"^\S*transformers/trainer\.py:",
        r"isnan|isinf",
        "Pass TrainingArguments(logging_nan_inf_filter=False).",
    ),
    (
        "",
        r"transformers/trainer\.py:_maybe_log_save_evaluate",
        "",
        "Log less often: raise TrainingArguments(logging_steps=...).",
    ),
    (
        "upload|pageable",
        r"transformers/trainer\.py:_prepare_input",
        "",
        _PIN_FOR_TRAINER,
    ),
    (
        "",
        r"transformers/trainer\.py:\w*(input_tokens|num_tokens)",
        "",
        "Pass TrainingArguments(include_num_input_tokens_seen=False).",
    ),
    (
        "upload|pageable",
        r"accelerate/utils/operations\.py:send_to_device",
        "",
        "Pass Accelerator(dataloader_config=DataLoaderConfiguration(non_blocking=True)), "
        "and pin_memory=True to the DataLoader.",
    ),
    (
        "",
        r"transformers/(masking_utils|modeling_attn_mask_utils)\.py:\w*(packed|position)",
        "",
        "Pass use_cache=True or an attention_mask, so that the model does not look for packed sequences.",
    ),
    (
        "",
        r"transformers/(masking_utils|modeling_attn_mask_utils)\.py:",
        "",
        'Load the model with attn_implementation="eager" or "flex_attention", whose masks are built without a check.',
    ),
    (
        "",
        r"transformers/generation/",
        "",
        "generate() asks the GPU after each token whether it has finished, "
        "and has no switch for that: generate larger batches.",
    ),
    (
        "read|download",
        _LIGHTNING + r"callbacks/progress/",
        "",
        "Log with prog_bar=False, or pass TQDMProgressBar(refresh_rate=50).",
    ),
    (
        "upload",
        _LIGHTNING + r"core/module\.py:(log|__to_tensor)",
        "",
        "Give self.log() a tensor that is on the GPU, not a Python number.",
    ),
    (
        "",
        _LIGHTNING + r"trainer/connectors/logger_connector/result\.py:",
        "",
        "Log less: call self.log() only every N batches, with on_epoch=False.",
    ),
    (
        "read|download",
        _LIGHTNING + r"trainer/connectors/logger_connector/",
        "",
        "Raise Trainer(log_every_n_steps=...).",
    ),
    (
        "upload|pageable",
        r"lightning\w*/(fabric/)?utilities/apply_func\.py:",
        "",
        "Pass pin_memory=True to the DataLoader.",
    ),
    (
        "",
        r"torch/amp/grad_scaler\.py:",
        "",
        "Use a fused optimizer (fused=True), or bfloat16 with no GradScaler.",
    ),
    (
        "",
        r"torch/nn/utils/clip_grad\.py:",
        "",
        "Pass error_if_nonfinite=False to clip_grad_norm_.",
    ),
    (
        "read|branch",
        r"torch/optim/\w+\.py:",
        "",
        "Pass fused=True or capturable=True to the optimizer, so that it reads no value back.",
    ),
    (
        "",
        r"torch/nn/parallel/distributed\.py:",
        "",
        "Pass find_unused_parameters=False or static_graph=True to DistributedDataParallel.",
    ),
    (
        "",
        r"torch/serialization\.py:_?(save|load)",
        "",
        "Save or load less often, or in the background.",
    ),
]
_NUMBER = r"-?\d[\d._e-]*|True|False"


def _library_fix(kind: str, site: Site, under_trainer: bool) -> str | None:
    callers = "\n".join(
        f"{a}:{b}"
        for a, b in site.callers or [(site.file, "".join(site.functions[:1]))]
    )
    for kinds, function, expression, fix in LIBRARY_RULES:
        if (
            re.match(kinds, kind)
            and re.search(function, callers)
            and re.search(expression, site.expression)
        ):
            return _PIN_FOR_TRAINER if under_trainer and "Accelerator(" in fix else fix
    return None


def _own_fix(kind: str, expression: str, statement: str) -> str | None:
    if kind == "upload":
        if found := re.search(r"^(.*[\[,] ?)\[(-?\d+)\]([\],].*)$", expression):
            stop = int(found[2]) + 1 or ""
            return (
                f"Use a slice, {found[1]}{found[2]}:{stop}{found[3]}: "
                "a Python list as an index is uploaded each time."
            )
        if re.search(r"[\[,] ?\[.*\]$", expression):
            return "Use a slice, or an index tensor that is made once and kept on the device."
        if found := re.fullmatch(
            rf"torch\.(?:as_)?tensor\((\[?)({_NUMBER})\]?, *(.*)\)", expression
        ):
            return f"Use torch.full({'(1,)' if found[1] else '()'}, {found[2]}, {found[3]}), which uploads nothing."
        if re.match(r"torch\.(as_)?tensor\(", expression):
            return (
                "Make this tensor once, before the loop; "
                "for a changing number, use torch.full((), value, device=...)."
            )
        if found := re.fullmatch(
            r"torch\.(zeros|ones|arange|randn?|randint|full|eye|linspace)\((.*?)\)\.(?:cuda\(\)|to\((\w[\w.]*|.cuda.)\))",
            expression,
        ):
            return f"Create it on the device: torch.{found[1]}({found[2]}, device={found[3] or repr('cuda')})."
        if (
            found := re.fullmatch(r"(.*\.(?:to|cuda)\()(.*)\)", expression)
        ) and "non_blocking" not in expression:
            return f"Use {found[1]}{found[2]}{', ' * bool(found[2])}non_blocking=True), from pinned memory."
    value = re.fullmatch(r"(.+)\.item\(\)|float\((.+)\)", expression)
    if kind == "read" and value and (name := value[1] or value[2]):
        if re.search(r"\.append\(|\bfor\b.*\bin\b.*\]", statement):
            return f"Keep {name}.detach() in the list, and read them all at once later: torch.stack(values).tolist()."
        if "+=" in statement:
            return f"Add {name}.detach() instead, and call .item() on the total when it is needed."
    if kind == "branch" and statement.startswith("assert"):
        return f"Use torch._assert_async({expression}), which checks on the GPU."
    if kind == "branch" and re.search(r"isnan|isinf|isfinite", expression):
        return "Check every N steps, or keep the value safe on the GPU with torch.nan_to_num or torch.where."
    return None


def fix_of(
    kind: str, site: Site, statement: str, usual: str | None, under_trainer: bool
) -> str | None:
    """`statement` is the user's own, and `usual` the fix for any sync of that kind."""
    if usual is None or not site.file:
        return usual
    if owner_of(unversioned_name(site.file)) == USER:
        return _own_fix(kind, site.expression, statement) or usual
    if fix := _library_fix(kind, site, under_trainer):
        return fix
    if kind in ("library-check", "distributed", "allocator"):
        return usual
    library = (
        re.split(r"-packages[/\\]", site.file)[-1].replace("\\", "/").partition("/")[0]
        or "a library"
    )
    return f"It is inside {library}, where syncprof knows no switch for it: make the call that leads there less often."
