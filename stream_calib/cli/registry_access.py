"""Opens the registry that a command is to use."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stream_calib.cli.options import DEFAULT_CONFIG
from stream_calib.errors import UsageError

if TYPE_CHECKING:
    from stream_calib.registry.log import Registry
    from stream_calib.registry.versions import Version
    from stream_calib.settings import Settings


def open_for_command(config: Path, location: str | None) -> "Registry":
    """Open the one given with --registry, or else the settings'. A folder needs no settings."""
    from stream_calib.registry.folder_store import FolderStore
    from stream_calib.registry.log import Registry

    if location and "://" not in location:
        return Registry(FolderStore(Path(location).expanduser()))
    from stream_calib.broker.registry_store import open_registry

    try:
        settings = settings_for_command(config, location)
    except UsageError as error:
        if location or config != DEFAULT_CONFIG or config.exists():
            raise
        raise UsageError(f"{error} Or name a registry folder with --registry.") from None
    return open_registry(settings.registry_location, settings.kafka)


def command_line(words: Sequence[object], config: Path, location: str | None) -> str:
    """A command to suggest, for the same settings and registry."""
    own = [] if config == DEFAULT_CONFIG else ["--config", config]
    own += ["--registry", location] if location else []
    return shlex.join(map(str, ["stream-calib", *words, *own]))


def settings_for_command(config: Path, location: str | None) -> "Settings":
    """The settings, with the registry that --registry names in place of their own."""
    from stream_calib.settings import load_settings

    settings = load_settings(config)
    if location:
        registry = settings.registry.model_copy(update={"location": location})
        return settings.model_copy(update={"registry": registry})
    return settings


def registry_version(config: Path, location: str | None, number: int | None) -> "Version":
    """The version asked for, or else the one that the settings' workers run."""
    from stream_calib.settings import load_settings

    with open_for_command(config, location) as registry:
        if number is None and location is None:
            number = load_settings(config).registry.version
        return registry.required(number)
