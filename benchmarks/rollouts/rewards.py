"""A run counts only if every rollout got its own reward."""

from collections.abc import Iterable

from rollyard.schemas.errors import RollyardError


def check_rewards(who: str, rewards: Iterable[tuple[int, float | None]], count: int) -> None:
    """`rewards` pairs each task's number with its reward, which must be that number, once each for `count` tasks."""
    found = sorted(rewards, key=lambda pair: pair[0])
    if found != [(number, number) for number in range(count)]:
        right = len({number for number, reward in found if number == reward})
        raise RollyardError(f"{who} gave {len(found)} results for {count} tasks, and {right} had the right reward")
