"""`config.workspace`: an attempt's own copy of a folder, and its own home."""

from __future__ import annotations

import os
import shutil
import site
from collections.abc import Callable, Mapping
from pathlib import Path

DATA_DIR_NAME = ".rollyard"
# Left out of an attempt's environment, since each would take a program past its new home, to the user's settings.
SETTINGS_VARIABLES = (
    "XDG_CACHE_HOME",
    "XDG_CONFIG_DIRS",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "XDG_STATE_HOME",
    "BASH_ENV",
    "HISTFILE",
    "ZDOTDIR",
    "GIT_CONFIG_GLOBAL",
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GNUPGHOME",
    "NPM_CONFIG_USERCONFIG",
    "CLAUDE_CONFIG_DIR",
    "CODEX_HOME",
    "GEMINI_CLI_HOME",
    "MSWEA_GLOBAL_CONFIG_DIR",
    "OPENCODE_CONFIG",
    "OPENCODE_CONFIG_DIR",
)
# Programs that are installed in the real home are found by these, each with its usual folder there.
INSTALLATION_VARIABLES = {
    "NVM_DIR": ".nvm",
    "PYENV_ROOT": ".pyenv",
    "PYTHONUSERBASE": ".local",
    "RUSTUP_HOME": ".rustup",
    "VOLTA_HOME": ".volta",
}


def why_not_copyable(folder: Path) -> str | None:
    if not folder.is_dir():
        return f"there is no folder {folder}"
    real = folder.resolve()
    if any(_is_private(each) for each in (real, *real.parents)):
        return f"{folder} is part of Rollyard's own data, which is never copied. Name another folder"
    return None


def copy_folder(source: Path, copy: Path, *, scratch: Path, is_stopped: Callable[[], bool]) -> str | None:
    """Returns the problem, if any. `scratch` holds every attempt's copy, and may be inside `source`."""
    if problem := why_not_copyable(source):
        return problem
    ours = {scratch.resolve(), copy.parent.resolve()}

    def is_left_out(path: Path) -> bool:
        if path.is_symlink():
            return False
        if path.is_dir():
            return path in ours or _is_private(path)
        return not path.is_file()  # a socket, a pipe or a device

    def ignore(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if is_stopped() or is_left_out(Path(parent, name))]

    try:
        shutil.copytree(source.resolve(), copy, symlinks=True, ignore=ignore)
    except shutil.Error as error:
        _, _, first_cause = error.args[0][0]
        return str(first_cause)
    except OSError as error:
        return str(error)
    return None


def own_environment(inherited: Mapping[bytes, bytes], *, copy: Path, home: Path) -> dict[bytes, bytes]:
    """The worker's environment, as a program gets it that runs in `copy`."""
    real_home = os.environ.get("HOME", "/")
    installed = {name: Path(real_home, folder) for name, folder in INSTALLATION_VARIABLES.items()}
    # On macOS it is elsewhere.
    installed["PYTHONUSERBASE"] = Path(site.getuserbase())
    env = {name.encode(): bytes(folder) for name, folder in installed.items() if os.access(folder, os.X_OK)}
    env.update((name, value) for name, value in inherited.items() if os.fsdecode(name) not in SETTINGS_VARIABLES)
    return {**env, b"HOME": bytes(home), b"PWD": bytes(copy), b"ROLLYARD_JOB_DIR": bytes(Path.cwd())}


def _is_private(folder: Path) -> bool:
    """A data directory, which holds hidden fields and may have any name, or the folder of the admin keys."""
    holds_keys = folder.name == f"rollyard-{os.getuid()}" and folder.parent == Path("/tmp").resolve()
    return holds_keys or folder.name == DATA_DIR_NAME or os.path.lexists(folder / "locks" / "server.running")
