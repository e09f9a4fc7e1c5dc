"""The C++ memory planner, adapted to Hub names and to Python's containers."""

from __future__ import annotations

import json
import os
from typing import Any

from fulmen import _core
from fulmen.companions import locate_companions
from fulmen.hub import resolve_config
from fulmen.settings import read_settings


def plan(model: str | os.PathLike[str], *, revision: str | None = None, **settings: Any) -> dict[str, Any]:
    """What `fulmen plan --json` prints, for a config file, a folder or a Hub name. See docs/memory.md."""
    return plan_with(model, *read_settings(_core.PlanSettings(), {"revision": revision, **settings}))


def plan_with(model: str | os.PathLike[str], settings: _core.PlanSettings, revision: str | None) -> dict[str, Any]:
    locate_companions(settings, model, resolve_config)
    result: dict[str, Any] = json.loads(_core.plan_memory(resolve_config(model, revision=revision), settings))
    return result
