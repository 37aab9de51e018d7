"""Edits to the first release's source: some that break its users, with what must be found, and some that only add."""

PACKAGE = "src/rollyard/__init__.py"
CLIENT = "src/rollyard/client/asynchronous.py"
BLOCKING = "src/rollyard/client/blocking.py"
RECORDS = "src/rollyard/schemas/records.py"
QUERIES = "src/rollyard/schemas/queries.py"
SPEC = "src/rollyard/schemas/spec.py"
ROUTES = "src/rollyard/server/routes/registry.py"
COMMANDS = "src/rollyard/cli/app.py"
CRD = "charts/rollyard/crds/rolloutjobs.yaml"
VALUES = "charts/rollyard/values.yaml"
VALUES_SCHEMA = "charts/rollyard/values.schema.json"
GATEWAY_METRICS = "src/rollyard/gateway/metrics.py"
OPERATOR_METRICS = "operator/rollyard_operator/metrics.py"
CLUSTER_COMMANDS = [
    *("submit", "list", "show", "ui", "watch", "retry", "export", "cancel", "delete"),
    *("model add", "model list", "model remove"),
]


class Edit:
    """Replaces the first `old` in a file by `new`."""

    def __init__(self, file, old, new, *findings):
        self.file = file
        self.old = old
        self.new = new
        self.findings = findings


def in_both_stores(finding):
    return [f"python: rollyard.{store}.{finding}" for store in ("RolloutStore", "AsyncRolloutStore")]


BREAKS = [
    # Still in `__all__`, but it no longer loads.
    Edit(PACKAGE, '    "agent.entry": ["run_agent"],\n', "", "python: rollyard.run_agent: public object was removed"),
    Edit(
        "src/rollyard/training/__init__.py",
        '["Connector", ',
        "[",
        "python: rollyard.training.Connector: public object was removed",
    ),
    Edit(
        "src/rollyard/training/trl.py",
        "timeout: float | None = None",
        "timeout: float | None",
        "python: rollyard.training.trl.GRPORollouts.__init__(timeout): parameter is now required",
    ),
    Edit(
        BLOCKING,
        "    close_job = _blocking(AsyncRolloutStore.close_job)\n",
        "",
        "python: rollyard.RolloutStore.close_job: public object was removed",
    ),
    Edit(
        BLOCKING,
        "_blocking(AsyncRolloutStore.list_jobs)",
        "AsyncRolloutStore.list_jobs",
        "python: rollyard.RolloutStore.list_jobs: must now be awaited",
    ),
    Edit(
        CLIENT,
        "def get_job(self, job: str)",
        "def get_job(self, job: str, namespace: str)",
        *in_both_stores("get_job(namespace): parameter was added as required"),
    ),
    Edit(
        CLIENT,
        "def cancel_job(self, job: str) -> Job:",
        "def cancel_job(self, job: int) -> Job | None:",
        *in_both_stores("cancel_job(job): no longer takes str"),
        *in_both_stores("cancel_job: may now give None"),
    ),
    Edit(
        CLIENT,
        "DEFAULT_PATIENCE = 600.0",
        "DEFAULT_PATIENCE = 60.0",
        *in_both_stores("connect(patience): parameter default was changed"),
    ),
    Edit(
        QUERIES,
        "    cause: str | None\n",
        "",
        *in_both_stores("iter_rollouts(cause): parameter was removed"),
        *in_both_stores("get_rollout_page(cause): parameter was removed"),
    ),
    Edit(
        "src/rollyard/schemas/errors.py",
        "self.code = code",
        "self.kind = code",
        "python: rollyard.RollyardError.code: public object was removed",
    ),
    Edit(
        "src/rollyard/agent/session.py",
        "    def setup(",
        "    @abstractmethod\n    def setup(",
        "python: rollyard.Session.setup: subclasses must now define it",
    ),
    Edit(
        RECORDS,
        "    seconds: float | None = None\n",
        "",
        "python: rollyard.ModelCall.seconds: public object was removed",
        "python: ModelCall.seconds: removed",
        "openapi: ModelCall.seconds: removed",
    ),
    Edit(
        RECORDS,
        "    sample: int\n",
        "    sample: int | None = None\n",
        "python: Rollout.sample: may now be null",
        "openapi: Rollout.sample: may now be null",
        "openapi: Rollout.sample: may now be missing",
    ),
    Edit(
        SPEC,
        "MAX_PARALLELISM = 100_000",
        "MAX_PARALLELISM = 1000",
        "python: JobSpec.parallelism: maximum is now 1000",
        "openapi: JobSpec.parallelism: maximum is now 1000",
        "openapi: JobChange.parallelism: maximum is now 1000",
    ),
    Edit(
        ROUTES,
        '@admin.delete("/registry/{name}"',
        '@admin.delete("/models/{name}"',
        "openapi: DELETE /v1/registry/{name}: removed",
    ),
    Edit(
        ROUTES,
        "check: bool = True",
        "check: bool",
        "openapi: POST /v1/registry request.query.check: is now required",
    ),
    Edit(
        ROUTES,
        '/end", status_code=204',
        '/end", status_code=205',
        "openapi: POST /v1/registry/{name}/updates/{update_id}/end reply.204: removed",
    ),
    Edit(COMMANDS, "def logs(", "def log(", "commands: rollyard logs: removed"),
    Edit(COMMANDS, '["-h", "--help"]', '["--help"]', "commands: rollyard.-h: removed"),
    Edit(
        "src/rollyard/cli/options.py",
        '"--namespace", "-n"',
        '"--namespace"',
        *(f"commands: rollyard {command}.-n: removed" for command in CLUSTER_COMMANDS),
    ),
    Edit(COMMANDS, '"--resume"', '"--continue"', "commands: rollyard run.--resume: removed"),
    Edit(COMMANDS, "= 8470", "= 8480", "commands: rollyard serve.--port: the default 8470 became 8480"),
    Edit(
        COMMANDS,
        "Option(min=0, max=65535)]",
        "Option(min=1024, max=65535)]",
        "commands: rollyard model serve.--port: minimum is now 1024",
    ),
    Edit(
        COMMANDS,
        "def init(folder",
        "def init(template: Path, folder",
        "commands: rollyard init.argument 2: is now required",
    ),
    Edit(CRD, "scope: Namespaced", "scope: Cluster", "crd: scope: Namespaced became Cluster"),
    Edit(CRD, "- name: Reward", "- name: Score", "crd: the column Reward: removed"),
    Edit(CRD, " meanReward:", " reward:", "crd: v1alpha1.status.meanReward: removed"),
    Edit(CRD, "default: 600", "default: 60", "crd: v1alpha1.spec.config.timeoutSeconds: the default 600 became 60"),
    Edit(
        CRD,
        "- rule: has(self.image) || has(self.tasks.imageField)",
        "- rule: has(self.image)",
        "crd: v1alpha1.spec: a new or changed rule: image is required, unless tasks.imageField names each row's own",
    ),
    Edit(VALUES, "logLevel: info\n", "", "chart: values.logLevel: removed"),
    Edit(VALUES, "replicas: 1", "replicas: 2", "chart: values.server.replicas: the default 1 became 2"),
    Edit(VALUES_SCHEMA, '"llamacpp", ', "", "chart: model.engine: no longer takes 'llamacpp'"),
    Edit(
        GATEWAY_METRICS,
        "rollyard_model_failures",
        "rollyard_model_errors",
        "metrics: rollyard_model_failures: removed from the server",
    ),
    Edit(
        GATEWAY_METRICS,
        '["model", "kind"]',
        '["model", "type"]',
        "metrics: rollyard_model_tokens: the label kind was removed",
    ),
    Edit(
        OPERATOR_METRICS,
        'labels=["stage", "phase"]',
        'labels=["phase"]',
        "metrics: rollyard_operator_pods: the label stage was removed",
    ),
    Edit(
        OPERATOR_METRICS,
        "errors = Counter(",
        "errors = Gauge(",
        "metrics: rollyard_operator_errors: a Counter became a Gauge",
    ),
]

# With these go the changes to what is not public.
ADDITIONS = [
    Edit(CLIENT, "def delete_job(self, job: str)", "def delete_job(self, job: str | Job, *, force: bool = False)"),
    Edit(CLIENT, "def __init__(self, transport: Transport)", "def __init__(self, transport: Transport, more: int)"),
    Edit(RECORDS, "    excluded: str | None = None", "    truncated: bool = False\n    excluded: str | None = None"),
    Edit(RECORDS, '"model", "infrastructure"]', '"model", "infrastructure", "sidecar"]'),
    Edit(SPEC, "    max_lost_attempts:", "    preload: list[str] = []\n    max_lost_attempts:"),
    Edit(SPEC, "MAX_SAMPLES = 1024", "MAX_SAMPLES = 4096"),
    Edit(SPEC, "def attempts_per_pod(", "def slots("),
    Edit(ROUTES, "def list_models(shared: Shared)", "def all_models(shared: Shared, limit: int = 100)"),
    Edit(COMMANDS, "    job_file: JobFile,\n", "    job_file: JobFile,\n    quiet: bool = False,\n"),
    Edit(
        CRD, "              config:\n", "              harbor:\n                type: string\n              config:\n"
    ),
    Edit(
        CRD,
        "            - rule: has(self.config.command)",
        "            - rule: '!has(self.harbor) || has(self.image)'\n            - rule: has(self.config.command)",
    ),
    Edit(VALUES, "  leaseSeconds: 30\n", "  leaseSeconds: 30\n  workers: 1\n"),
    Edit(VALUES_SCHEMA, '"leaseSeconds": {', '"workers": {"type": "integer"}, "leaseSeconds": {'),
    Edit(OPERATOR_METRICS, 'labels=["phase"]', 'labels=["phase", "namespace"]'),
]
