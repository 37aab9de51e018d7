"""The torch side: the model that is trained, the copy that is served, and one gradient step."""

import copy
import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# The agent shares these cores, and torch's threads would otherwise spin while they wait for one another.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollyard.training import TokenBatch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED_LAYERS = 10  # the last of 30, which makes the backward pass and the checkpoints small
LEARNING_RATE = 2e-5
CLIP = 0.2


class Policy:
    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
        self.served = copy.deepcopy(self.model)
        self.layers = self.model.model.layers[-TRAINED_LAYERS:].requires_grad_(True)
        self.optimizer = torch.optim.Adam(self.layers.parameters(), lr=LEARNING_RATE)

    def publish(self) -> None:
        """Copy the trained weights to the served model. Call it only inside `updating_weights`."""
        self.served.model.layers[-TRAINED_LAYERS:].load_state_dict(self.layers.state_dict())

    def logprobs(self, batch: TokenBatch) -> torch.Tensor:
        """The trained model's logprob of each token under `loss_mask`, in one flat tensor."""
        ids = torch.tensor(batch.token_ids, dtype=torch.long)
        sampled = torch.tensor(batch.loss_mask)
        # Three quarters of each row are the worked examples, so what all rows begin with is computed once.
        common = (ids == ids[0]).all(0) & ~sampled.any(0)
        shared = int(common.cumprod(0).sum()) - 1
        cache = self.model.model(ids[:1, :shared], use_cache=True).cache
        cache.batch_repeat_interleave(len(ids))
        # No attention mask is needed: the padding is on the right, where no real token looks.
        hidden = self.model.model(ids[:, shared:-1], cache=cache).last_hidden_state
        logits = self.model.lm_head(hidden[sampled[:, shared + 1 :]])
        return -torch.nn.functional.cross_entropy(logits, ids[sampled], reduction="none")

    def update(self, batch: TokenBatch) -> None:
        """One step on PPO's clipped loss. The ratio corrects for tokens that older weights sampled."""
        recorded = torch.tensor(batch.logprobs[batch.loss_mask])
        advantages = torch.tensor(batch.advantages.repeat(batch.loss_mask.sum(1)))
        ratio = (self.logprobs(batch) - recorded).exp()
        loss = -torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.layers.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
