"""Which of a job's models a call is for."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from rollyard.schemas.base import Stage
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.spec import AuxiliaryModel, ModelUse
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.models.registry import Registry
from rollyard.store.redis.link import with_retries
from rollyard.store.steps.model_calls import Role


class Addressee(NamedTuple):
    job: StoredJob
    use: ModelUse
    role: Role


def own_model(job: StoredJob, stage: Stage) -> Addressee | None:
    """Where a call goes that names no other model."""
    use = job.spec.model_of(stage)
    return Addressee(job, use, "policy" if use is job.spec.model else "verifier") if use else None


async def find(registry: Registry, own: Addressee, name: object, *, for_compaction: bool) -> Addressee:
    """`name` is the request's `model`. Most agents send one of their makers', which means nothing here."""
    job = own.job
    spec = job.spec
    if for_compaction and own.role == "policy":
        for model in spec.auxiliary_models:
            if "compaction" in model.answers_to:
                return _to_auxiliary(job, model)
    if not isinstance(name, str) or name == own.use.name:
        return own
    if other := _auxiliary(spec.auxiliary_models, name, own):
        return _to_auxiliary(job, other)
    if await with_retries(registry.was_registered, name, job.namespace):
        raise RollyardError(
            f"model {name} is registered, but is not this job's: ask for {own.use.name}, or list it in auxiliaryModels"
        )
    return own


def _to_auxiliary(job: StoredJob, model: AuxiliaryModel) -> Addressee:
    return Addressee(job, ModelUse(name=model.name, sampling=model.sampling), "auxiliary")


def _auxiliary(models: list[AuxiliaryModel], name: str, own: Addressee) -> AuxiliaryModel | None:
    others = [model for model in models if model.name != own.use.name]
    # Routers such as LiteLLM put a provider before a name, as in `openai/customer`.
    bare_name = name.rpartition("/")[2].lower()
    found = [model for model in others if model.name == name]
    found += [model for model in others if model.name.lower() == bare_name]
    # `answersTo` is about the agent's side calls. It must not send a judge's to another model.
    if own.role == "policy":
        found += [model for model in models if any(_matches(name, pattern) for pattern in model.answers_to)]
    return found[0] if found else None


def _matches(name: str, pattern: str) -> bool:
    # Brackets are no wildcards here: Claude Code's model names have them.
    return fnmatchcase(name.lower(), pattern.lower().replace("[", "[[]"))
