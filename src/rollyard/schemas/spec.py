"""The RolloutJob. Its field descriptions are what `kubectl explain` shows."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from rollyard.schemas.base import JobName, JsonObject, Manifest, ModelName, Sampling, Stage

MAX_SAMPLES = 1024
MAX_PARALLELISM = 100_000
MAX_ARTIFACTS = 64
MUTABLE_FIELDS = {"parallelism", "suspend", "ttl_seconds_after_finished"}
MAX_ARTIFACT_BYTES = 32 << 20
RESERVED_ENV_PREFIX = "ROLLYARD_"
HARBOR_REPOSITORY = "rollyard/harbor-task"
_ATTEMPTS_PER_POD = {"Pod": 1, "Process": 8, "Session": 64}


def _scalar_as_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int | float) else value


Word = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Command = Annotated[list[Word], Field(min_length=1)]
EnvName = Annotated[str, Field(pattern=r"^[-._A-Za-z][-._A-Za-z0-9]*$")]
EnvValue = Annotated[Word, BeforeValidator(_scalar_as_text)]
Text = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(strict=True, ge=1)]
Isolation = Literal["Pod", "Process", "Session"]
HarborNeed = Literal["network", "gpus", "entrypoint"]
ModuleName = Annotated[str, Field(pattern=r"^[_A-Za-z][_A-Za-z0-9]*(\.[_A-Za-z0-9]+)*$", max_length=200)]
_NAME_PART = r"\.?[-+=@A-Za-z0-9_][-+=@.A-Za-z0-9_ ]*"
ArtifactName = Annotated[str, Field(pattern=rf"^{_NAME_PART}(/{_NAME_PART})*$", max_length=200)]


# These are the messages of the CRD's rules too.
ONE_SOURCE = "set at most one of file, inline, configMap and harbor"
NO_SOURCE = "set one of file, inline, configMap and harbor, or keepOpen: true to add tasks later"
NEEDS_HARBOR = "oracle and harborOptions need harbor, the folder of Harbor tasks"
HARBOR_ROWS = "harbor makes its own rows, so remove idField, hiddenFields, imageField and commandField"
HARBOR_WORKSPACE = "a Harbor task's files are in its image, so remove config.workspace"
HARBOR_CONTAINER = "a Harbor task's tests run in the agent's container, so remove verifier.sameContainer: false"
SHARED_POD = "with sameContainer or tasks.harbor, the verifier has no image, isolation, pool or podTemplate of its own"
SHARED_ISOLATION = "verifier.sameContainer and tasks.harbor need isolation: Pod"
SHARED_SANDBOXES = "with verifier.sameContainer or tasks.harbor, an attempt cannot start sandboxes, so remove sandboxes"
AGENT_LIGHTNING_NEEDS = "agentLightning needs a model, isolation: Pod or Process, and no tasks.harbor"
PRELOAD_NEEDS = "config.preload needs isolation: Process, and no agentLightning; otherwise remove it"
VERIFIER_PRELOAD_NEEDS = "verifier.preload needs isolation: Process for the verifier; otherwise remove it"


class Pool(Manifest):
    """The warm pods of Process and Session isolation."""

    attempts_per_pod: Count | None = Field(None, le=10_000)
    """Attempts at once in one pod. By default 8 under Process, and 64 under Session or with sameContainer."""
    replace_after_attempts: Count | None = None
    """Replace a pod once it has run this many attempts; 1 gives pre-started, single-use pods. By default, never."""


class Program(Manifest):
    """What the two stages have in common."""

    env: dict[EnvName, EnvValue] = {}
    """Environment variables, passed as written. Names that start with ROLLYARD_ are reserved."""
    timeout_seconds: Count = Field(600, le=7 * 86400)
    """How long one attempt may run, counted from its start."""
    max_attempts: Count = Field(3, le=100)
    """How many attempts may end in the program's own crash or timeout before the rollout fails."""
    preload: list[ModuleName] | None = Field(None, min_length=1, max_length=64)
    """Python modules to import once. Each attempt is forked from that interpreter. Needs Process isolation."""

    @field_validator("env")
    @classmethod
    def _no_reserved_names(cls, env: dict[str, str]) -> dict[str, str]:
        for name in env:
            if name.startswith(RESERVED_ENV_PREFIX):
                raise ValueError(f"{name} is reserved: Rollyard sets the variables that start with ROLLYARD_")
        return env


class AgentConfig(Program):
    """How the agent runs."""

    command: Command | None = None
    """The task program and its arguments. No shell reads it. Required without tasks.commandField or tasks.oracle."""
    max_lost_attempts: Count = Field(5, le=100)
    """How many of a rollout's attempts may be lost to the platform or the model server before it fails."""
    on_failure: Literal["Retry", "Verify"] = "Retry"
    """What follows the agent's crash or timeout: another attempt, or the verifier scoring the episode as it stands."""
    workspace: Text | None = Field(None, pattern=r"^[^\x00]*$")
    """A folder, relative to the working directory. Each attempt runs in a copy of its own, with a home of its own."""
    setup: Command | None = None
    """A command that runs first in each attempt. Its failure is infrastructure's, so it is never scored."""
    artifacts: list[ArtifactName] = Field([], max_length=MAX_ARTIFACTS)
    """Files in $ROLLYARD_ARTIFACTS to keep, also after a timeout. The verifier finds them in its own such folder."""


class ModelUse(Manifest):
    """A model that a program's calls go to."""

    name: ModelName
    """A name in the model registry."""
    sampling: Sampling = {}
    """Request fields, such as temperature, that override what the agent asks for. A `seed` gives each call its own."""
    max_calls: Count | None = None
    """Model calls that one attempt may make. Further ones are refused, and its stop reason is `limit`."""
    max_tokens: Count | None = None
    """Tokens that may be sampled for one attempt, over all its calls."""


class AuxiliaryModel(Manifest):
    """A model whose calls are recorded and never trained on, such as a simulated user."""

    name: ModelName
    """A name in the model registry. With the job's own model's, the policy answers the side calls of answersTo."""
    answers_to: list[Text] = Field([], max_length=64)
    """Other model names in a request that reach it. `*` stands for any text, and letter case is ignored."""
    sampling: Sampling = {}
    """Request fields, such as temperature, that override what the agent asks for."""


class Verifier(Program):
    """A second program that runs after the agent, sees the hidden fields and alone sets the reward."""

    command: Command
    """The verifier and its arguments. No shell reads it. Required, but with tasks.harbor it runs /tests/test.sh."""
    model: ModelUse | None = None
    """The model that the verifier's calls go to, such as a judge. By default, the job's. They are never trained on."""
    transcript: bool = False
    """Give the verifier the agent's conversation, as JSON in the file that ROLLYARD_TRANSCRIPT_FILE names."""
    same_container: bool = False
    """Run in the agent's own container, once all of the agent's processes have ended. tasks.harbor implies it."""
    image: Text | None = None
    """The verifier's image. By default, the one that the agent ran in."""
    isolation: Isolation | None = None
    """By default, the agent's."""
    pool: Pool = Pool()
    """The verifiers' own warm pods."""
    pod_template: JsonObject = {}
    """A pod template for the verifier's pods; they do not inherit the agent's. Its container is named `agent` too."""

    @model_validator(mode="after")
    def _one_container(self) -> Self:
        if self.same_container and (self.image or self.isolation or self.pool != Pool() or self.pod_template):
            raise ValueError(SHARED_POD)
        return self


class WarmSandboxes(Manifest):
    """Unused sandboxes that are kept running."""

    image: Text
    """Their image."""
    count: Count = Field(le=10_000)
    """How many."""


class Sandboxes(Manifest):
    """Which sandboxes may be started, and how many."""

    images: list[Text] = Field([], max_length=256)
    """The images that are allowed, beside those in `warm`. `*` stands for any text."""
    limit: Count = Field(1024, le=MAX_PARALLELISM)
    """Sandboxes in use at once. A further one waits for a place."""
    per_attempt: Count = Field(4, le=1024)
    """Sandboxes that one attempt may hold at once. A further one is refused."""
    warm: list[WarmSandboxes] = Field([], max_length=64)
    """Sandboxes to start ahead of need. None is used twice."""
    pod_template: JsonObject = {}
    """A pod template for the sandboxes. Their container is named `agent` too."""


class AgentLightning(Manifest):
    """How an agent that was written for Agent Lightning runs."""

    agent_class: str | None = Field(None, pattern=r"^[._A-Za-z0-9]+[.:][_A-Za-z0-9]+$", max_length=1024)
    """A class, as `module:Class`, whose `run()` is the agent. config.command is then the Python that imports it."""
    env_map: dict[EnvName, EnvValue] = {}
    """Variables from the task's row: `input` is all of it, `input.a.0.b` a part, and other text is passed as it is."""
    validation_sampling: Sampling = {}
    """Overrides model.sampling in the trainer's validation rollouts. Their temperature is 0.7 unless it is set here."""
    max_pause_seconds: Count = Field(3600, le=7 * 86400)
    """How long the trainer's pause may hold the model's calls. After that the trainer is taken for dead."""


class ConfigMapFile(Manifest):
    """One key of a ConfigMap."""

    name: Text
    """The ConfigMap's name."""
    key: Text | None = None
    """The key, whose ending gives the format. Needed only when the ConfigMap has several."""


class HarborOptions(Manifest):
    """How Harbor task folders are read."""

    repository: Annotated[str, Field(pattern=r"^[a-z0-9][-._:/a-z0-9]*$", max_length=200)] = HARBOR_REPOSITORY
    """The repository of the images that are built from tasks' Dockerfiles. Each tag is a digest of environment/."""
    force_build: bool = False
    """Use the image built from a task's Dockerfile even when the task names a docker_image."""
    skip_unsupported: bool = False
    """Leave out, with a warning, each task that cannot be run. By default, any such task stops the job's start."""
    allow: list[HarborNeed] = Field([], max_length=3)
    """Run tasks that limit the `network` or ask for `gpus`, which you then provide, or that have an `entrypoint`."""


class TaskSource(Manifest):
    """Where the tasks come from: at most one of file, inline, configMap and harbor."""

    file: Text | None = None
    """A task file, or a folder or pattern of shards, under the image's working directory or the job file's folder."""
    inline: list[JsonObject] | None = None
    """The task rows themselves."""
    config_map: ConfigMapFile | None = None
    """A task file kept in a ConfigMap of the job's namespace."""
    harbor: Text | None = None
    """A folder of Harbor tasks, or one task's, found as `file` is. Each runs in its own image, with its own tests."""
    harbor_options: HarborOptions | None = None
    """How the Harbor tasks are read."""
    oracle: bool = False
    """Run each Harbor task's own solution in place of config.command."""
    keep_open: bool = False
    """Wait for more tasks until the job is closed."""
    limit: Count | None = None
    """Take only this many rows from the start of the source."""
    id_field: Text | None = None
    """The field that holds a row's id, such as `id` or `extra_info.index`. By default, the row's position, from 0."""
    hidden_fields: list[Text] = []
    """Fields that the verifier gets and the agent does not. A dot leads into an object: `answer.text`."""
    image_field: Text | None = None
    """The field, or dotted path, that holds a row's own image. Needs Pod isolation on a cluster."""
    command_field: Text | None = None
    """The field, or dotted path, that holds a row's own command, as a list of strings."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = [source for source in (self.file, self.inline, self.config_map, self.harbor) if source is not None]
        if len(sources) > 1:
            raise ValueError(ONE_SOURCE)
        if not sources and not self.keep_open:
            raise ValueError(NO_SOURCE)
        if not self.harbor and (self.oracle or self.harbor_options):
            raise ValueError(NEEDS_HARBOR)
        if self.harbor and (self.id_field or self.hidden_fields or self.image_field or self.command_field):
            raise ValueError(HARBOR_ROWS)
        return self


class JobSpec(Manifest):
    """What to run. Only parallelism, suspend and ttlSecondsAfterFinished can change on a live job."""

    image: Text | None = None
    """The environment's image, which `rollyard run` ignores. With tasks.harbor, only that folder is read from it."""
    config: AgentConfig = AgentConfig()
    """How the agent runs."""
    tasks: TaskSource
    """Where the tasks come from."""
    samples_per_task: Count = Field(1, le=MAX_SAMPLES)
    """Rollouts for each task."""
    parallelism: Count = Field(4, le=MAX_PARALLELISM)
    """Attempts at once, agents and verifiers together."""
    max_failed_rollouts: int | None = Field(None, ge=0, le=2**31 - 1, strict=True)
    """Fail and stop the job once more rollouts than this have failed. By default, it runs on whatever fails."""
    keep_successes_of: JobName | None = None
    """An earlier job of this namespace, by name or id. Unchanged tasks whose rollouts all succeeded there are kept."""
    isolation: Isolation = "Pod"
    """What each attempt gets: a new Pod, a new Process in a warm pod, or a Session in a warm process."""
    pool: Pool = Pool()
    """The agents' warm pods, under Process and Session isolation. With sameContainer, those of our runner."""
    model: ModelUse | None = None
    """The model that the agent's calls go to."""
    auxiliary_models: list[AuxiliaryModel] = Field([], max_length=64)
    """Other models that the agent may call, by name. Their calls are recorded and never trained on."""
    verifier: Verifier | None = None
    """A second program that scores the agent's output. Without one, the agent reports its own reward."""
    rescore_of: str | None = Field(None, pattern=r"^[-0-9a-f]{36}$", max_length=36)
    """The id of a job whose episodes are copied and scored again. No agent runs. `rollyard rescore` sets it."""
    sandboxes: Sandboxes | None = None
    """The sandboxes that its attempts may start. By default, none."""
    agent_lightning: AgentLightning | None = None
    """Give the agent Agent Lightning's variables, and let that project's trainer drive the job. By default, neither."""
    suspend: bool = False
    """Start no more attempts. Those that are running finish."""
    ttl_seconds_after_finished: int | None = Field(None, ge=0, strict=True)
    """Delete the RolloutJob this long after it ends. Its rollouts are kept."""
    pod_template: JsonObject = {}
    """A pod template for the agent's pods: resources, volumes, secrets, sidecars. Our container is named `agent`."""

    @model_validator(mode="before")
    @classmethod
    def _harbor_verifier(cls, given: Any) -> Any:
        """A Harbor job's verifier is its tasks' tests, with whatever settings the job gives."""
        if not isinstance(given, Mapping):
            return given
        tasks, verifier = given.get("tasks"), given.get("verifier") or {}
        harbor = tasks.get("harbor") if isinstance(tasks, Mapping) else getattr(tasks, "harbor", None)
        if isinstance(verifier, Verifier):
            verifier = verifier.model_dump(exclude_unset=True)
        if not harbor or not isinstance(verifier, Mapping):
            return given
        implied = {} if "same_container" in verifier else {"sameContainer": True}
        return {**given, "verifier": {"command": ["/tests/test.sh"], **implied, **verifier}}

    @model_validator(mode="after")
    def _can_share_container(self) -> Self:
        if self.tasks.harbor and not self.shares_container:
            raise ValueError(HARBOR_CONTAINER)
        if self.tasks.harbor and self.config.workspace:
            raise ValueError(HARBOR_WORKSPACE)
        if self.shares_container and self.isolation != "Pod":
            raise ValueError(SHARED_ISOLATION)
        if self.shares_container and self.sandboxes:
            raise ValueError(SHARED_SANDBOXES)
        return self

    @model_validator(mode="after")
    def _can_rescore(self) -> Self:
        if not self.rescore_of:
            return self
        if not self.verifier or self.shares_container:
            raise ValueError("rescoreOf needs a verifier that runs apart from the agent, whose containers are gone")
        if self.tasks.file or self.tasks.inline is not None or self.tasks.config_map or self.tasks.limit:
            raise ValueError("rescoreOf copies all of that job's tasks, so write `tasks: {keepOpen: true}`")
        if self.keep_successes_of:
            raise ValueError("rescoreOf scores every episode again, so remove keepSuccessesOf")
        if self.auxiliary_models:
            raise ValueError("with rescoreOf the only model that is called is verifier.model: remove auxiliaryModels")
        return self

    @model_validator(mode="after")
    def _suits_agent_lightning(self) -> Self:
        if self.agent_lightning and (not self.model or self.isolation == "Session" or self.tasks.harbor):
            raise ValueError(AGENT_LIGHTNING_NEEDS)
        return self

    @model_validator(mode="after")
    def _can_preload(self) -> Self:
        if self.config.preload and not self.rescore_of and (self.isolation != "Process" or self.agent_lightning):
            raise ValueError(PRELOAD_NEEDS)
        if self.verifier and self.verifier.preload and self.isolation_of("verifier") != "Process":
            raise ValueError(VERIFIER_PRELOAD_NEEDS)
        return self

    @model_validator(mode="after")
    def _runnable(self) -> Self:
        has_command = self.config.command or self.tasks.command_field or self.tasks.oracle
        if not has_command and not self.rescore_of:
            raise ValueError("config.command is required, unless tasks.commandField names each row's own")
        if self.tasks.image_field and self.isolation != "Pod":
            raise ValueError("tasks.imageField needs isolation: Pod")
        if self.tasks.command_field and self.isolation == "Session":
            raise ValueError("tasks.commandField needs isolation: Pod or Process")
        if self.config.workspace and any(self.isolation_of(stage) == "Session" for stage in self.stages):
            raise ValueError("config.workspace needs isolation: Pod or Process, for the verifier too")
        if self.auxiliary_models and not self.model:
            raise ValueError("auxiliaryModels needs a model")
        if len({each.name for each in self.auxiliary_models}) < len(self.auxiliary_models):
            raise ValueError("auxiliaryModels names a model twice")
        if self.config.on_failure == "Verify" and not self.verifier:
            raise ValueError("config.onFailure: Verify needs a verifier")
        if (
            self.tasks.image_field
            and self.verifier
            and not self.verifier.image
            and self.isolation_of("verifier") != "Pod"
        ):
            raise ValueError("with tasks.imageField, a verifier in warm pods needs an image of its own")
        return self

    @property
    def stages(self) -> list[Stage]:
        if self.rescore_of:
            return ["verifier"]
        return ["agent", "verifier"] if self.verifier else ["agent"]

    @property
    def shares_container(self) -> bool:
        """Whether both stages run in one sandbox, which a runner of ours drives from outside."""
        return self.verifier is not None and self.verifier.same_container

    def isolation_of(self, stage: Stage) -> Isolation:
        return (self.verifier.isolation if stage == "verifier" and self.verifier else None) or self.isolation

    def pool_of(self, stage: Stage) -> Pool:
        return self.verifier.pool if stage == "verifier" and self.verifier else self.pool

    def attempts_per_pod(self, stage: Stage) -> int:
        pool = self.pool_of(stage)
        # A runner that only drives containers from outside holds as many attempts as a Session process does.
        isolation = "Session" if self.shares_container else self.isolation_of(stage)
        at_once = pool.attempts_per_pod or _ATTEMPTS_PER_POD[isolation]
        return min(at_once, pool.replace_after_attempts or at_once)

    def gets_transcript(self, stage: Stage) -> bool:
        return stage == "verifier" and self.verifier is not None and self.verifier.transcript

    def model_of(self, stage: Stage) -> ModelUse | None:
        own = self.verifier.model if stage == "verifier" and self.verifier else None
        # A rescoring names its policy only to say whose versions its episodes have.
        return own if self.rescore_of else own or self.model

    @property
    def model_names(self) -> list[str]:
        """Every registry entry that the job calls, the policy first."""
        uses = [self.model_of("agent"), *self.auxiliary_models, self.model_of("verifier")]
        return list(dict.fromkeys(use.name for use in uses if use))

    def program(self, stage: Stage) -> AgentConfig | Verifier:
        return self.verifier if stage == "verifier" and self.verifier else self.config


class Metadata(Manifest):
    """Kubernetes' own metadata. Its other fields pass through."""

    model_config = ConfigDict(extra="allow")

    name: JobName
    namespace: str | None = None


class RolloutJob(Manifest):
    """Runs an agent on every task, several times over, and records the rollouts."""

    api_version: Literal["rollyard.dev/v1alpha1"]
    kind: Literal["RolloutJob"]
    metadata: Metadata
    spec: JobSpec
