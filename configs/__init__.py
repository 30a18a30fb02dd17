"""The presets: YAML files that `-c` finds by name."""

from pathlib import Path


def presets() -> dict[str, Path]:
    """Each preset's file, by name."""
    folder = Path(__file__).parent
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(folder.glob("*/*.yaml"))}
