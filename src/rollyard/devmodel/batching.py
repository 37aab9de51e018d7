"""Sampling from a causal language model, with concurrent requests in one batch."""

import asyncio
import contextlib
from collections.abc import Collection
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import torch

from rollyard.devmodel.engine import Completion, Sampling, Token, Tokenizer
from rollyard.schemas.errors import ErrorCode, RollyardError

_MAX_ROWS = 32
_MAX_PADDED_TOKENS = 16_384
# A batch takes in newcomers only by starting over, so it does that seldom, yet a long reply cannot hold them for long.
_STEPS_BEFORE_YIELDING = 128


@dataclass
class _Row:
    prompt: list[int]
    sampling: Sampling
    random: torch.Generator
    completion: Completion = field(default_factory=Completion)
    result: Future[Completion] = field(default_factory=Future)

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.completion.ids

    def deliver(self) -> None:
        with contextlib.suppress(InvalidStateError):
            self.result.set_result(self.completion)


class Batcher:
    """Reads the model's weights as they stand at each step, so a trainer can update them between requests."""

    def __init__(self, model: Any, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._waiting: SimpleQueue[_Row] = SimpleQueue()
        self._thread = ThreadPoolExecutor(1, "batcher")

    async def generate(self, prompt: list[int], sampling: Sampling) -> Completion:
        # A generator for each row keeps a seeded reply independent of its neighbours in the batch.
        random = torch.Generator()
        random.manual_seed(random.seed() if sampling.seed is None else sampling.seed)
        row = _Row(prompt, sampling, random)
        self._waiting.put(row)
        self._thread.submit(self._drain)
        return await asyncio.wrap_future(row.result)

    def _drain(self) -> None:
        while rows := self._next_batch():
            was_training = self._model.training
            failure = None
            try:
                self._model.eval()
                self._run(rows)
            except Exception as error:
                failure = RollyardError(f"The model failed while generating: {error}", ErrorCode.INTERNAL)
            finally:
                self._model.train(was_training)
            for row in rows:
                if failure:
                    with contextlib.suppress(InvalidStateError):
                        row.result.set_exception(failure)
                elif row.completion.finish_reason:
                    row.deliver()
                elif not row.result.done():
                    self._waiting.put(row)

    def _next_batch(self) -> list[_Row]:
        rows: list[_Row] = []
        width = 0
        while len(rows) < _MAX_ROWS and not self._waiting.empty():
            row = self._waiting.get()
            if row.result.cancelled():
                continue
            width = max(width, len(row.ids))
            if rows and width * (len(rows) + 1) > _MAX_PADDED_TOKENS:
                self._waiting.put(row)
                break
            rows.append(row)
        return rows

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _run(self, rows: list[_Row]) -> None:
        """Advance the rows until all have finished, or it is time to let others in."""
        device = self._model.device
        width = max(len(row.ids) for row in rows)
        inputs = torch.tensor([[0] * (width - len(row.ids)) + row.ids for row in rows], device=device)
        mask = torch.tensor([[0] * (width - len(row.ids)) + [1] * len(row.ids) for row in rows], device=device)
        cache = None
        steps = 0
        while steps < _STEPS_BEFORE_YIELDING or self._waiting.empty():
            # Positions skip the padding, so that each row is computed as it would be alone.
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
            output = self._model(
                input_ids=inputs,
                attention_mask=mask,
                position_ids=positions,
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            for row, logprobs in zip(rows, output.logits[:, -1].float().log_softmax(-1).cpu(), strict=True):
                row.completion.add(_sample(logprobs, row), row.sampling, self._tokenizer, self._end_ids)
            if all(row.completion.finish_reason or row.result.done() for row in rows):
                # The last replies wait until the model's mode is restored: a trainer goes on as soon as it has them.
                return
            for row in rows:
                if row.completion.finish_reason:
                    row.deliver()
            unfinished = [index for index, row in enumerate(rows) if not row.result.done()]
            if not unfinished:
                return
            cache = output.cache
            if len(unfinished) < len(rows):
                cache.reorder_cache(torch.tensor(unfinished, device=device))
                rows = [rows[index] for index in unfinished]
                mask = mask[unfinished]
            inputs = torch.tensor([[row.completion.tokens[-1].id] for row in rows], device=device)
            mask = torch.cat([mask, torch.ones_like(inputs)], dim=1)
            steps += 1


def _sample(logprobs: torch.Tensor, row: _Row) -> Token:
    sampling = row.sampling
    if logprobs.isnan().any():
        raise ValueError("its output is not a number; check the weights")
    if sampling.temperature < 1e-5:
        chosen = int(logprobs.argmax())
    else:
        weights = (logprobs.double() / sampling.temperature).softmax(-1)
        order = torch.arange(len(weights))
        if sampling.top_k > 0 or sampling.top_p < 1:
            weights, order = weights.topk(min(sampling.top_k, len(weights)) if sampling.top_k > 0 else len(weights))
            weights = weights[weights.cumsum(0) - weights < sampling.top_p * weights.sum()]
        # One draw against the running total: torch.multinomial would draw once for every token in the vocabulary.
        totals = weights.cumsum(0)
        draw = (1 - torch.rand((), generator=row.random, dtype=torch.float64)) * totals[-1]
        chosen = int(order[torch.searchsorted(totals, draw)])
    values, ids = logprobs.topk(sampling.top_logprobs)
    return Token(chosen, float(logprobs[chosen]), list(zip(ids.tolist(), values.tolist(), strict=True)))
