"""The shell script that prepares an attempt in its own container, which may hold nothing of ours."""

import shlex
from pathlib import PurePosixPath

from rollyard.schemas.runner import Lease
from rollyard.worker.workspace import DATA_DIR_NAME, INSTALLATION_VARIABLES, SETTINGS_VARIABLES


def steps_of(lease: Lease) -> list[str]:
    """What comes before the command, by the names that errors use."""
    steps = {"copying config.workspace": lease.workspace, "config.setup": lease.setup}
    return [name for name, wanted in steps.items() if wanted]


def script(lease: Lease, *, scratch: str, result_file: str, mark: str, done_file: str) -> str:
    """Ends by becoming its arguments. Until then, and if a step fails, `result_file` holds `mark`."""
    write_mark = f"printf {mark} > {result_file}"
    or_give_up = f"|| {{ code=$?; {write_mark}; exit $code; }}"
    lines = [write_mark]
    if lease.workspace:
        lines.append(f"({_copying(lease.workspace, scratch)}) {or_give_up}")
        lines += _own_environment(lease, scratch)
        lines.append(f"cd {scratch}/workspace {or_give_up}")
    if lease.setup:
        lines.append(f"(exec {shlex.join(lease.setup)}) {or_give_up}")
    lines += [f": > {result_file}", f": > {done_file}", 'exec "$@"']
    return "\n".join(lines)


def _copying(workspace: str, scratch: str) -> str:
    source = shlex.quote(workspace)
    # Unlike cp, tar can leave folders out, and keep modes without keeping owners.
    pack = f"tar -C {source} --exclude={DATA_DIR_NAME} --exclude={PurePosixPath(scratch).name} -cf - ."
    lines = [
        f"""test -d {source} || {{ printf 'there is no folder %s, from %s\\n' {source} "$PWD"; exit 1; }}""",
        f"mkdir {scratch}/workspace {scratch}/home || exit",
        # A pipeline has only its last command's exit code.
        f"{{ {pack} && : > {scratch}/packed; }} | tar -C {scratch}/workspace -xpof - || exit",
        f"test -e {scratch}/packed",
    ]
    return "\n".join(lines)


def _own_environment(lease: Lease, scratch: str) -> list[str]:
    """As `worker.workspace.own_environment`. The job's own variables stand."""
    lines = ['export ROLLYARD_JOB_DIR="$PWD"']
    for name, folder in INSTALLATION_VARIABLES.items():
        lines.append(f'test -d "$HOME/{folder}" && export {name}="${{{name}-$HOME/{folder}}}"')
    lines += [f"unset {name}" for name in SETTINGS_VARIABLES if name not in lease.env]
    if "HOME" not in lease.env:
        lines.append(f"export HOME={scratch}/home")
    return lines
