"""Writes docs/settings.md from the declarations of the environment variables."""

from pathlib import Path
from typing import Any

from distfp8.settings import REGISTRY
from userbuffers.settings import Setting

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
INTRODUCTION = """\
# Settings

<!-- Written by scripts/settings_page.py. Change the declarations, then run it again. -->

Every setting is an environment variable. Those that Transformer Engine also has keep its names.

- A bad value raises an error that names the variable. An empty value means the default.
- Booleans take `0` and `1`, `true` and `false`, or `on` and `off`, in any case.
- An `NVTE_*`, `DISTFP8_*` or `USERBUFFERS_*` variable that is set but not listed here gets one notice on import.
- Build variables are read when the package is [installed](install.md).
"""


def shown(default: Any) -> str:
    if default is None:
        return "unset"
    if isinstance(default, list):
        return f"`{';'.join(default)}`"
    return f"`{default:g}`" if isinstance(default, bool | float) else f"`{default}`"


def row(setting: Setting[Any]) -> str:
    meaning = setting.help + (" The ranks of a group must agree on it." if setting.collective else "")
    return f"| `{setting.name}` | {setting.kind.expects} | {shown(setting.default)} | {meaning} |\n"


def render() -> str:
    areas: dict[str, str] = {}
    for setting in REGISTRY.values():
        areas[setting.area] = areas.get(setting.area, "") + row(setting)
    header = "| variable | values | default | meaning |\n|---|---|---|---|\n"
    return INTRODUCTION + "".join(f"\n## {area[0].upper()}{area[1:]}\n\n{header}{rows}" for area, rows in areas.items())


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
