"""The text of a sequence's context, from the tokenizer that its model is registered with."""

import asyncio

from rollyard.gateway.endpoint import ModelFailure
from rollyard.gateway.rendering import Renderer
from rollyard.schemas.transcript import TokenRun
from rollyard.server.services import Services
from rollyard.store.jobs.lifecycle import StoredJob

# A first load takes seconds. It goes on in the background, for the next reader.
_WAIT_SECONDS = 0.3


async def renderer_of(shared: Services, job: StoredJob) -> Renderer | None:
    """None if the job's model has no tokenizer, or it is not ready soon."""
    name = await shared.store.bindings.policy(job)
    model = await shared.store.registry.get(name) if name else None
    if not (model and model.tokenizer):
        return None
    try:
        return await asyncio.wait_for(shared.renderers.get(model.tokenizer, {}), _WAIT_SECONDS)
    except (TimeoutError, ModelFailure):
        return None


def decode_context(runs: list[TokenRun], renderer: Renderer) -> None:
    """Sets the `text` of one sequence's context, unless the tokenizer may not be the one that made it."""
    if _spells_as_recorded(runs, renderer):
        for run in runs:
            if run.step is None:
                run.text = renderer.decode(run.token_ids)


def _spells_as_recorded(runs: list[TokenRun], renderer: Renderer) -> bool:
    """The model may have been registered again since, with another tokenizer."""
    pairs = [
        (recorded.strip(), spelled.strip())
        for run in runs
        if run.texts
        for recorded, spelled in zip(run.texts, renderer.spell(run.token_ids), strict=False)
        # Engines differ over special tokens, parts of characters, and the space before a word.
        if recorded.strip() and recorded.isascii()
    ]
    return bool(pairs) and all(recorded == spelled for recorded, spelled in pairs)
