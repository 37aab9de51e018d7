"""One endpoint of the scripted model, which can be made to answer every call with a 500."""

from aiohttp import web

from tests.chaos.checker import ENGINE_ERROR
from tests.support.upstream import ScriptedModel, vllm_reply


class Engine(ScriptedModel):
    """It goes on listing its model while it is broken, as an engine whose core has died does."""

    def __init__(self):
        super().__init__()
        self.is_broken = False
        self.errors = 0
        self.agents_answered = 0

    async def answer(self, request):
        if self.is_broken:
            self.errors += 1
            return web.json_response({"error": {"message": ENGINE_ERROR}}, status=500)
        # The gateway's own probes do not count.
        self.agents_answered += '"by"' in str(request.get("messages"))
        return vllm_reply()
