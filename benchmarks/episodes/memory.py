"""How far a process's resident memory rises."""

from pathlib import Path


class Rise:
    """From the moment that it is made."""

    def __init__(self, pid: int) -> None:
        self._process = Path(f"/proc/{pid}")
        # Linux then starts the peak again from the present size.
        (self._process / "clear_refs").write_text("5")
        self._idle = self._mebibytes("VmRSS")

    def mebibytes(self) -> float:
        return self._mebibytes("VmHWM") - self._idle

    def _mebibytes(self, name: str) -> float:
        lines = (self._process / "status").read_text().splitlines()
        [kibibytes] = [line.split()[1] for line in lines if line.startswith(f"{name}:")]
        return int(kibibytes) / 1024
