"""distfp8 under Transformer Engine's name, for the frameworks that import that."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import NoReturn

from distfp8.settings import notice

_NAME, _FOLDER = "transformer_engine", Path(__file__).with_name("importable")


def install_as_transformer_engine() -> None:
    """Have `import transformer_engine` give distfp8 in this process. Call it before importing what depends on that."""
    found = importlib.util.find_spec(_NAME)
    if found is not None and found.origin == str(_FOLDER / f"{_NAME}.py"):
        return
    if early := [name for name in (_NAME, "megatron.core") if name in sys.modules]:
        raise RuntimeError(
            f"{early[0]} was imported first, and would not run on distfp8. Call install_as_transformer_engine() "
            "before that import, or start the script with python -m distfp8 run."
        )
    if found is not None:
        notice(f"it stands in for the Transformer Engine at {found.origin}, which will not be imported.")
    sys.path.insert(0, str(_FOLDER))


def run_python(arguments: list[str]) -> NoReturn:
    """Become `python ARGUMENTS` with the alias, which the processes that it starts inherit."""
    install_as_transformer_engine()
    path = os.pathsep.join(filter(None, [str(_FOLDER), os.environ.get("PYTHONPATH")]))
    os.execve(sys.executable, [sys.executable, *arguments], os.environ | {"PYTHONPATH": path})
