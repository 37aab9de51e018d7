"""What verl's Hydra config says about rollouts, and what in it would train wrongly on ours."""

from typing import Any, NamedTuple

from pydantic import Field, ValidationError

from rollyard.common.sampling import NEUTRAL
from rollyard.schemas.base import Request
from rollyard.schemas.errors import RollyardError, explain
from rollyard.schemas.records import LogprobsKind

SECTION = "actor_rollout_ref.rollout.custom.rollyard"
# verl's config as plain dicts, with its interpolations resolved.
Config = dict[str, Any]
_LOGPROBS_KINDS: dict[str, LogprobsKind] = {"raw_logprobs": "raw", "processed_logprobs": "processed"}


class Settings(Request):
    """Our section of the config. It has no key, since verl prints its config and sends it to the loggers."""

    job: str = Field(min_length=1)
    url: str | None = None
    context: str | None = None
    namespace: str | None = None
    tokenizer: str | None = None
    timeout: float | None = Field(None, gt=0)


class Estimator(NamedTuple):
    """How one of verl's advantage estimators treats the rows of a batch."""

    has_group_baseline: bool
    takes_several_sequences: bool
    """If not, it would count an episode in its group's baseline once for each sequence."""


ESTIMATORS = {
    "grpo": Estimator(has_group_baseline=True, takes_several_sequences=True),
    "gae": Estimator(has_group_baseline=False, takes_several_sequences=True),
    "rloo": Estimator(has_group_baseline=True, takes_several_sequences=False),
    "reinforce_plus_plus_baseline": Estimator(has_group_baseline=True, takes_several_sequences=False),
}


def read_settings(config: Config) -> Settings:
    """Raises with everything that must change, since each start of verl takes minutes."""
    problems = _problems(config)
    try:
        settings = Settings.model_validate(_get(config, SECTION) or {})
    except ValidationError as error:
        problems.append(f"{SECTION}: {explain(error.errors())}")
    if problems:
        raise RollyardError("verl's config must change to train on Rollyard:\n- " + "\n- ".join(problems))
    return settings


def sampling(config: Config, *, validate: bool, greedy: bool = False) -> dict[str, Any]:
    """The loss assumes verl's settings, so even a neutral one overrides the job's and the agent's."""
    source = config["actor_rollout_ref"]["rollout"]
    if validate:
        source = source["val_kwargs"]
    chosen: dict[str, Any] = dict(NEUTRAL)
    if greedy:
        chosen["temperature"] = 0.0
    else:
        chosen |= {name: source[name] for name in ("temperature", "top_p", "top_k")}
    if chosen["top_k"] == 0:  # That is off in vLLM, but SGLang refuses it.
        chosen["top_k"] = NEUTRAL["top_k"]
    if template_options := _get(config, "data.apply_chat_template_kwargs"):
        chosen["chat_template_kwargs"] = template_options
    return chosen


def max_length(config: Config) -> int:
    """The longest sequence that verl's workers were sized for. Its batches are ragged, so only the sum matters."""
    rollout = config["actor_rollout_ref"]["rollout"]
    return int(rollout["prompt_length"] + rollout["response_length"])


def logprobs_kind(config: Config) -> LogprobsKind | None:
    """What verl has vLLM report. It leaves SGLang at its default."""
    rollout = config["actor_rollout_ref"]["rollout"]
    if rollout["name"] != "vllm":
        return None
    mode = _get(rollout, "engine_kwargs.vllm.logprobs_mode") or rollout.get("logprobs_mode") or "raw_logprobs"
    return _LOGPROBS_KINDS.get(mode)


def _problems(config: Config) -> list[str]:
    rollout = config["actor_rollout_ref"]["rollout"]
    model = config["actor_rollout_ref"]["model"]
    has_lora = model.get("lora_rank") or _get(model, "lora.rank") or model.get("lora_adapter_path")
    checks = [
        (
            not _get(config, "trainer.use_v1"),
            "set trainer.use_v1=true: the legacy trainer wants exactly one sequence and a reward for every sample",
        ),
        (
            _get(config, "trainer.v1.trainer_mode") != "sync",
            "set trainer.v1.trainer_mode=sync: the other modes change the weights without telling the manager",
        ),
        (
            config["algorithm"]["adv_estimator"] not in ESTIMATORS,
            f"set algorithm.adv_estimator to one of {', '.join(ESTIMATORS)}: "
            "no other has been checked on groups that lack their failed episodes",
        ),
        (rollout["name"] not in ("vllm", "sglang"), "set actor_rollout_ref.rollout.name to vllm or sglang"),
        (
            rollout["name"] == "vllm" and logprobs_kind(config) is None,
            "set actor_rollout_ref.rollout.logprobs_mode=processed_logprobs: logits would be taken for logprobs",
        ),
        (
            rollout["name"] == "sglang" and rollout.get("skip_tokenizer_init"),
            "set actor_rollout_ref.rollout.skip_tokenizer_init=false: SGLang needs its tokenizer to serve agents",
        ),
        (
            _get(rollout, "disaggregation.enabled"),
            "set actor_rollout_ref.rollout.disaggregation.enabled=false: verl would list only the prefill servers",
        ),
        (
            rollout.get("enable_rollout_routing_replay"),
            "set actor_rollout_ref.rollout.enable_rollout_routing_replay=false: routed experts are not passed on",
        ),
        (
            has_lora and not _get(model, "lora.merge"),
            "set actor_rollout_ref.model.lora.merge=true: over HTTP the engines would sample without the adapter",
        ),
        (
            model.get("custom_chat_template"),
            "unset actor_rollout_ref.model.custom_chat_template, which agents' calls would not use, "
            f"and name a folder with that template in {SECTION}.tokenizer",
        ),
        (
            _get(config, "reward.reward_model.enable"),
            "set reward.reward_model.enable=false: rewards come from the job, whose verifier can call a model",
        ),
        (
            _get(config, "distillation.enabled"),
            "set distillation.enabled=false: the teacher's logprobs are not computed",
        ),
    ]
    return [advice for found, advice in checks if found]


def _get(config: Any, path: str) -> Any:
    for name in path.split("."):
        config = config.get(name) if isinstance(config, dict) else None
    return config
