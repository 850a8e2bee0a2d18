"""Having each Python process of a user's command run preload/sitecustomize.py first."""

import os
from pathlib import Path

_FOLDER = Path(__file__).with_name("preload")


def environment(job: str, notes: Path) -> dict[str, str]:
    notes.mkdir()
    path = os.pathsep.join(filter(None, [str(_FOLDER), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "RTKERNELS_PRELOAD": f"{job}:{notes}"}
