"""verl's synchronous trainer, with stand-ins for the two parts that need a GPU: its workers and its engines."""

from pathlib import Path
from types import SimpleNamespace

import torch
import transfer_queue as tq
from transformers import LlamaForCausalLM
from verl.trainer.main_ppo import TaskRunnerV1
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.utils.losses import ppo_loss


class Llama(LlamaForCausalLM):
    """`serve_model` is written for a newer transformers, which renames `past_key_values` to `cache`."""

    def forward(self, cache=None, **inputs):
        output = super().forward(past_key_values=cache, **inputs)
        return SimpleNamespace(logits=output.logits, cache=output.past_key_values)


class Worker:
    """In place of the FSDP workers: a plain forward pass, verl's own loss, and a step of SGD."""

    _dispatch_info = {"actor": [0]}

    def __init__(self, model, config):
        self.model = model
        self.config = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
        self.updates = []
        """For each update, its rows by their keys, less verl's padding."""

    def compute_log_prob(self, batch):
        with torch.no_grad():
            log_probs = self._log_probs(tq.kv_batch_get(batch.keys, batch.partition_id))
        fields = tu.get_tensordict({"log_probs": log_probs, "entropy": log_probs * 0})
        return tq.kv_batch_put(batch.keys, batch.partition_id, fields=fields)

    def update_actor(self, batch):
        data = tq.kv_batch_get(batch.keys, batch.partition_id)
        rows = {key: data[i] for i, key in enumerate(batch.keys) if not batch.tags[i].get("is_padding")}
        self.updates.append(rows)
        tokens = int(data["loss_mask"].values().sum())
        tu.assign_non_tensor(data, dp_size=1, batch_num_tokens=tokens, global_batch_size=len(batch))
        loss, _ = ppo_loss(self.config, {"log_probs": self._log_probs(data)}, data)
        self.model.zero_grad()
        loss.backward()
        torch.optim.SGD(self.model.parameters(), lr=0.1).step()
        return {"metrics": {"mfu": [0.0], "loss": [loss.item()]}}

    def save_checkpoint(self, path, *_, **__):
        Path(path).mkdir(parents=True, exist_ok=True)
        torch.save(self.model.state_dict(), f"{path}/model.pt")

    def load_checkpoint(self, local_path, **_):
        self.model.load_state_dict(torch.load(f"{local_path}/model.pt"))

    def _log_probs(self, data):
        """At each position, that of the next token."""
        rows = []
        for ids, positions in zip(data["input_ids"].unbind(), data["position_ids"].unbind(), strict=True):
            logits = self.model(input_ids=ids[None], position_ids=positions[None]).logits[0]
            rows.append(logits.log_softmax(-1).gather(-1, ids.roll(-1)[:, None])[:, 0])
        return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


class Trainer(PPOTrainerSync):
    """The engine serves the worker's own model, so there are no weights to copy."""

    def __init__(self, config, model, load_balancer):
        super().__init__(config)
        self.actor_rollout_wg = Worker(model, config)
        self.load_balancer = load_balancer
        self.metrics = []
        self.validations = []

    def _setup(self):
        self._init_tokenizer()
        self._init_dataloader()
        self._init_dump_executor()
        self._init_resource_pool_mgr()
        self.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=[])
        self.checkpoint_manager = SimpleNamespace(update_weights=lambda step: None, sleep_replicas=lambda: None)
        self._load_checkpoint()

    def get_llm_client(self):
        return LLMServerClient(self.config, self.load_balancer)

    def _compute_metrics(self, batch, metrics, *args, **kwargs):
        super()._compute_metrics(batch, metrics, *args, **kwargs)
        self.metrics.append(metrics)

    def _validate(self):
        self.validations.append(super()._validate())
        return self.validations[-1]


def fit(config, model, load_balancer):
    """As verl's `TaskRunnerV1.run` does, in this process."""
    runner = TaskRunnerV1.__ray_actor_class__()
    runner.config = config
    runner.trainer = Trainer(config, model, load_balancer)
    runner.trainer.init()
    runner.init_agent_loop_manager()
    runner.trainer.fit(runner.agent_loop_manager)
    return runner.trainer
