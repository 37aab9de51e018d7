"""What a team is told when it meets its quota."""

from pydantic import ByteSize

_SETTING = "in the chart's `quotas`, or ROLLYARD_QUOTAS"
AT_CEILING = (
    "its namespace holds twice its memory quota in Redis, so the attempt can store no more; "
    f"cancel or delete jobs, or have the quota raised {_SETTING}"
)


def no_memory(namespace: str | None, quota: int) -> str:
    size = ByteSize(quota).human_readable(separator=" ")
    return (
        f"namespace {namespace} has reached its memory quota of {size} in Redis: new work waits until its rollouts "
        f"are archived, its jobs are deleted, or the quota is raised {_SETTING}"
    )


def no_more_jobs(namespace: str, quota: int) -> str:
    return (
        f"namespace {namespace} has reached its quota of {quota:,} jobs, finished ones included: "
        f"remove some with `rollyard delete`, or have the quota raised {_SETTING}"
    )
