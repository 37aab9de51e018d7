"""How pyarrow gets its memory."""

import os


def use_system_allocator() -> None:
    """Arrow's own keeps tens of megabytes that it has freed. Has an effect only before pyarrow is imported."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
