"""Logs a profile to Weights & Biases."""

from __future__ import annotations

import pickle
from typing import Any

from syncprof.analysis.gates import gated_rate
from syncprof.errors import SyncprofError
from syncprof.profile import Profile
from syncprof.reports.chrome import export
from syncprof.reports.html import page
from syncprof.reports.view import View

_FIGURES = ("wall_s", "blocked_s", "gpu_s", "adjusted_s", "self_adjusted_s", "idle_s")
MAX_ROWS = 1000


def log(result: Any, run: Any = None) -> None:
    """`result` is a finished session or a trainer's callback; or a Profile, which has no trace to log.

    Everything goes to the run's summary, so the run's step counter stays as it is.
    """
    import wandb

    session = (
        None if isinstance(result, Profile) else getattr(result, "session", result)
    )
    profile = (
        result if isinstance(result, Profile) else getattr(session, "profile", None)
    )
    run = run or wandb.run
    if profile is None:
        raise SyncprofError(
            "there is no profile to log yet; call this once the block or the window has ended"
        )
    if run is None:
        raise SyncprofError("there is no W&B run to log to; call wandb.init() first")
    view = View(profile)
    headline = {
        name: getattr(profile, name)
        for name in (
            "verdict",
            "wall_s",
            "blocked_s",
            "gpu_busy_s",
            "step_s",
            "saving_all_s",
        )
    }
    if view.has_gpu:
        headline["syncs_per_step"] = gated_rate(profile)
    rows = [
        [
            view.where(s),
            s.function.name,
            s.text,
            s.hits,
            *(s.total(figure) for figure in _FIGURES),
        ]
        for s in view.ranked[:MAX_ROWS]
    ]
    headline["lines"] = wandb.Table(
        columns=["line", "function", "source", "hits", *_FIGURES], data=rows
    )
    headline["report"] = wandb.Html(page(profile), inject=False)
    run.summary.update(
        {
            f"syncprof/{name}": value
            for name, value in headline.items()
            if value is not None
        }
    )

    artifact = wandb.Artifact(f"syncprof-{run.id}", type="profile")
    files = {"profile.syncprof.json": profile.to_json()}
    if session and session.reply.timelines:
        files["trace.pt.trace.json"] = export(
            *pickle.loads(session.reply.timelines), profile
        )  # type: ignore[call-arg]
    for name, content in files.items():
        with artifact.new_file(name, "wb") as file:
            file.write(content)
    run.log_artifact(artifact)
