"""A job's results by task, alone or beside another job's."""

from typing import Annotated

from fastapi import Query, Request

from rollyard.schemas.by_task import ComparisonQuery, GroupPage, GroupQuery, JobComparison, TaskPage, TaskQuery
from rollyard.server.access import ADMIN, READ, Shared, find_job, router
from rollyard.store.summaries.task_comparison import compare
from rollyard.store.summaries.task_pages import group_page, task_page

reader = router("rollouts", ADMIN, READ, team="read")


@reader.get("/jobs/{job}/task-summaries")
async def list_task_summaries(
    request: Request, job: str, shared: Shared, query: Annotated[TaskQuery, Query()]
) -> TaskPage:
    """A page of one split's tasks, each with the finished rollouts of all its groups added up."""
    found = await find_job(request, job, query.namespace)
    return task_page(found.id, await shared.store.task_tallies.of(found), query)


@reader.get("/jobs/{job}/group-summaries")
async def list_group_summaries(
    request: Request, job: str, shared: Shared, query: Annotated[GroupQuery, Query()]
) -> GroupPage:
    """A page of one task's groups, in the order in which they were added."""
    found = await find_job(request, job, query.namespace)
    return group_page(found.id, await shared.store.task_tallies.of(found), query)


@reader.get("/jobs/{job}/comparison")
async def compare_jobs(
    request: Request, job: str, shared: Shared, query: Annotated[ComparisonQuery, Query()]
) -> JobComparison:
    """This job's rewards beside another's, on the tasks of one split that both have finished."""
    found = await find_job(request, job, query.namespace)
    other = await find_job(request, query.other, query.namespace)
    tallies = shared.store.task_tallies
    return compare(found.id, await tallies.of(found), other.id, await tallies.of(other), query)
