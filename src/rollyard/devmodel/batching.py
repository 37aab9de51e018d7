"""Sampling from a causal language model, with concurrent requests in one batch."""

import asyncio
import contextlib
import itertools
from collections.abc import Collection
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from rollyard.devmodel.engine import Completion, Sampling, Token, Tokenizer
from rollyard.schemas.errors import ErrorCode, RollyardError

_MAX_ROWS = 32
_MAX_PADDED_TOKENS = 16_384
_MIN_SHARED_TOKENS = 16
# Requests come in bursts, whose first would otherwise be sampled alone while the rest wait.
_GATHER_SECONDS = 0.03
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
        self._can_share_prefix = True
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
        while len(rows) < _MAX_ROWS:
            try:
                row = self._waiting.get(block=bool(rows), timeout=_GATHER_SECONDS)
            except Empty:
                break
            if row.result.cancelled():
                continue
            width = max(width, len(row.ids))
            if rows and width * (len(rows) + 1) > _MAX_PADDED_TOKENS:
                self._waiting.put(row)
                break
            rows.append(row)
        return rows

    def _forward(self, inputs: torch.Tensor, mask: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        """Each row's logits for its next token, and the cache with `inputs` added."""
        # Positions skip the padding, so that each row is computed as it would be alone.
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
        output = self._model(
            input_ids=inputs, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=1
        )
        return output.logits[:, -1], output.cache

    def _read_shared_prefix(self, prompts: list[list[int]]) -> tuple[int, Any]:
        """How many tokens every prompt begins with, and a cache of them with a row for each prompt."""
        # A prompt keeps its last token, whose logits are needed.
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        shared = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
        if len(prompts) == 1 or shared < _MIN_SHARED_TOKENS or not self._can_share_prefix:
            return 0, None
        prefix = torch.tensor([prompts[0][:shared]], device=self._model.device)
        _, cache = self._forward(prefix, torch.ones_like(prefix), None)
        # The padding will follow the prefix, where a sliding window or a recurrent layer would count it.
        if any(type(layer) is not DynamicLayer for layer in cache.layers):
            self._can_share_prefix = False
            return 0, None
        cache.batch_repeat_interleave(len(prompts))
        return shared, cache

    def _prefill(self, rows: list[_Row]) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """The rows' logits, attention mask and cache. Equal rows, and the start that all share, are computed once."""
        device = self._model.device
        prompts = [list(ids) for ids in dict.fromkeys(tuple(row.ids) for row in rows)]
        shared, cache = self._read_shared_prefix(prompts)
        rests = [prompt[shared:] for prompt in prompts]
        width = max(map(len, rests))
        inputs = torch.tensor([[0] * (width - len(rest)) + rest for rest in rests], device=device)
        mask = torch.tensor(
            [[1] * shared + [0] * (width - len(rest)) + [1] * len(rest) for rest in rests], device=device
        )
        logits, cache = self._forward(inputs, mask, cache)
        of_row = torch.tensor([prompts.index(row.ids) for row in rows], device=device)
        cache.reorder_cache(of_row)
        return logits[of_row], mask[of_row], cache

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _run(self, rows: list[_Row]) -> None:
        """Advance the rows until all have finished, or it is time to let others in."""
        device = self._model.device
        logits, mask, cache = self._prefill(rows)
        for steps in itertools.count(1):
            for row, logprobs in zip(rows, logits.float().log_softmax(-1).cpu(), strict=True):
                row.completion.add(_sample(logprobs, row), row.sampling, self._tokenizer, self._end_ids)
            if all(row.completion.finish_reason or row.result.done() for row in rows):
                # The last replies wait until the model's mode is restored: a trainer goes on as soon as it has them.
                return
            for row in rows:
                if row.completion.finish_reason:
                    row.deliver()
            unfinished = [index for index, row in enumerate(rows) if not row.result.done()]
            if not unfinished or (steps >= _STEPS_BEFORE_YIELDING and not self._waiting.empty()):
                return
            if len(unfinished) < len(rows):
                cache.reorder_cache(torch.tensor(unfinished, device=device))
                rows = [rows[index] for index in unfinished]
                mask = mask[unfinished]
            inputs = torch.tensor([[row.completion.tokens[-1].id] for row in rows], device=device)
            mask = torch.cat([mask, torch.ones_like(inputs)], dim=1)
            logits, cache = self._forward(inputs, mask, cache)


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
