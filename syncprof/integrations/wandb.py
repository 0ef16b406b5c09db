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

_HEADLINE = "verdict", "wall_s", "blocked_s", "gpu_busy_s", "step_s", "saving_all_s"
_FIGURES = ("wall_s", "blocked_s", "gpu_s", "adjusted_s", "self_adjusted_s", "idle_s")
MAX_ROWS = 1000


def log(result: Any, run: Any = None) -> None:
    """Log a finished session, a trainer's callback, or a Profile, which has no trace to
    log.

    Everything goes to the run's summary, so the run's step counter stays as it is.
    """
    import wandb

    session = None
    profile = result
    if not isinstance(result, Profile):
        session = getattr(result, "session", result)
        profile = getattr(session, "profile", None)
    run = run or wandb.run
    if profile is None:
        raise SyncprofError(
            "there is no profile to log yet; call this once the block or the window has ended"
        )
    if run is None:
        raise SyncprofError("there is no W&B run to log to; call wandb.init() first")
    view = View(profile)
    headline = {name: getattr(profile, name) for name in _HEADLINE}
    if view.has_gpu:
        headline["syncs_per_step"] = gated_rate(profile)
    rows = []
    for statement in view.ranked[:MAX_ROWS]:
        row = [
            view.where(statement),
            statement.function.name,
            statement.text,
            statement.hits,
        ]
        rows.append(row + [statement.total(figure) for figure in _FIGURES])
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
        timelines, stacks = pickle.loads(session.reply.timelines)
        files["trace.pt.trace.json"] = export(timelines, stacks, profile)
    for name, content in files.items():
        with artifact.new_file(name, "wb") as file:
            file.write(content)
    run.log_artifact(artifact)
