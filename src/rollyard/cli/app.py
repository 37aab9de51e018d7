"""The commands and their help. Each imports its work only when it runs, which keeps `--help` quick."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from rollyard.cli.defaults import DEFAULT_DATA_DIR
from rollyard.cli.options import DataDir, Host, JobFile, JobName, Json, Url, with_server
from rollyard.cli.output import report, say

if TYPE_CHECKING:
    from rollyard.cli.server import Server

app = Typer(
    rich_markup_mode=None, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
model_app = Typer(rich_markup_mode=None, help="Register the models that jobs name, or serve one for development.")
app.add_typer(model_app, name="model")
key_app = Typer(rich_markup_mode=None, help="Give a team keys that reach only its namespace, and take them back.")
app.add_typer(key_app, name="key")

_ENGINE_HELP = "vllm, sglang, llamacpp, or openai for a server that gives no token ids."
_LocalModel = Annotated[
    str | None, Option(metavar="NAME", help="Serve the job's model here: `stub` or a Hugging Face name.")
]
_ModelUrl = Annotated[str | None, Option(metavar="URL", help="Where the job's model is served.")]
_Engine = Annotated[str | None, Option(help=f"With --model-url: {_ENGINE_HELP} Default: vllm.")]
_OwnNamespace = Annotated[
    str | None, Option("--namespace", "-n", help="The job's namespace. Default: the job file's, if it has one.")
]
_Tokenizer = Annotated[
    str | None,
    Option(metavar="ID|FOLDER", help="The model's tokenizer. With it, Rollyard renders prompts and sends token ids."),
]
_Adapter = Annotated[str | None, Option(metavar="NAME", help="A LoRA that the engine has loaded, to sample from.")]
_JobOrRollout = Annotated[str, Argument(metavar="JOB|ROLLOUT", help="A job's name or id, or a rollout's id.")]
_ModelName = Annotated[str, Argument(metavar="NAME", help="The name that jobs give in model.name.")]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"rollyard {version('rollyard')}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Collect reinforcement-learning rollouts on Kubernetes or this machine. Start with `rollyard init my-env`."""


@app.command()
def init(folder: Annotated[Path, Argument(metavar="DIR", help="Made if missing.")], as_json: Json = False) -> None:
    """Write a small working environment to start from."""
    from rollyard.cli.init import write_environment

    write_environment(folder, as_json)


@app.command()
def run(
    job_file: JobFile,
    out: Annotated[Path | None, Option(help="Write the rollouts here as JSON Lines when the job ends.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the newest job of this name.")] = False,
    local_model: _LocalModel = None,
    model_url: _ModelUrl = None,
    engine: _Engine = None,
    tokenizer: _Tokenizer = None,
    adapter: _Adapter = None,
    data_dir: DataDir = None,
    url: Url = None,
    namespace: _OwnNamespace = None,
    as_json: Json = False,
) -> None:
    """Run a job on this machine.

    Exits 0 when every rollout succeeded, 1 when some did not, 2 on bad input and 130 when interrupted.
    """
    from rollyard.cli.models import ModelFlags
    from rollyard.cli.run import run_job
    from rollyard.cli.server import Server

    server = Server.choose(url, data_dir, namespace=namespace, local=True)
    model = ModelFlags(local_model, model_url, engine, tokenizer, adapter)
    raise Exit(run_job(server, job_file, model, out, resume, as_json))


@app.command()
def doctor(
    job_file: JobFile,
    task: Annotated[str | None, Option(metavar="ID", help="The task to run. Default: the first.")] = None,
    tasks: Annotated[
        Path | None, Option(help="Take the task from this file or folder in place of the job's own.")
    ] = None,
    local_model: _LocalModel = None,
    model_url: _ModelUrl = None,
    engine: _Engine = None,
    tokenizer: _Tokenizer = None,
    adapter: _Adapter = None,
    data_dir: Annotated[
        Path | None, Option(help="The data directory whose models to use. Default: ./.rollyard.")
    ] = None,
    url: Url = None,
    context: Annotated[str | None, Option(help="Run the task on this kubeconfig context's cluster.")] = None,
    namespace: _OwnNamespace = None,
    as_json: Json = False,
) -> None:
    """Run one task once, and say whether the result is fit to train on.

    It keeps nothing. Exits 0 when the result is fit, 1 when it is not, and 2 on bad input.
    """
    from rollyard.cli.doctor.trial import examine_job
    from rollyard.cli.models import ModelFlags
    from rollyard.cli.server import Server

    server = Server.choose(url, data_dir, context, namespace, local=True)
    model = ModelFlags(local_model, model_url, engine, tokenizer, adapter)
    raise Exit(examine_job(server, job_file, tasks, task, model, as_json))


@app.command()
def serve(
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8470,
    host: Host = "127.0.0.1",
    data_dir: Annotated[Path, Option(help="Where the embedded Redis keeps its data.")] = DEFAULT_DATA_DIR,
    redis_url: Annotated[str | None, Option(help="Use this Redis in place of an embedded one.")] = None,
    workers: Annotated[
        int, Option(min=1, max=64, envvar="ROLLYARD_WORKERS", help="How many processes share the port.")
    ] = 1,
    as_json: Json = False,
) -> None:
    """Serve the API and the gateway until stopped.

    The key is $ROLLYARD_ADMIN_KEY, which any address but loopback requires.
    """
    from rollyard.local import embedded

    def ready(url: str) -> None:
        report(as_json, {"url": url}, f"Serving at {url}, with its routes in {url}/openapi.json. Ctrl-C stops it.")

    os.environ["ROLLYARD_WORKERS"] = str(workers)
    embedded.serve(data_dir, host, port, redis_url, os.environ.get("ROLLYARD_ADMIN_KEY") or None, ready)


@app.command()
@with_server
def submit(
    server: "Server",
    job_file: JobFile,
    tasks: Annotated[
        Path | None, Option(help="Send this task file, folder or quoted pattern in place of the job's own tasks.")
    ] = None,
    oracle: Annotated[
        bool, Option("--oracle", help="Run each Harbor task's own solution once, in a job named NAME-oracle.")
    ] = False,
    skip_unsupported: Annotated[
        bool, Option("--skip-unsupported", help="Leave out the Harbor tasks that cannot be run.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Create a job, and send it tasks from this machine."""
    from rollyard.cli.harbor import HarborFlags
    from rollyard.cli.submit import submit_job

    submit_job(server, job_file, tasks, HarborFlags(oracle, skip_unsupported), as_json)


@app.command("list")
@with_server
def list_jobs(server: "Server", as_json: Json = False) -> None:
    """List the jobs, newest first."""
    from rollyard.cli import jobs

    jobs.list_jobs(server, as_json)


@app.command()
@with_server
def show(
    server: "Server",
    name: _JobOrRollout,
    as_json: Json = False,
) -> None:
    """Show a job's summary, or a rollout as a transcript."""
    from rollyard.cli import jobs

    jobs.show(server, name, as_json)


@app.command()
@with_server
def ui(
    server: "Server",
    name: Annotated[str | None, Argument(metavar="[JOB|ROLLOUT]", help="Where to start. Default: all jobs.")] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="Default: 8471 if it is free. Not for --url.")] = None,
    browse: Annotated[bool, Option("--open/--no-open", help="Open the link in a browser.")] = True,
    as_json: Json = False,
) -> None:
    """Open the dashboard, and keep it within reach until stopped."""
    from rollyard.cli.ui import open_dashboard

    open_dashboard(server, name, port, browse, as_json)


@app.command()
@with_server
def watch(server: "Server", job: JobName, as_json: Json = False) -> None:
    """Follow a job's progress until it ends, then show its summary.

    Exits 0 when every rollout succeeded, and 1 when some did not or an oracle's did not score 1.
    Ctrl-C leaves the job running.
    """
    from rollyard.cli import jobs

    raise Exit(jobs.watch(server, job, as_json))


@app.command()
@with_server
def logs(
    server: "Server",
    name: _JobOrRollout,
    limit: Annotated[int, Option(min=1, help="For a job: how many of its failed rollouts.")] = 5,
    as_json: Json = False,
) -> None:
    """Show the end of what each attempt printed: a rollout's, or a job's failed rollouts'."""
    from rollyard.cli import jobs

    jobs.logs(server, name, limit, as_json)


@app.command()
@with_server
def retry(
    server: "Server",
    job: JobName,
    job_file: Annotated[
        Path | None, Argument(metavar="[JOB.yaml]", help="A changed job file to use. Its tasks are ignored.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a new job of the tasks that had a failed rollout."""
    from rollyard.cli.retry import retry_job

    retry_job(server, job, job_file, as_json)


@app.command()
@with_server
def rescore(
    server: "Server",
    job: JobName,
    job_file: Annotated[Path, Argument(metavar="JOB.yaml", help="Has the new verifier, and names the new job.")],
    resume: Annotated[bool, Option("--resume", help="Continue the newest rescoring of this name.")] = False,
    local_model: Annotated[
        str | None, Option(metavar="NAME", help="Serve verifier.model here: `stub` or a Hugging Face name.")
    ] = None,
    model_url: Annotated[str | None, Option(metavar="URL", help="Where verifier.model is served.")] = None,
    engine: _Engine = None,
    as_json: Json = False,
) -> None:
    """Score a job's stored episodes with another verifier, in a new job.

    No agent runs, and the old job is not changed. Exits with 1 if a verifier failed, or nothing could be scored.
    """
    from rollyard.cli.models import ModelFlags
    from rollyard.cli.rescore import rescore_job

    model = ModelFlags(local_model, model_url, engine, None, None)
    raise Exit(rescore_job(server, job, job_file, model, resume, as_json))


@app.command()
@with_server
def export(
    server: "Server",
    job: JobName,
    out: Annotated[Path, Option(help="The file to write, or for lance and tunix a new folder; - is stdout.")] = Path(
        "-"
    ),
    format_name: Annotated[
        str,
        Option(
            "--format",
            help="jsonl or parquet; to train on: sequences, sft, rllib, lance, atif or tunix. "
            "For long episodes, add -compact to parquet, lance, atif or tunix.",
        ),
    ] = "jsonl",
    task_id: Annotated[str | None, Option(metavar="ID", help="Only this task's rollouts.")] = None,
    state: Annotated[str | None, Option(help="Only queued, running, succeeded, failed or cancelled ones.")] = None,
    split: Annotated[str | None, Option(help="Only this split, such as train. Default: all.")] = None,
    min_reward: Annotated[float | None, Option(help="Only those with at least this reward.")] = None,
    max_reward: Annotated[float | None, Option(help="Only those with at most this reward.")] = None,
    min_policy_version: Annotated[int | None, Option(help="Only those whose oldest call is of this or later.")] = None,
    max_policy_version: Annotated[int | None, Option(help="Only those whose oldest call is of this or before.")] = None,
    snapshot: Annotated[str | None, Option(help="Read the job as it was when get_snapshot gave this.")] = None,
    as_json: Json = False,
) -> None:
    """Write a job's rollouts, in task then sample order."""
    from rollyard.cli import jobs

    filters = jobs.checked_filters(
        task_id=task_id,
        state=state,
        split=split,
        min_reward=min_reward,
        max_reward=max_reward,
        min_policy_version=min_policy_version,
        max_policy_version=max_policy_version,
        snapshot=snapshot,
    )
    jobs.export_job(server, job, out, format_name, filters, as_json)


@app.command()
@with_server
def cancel(server: "Server", job: JobName, as_json: Json = False) -> None:
    """Cancel a job's unfinished rollouts, and keep the rest."""
    from rollyard.cli import jobs

    jobs.cancel(server, job, as_json)


@app.command()
@with_server
def delete(
    server: "Server",
    job: JobName,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: Json = False,
) -> None:
    """Delete a job and its rollouts for good.

    On a cluster, its RolloutJob goes too. On a terminal it asks first, and exits 1 if you decline.
    """
    from rollyard.cli import jobs

    raise Exit(jobs.delete(server, job, yes, as_json))


@model_app.command("add")
@with_server
def add_model(
    server: "Server",
    name: _ModelName,
    endpoints: Annotated[list[str], Argument(metavar="URL...", help="One base URL for each replica.")],
    engine: Annotated[str, Option(help=_ENGINE_HELP)] = "vllm",
    served_name: Annotated[str | None, Option(help="The engine's name for it. Default: what it lists.")] = None,
    tokenizer: _Tokenizer = None,
    adapter: _Adapter = None,
    routed_experts: Annotated[
        bool, Option("--routed-experts", help="Record the experts that each token was routed to.")
    ] = False,
    logprobs_kind: Annotated[
        str | None, Option(metavar="raw|processed", help="What the engine was started to report, if not its default.")
    ] = None,
    api_key_env: Annotated[
        str | None, Option(metavar="VARIABLE", help="The variable in the server's environment that holds its key.")
    ] = None,
    check: Annotated[bool, Option(help="Refuse an endpoint or a tokenizer that the server cannot use.")] = True,
    as_json: Json = False,
) -> None:
    """Register a model, replacing one of the same name."""
    from rollyard.cli import models

    model = models.checked(
        name=name,
        endpoints=endpoints,
        engine=engine,
        served_name=served_name,
        tokenizer=models.as_the_server_finds(tokenizer),
        adapter=adapter,
        routed_experts=routed_experts,
        logprobs_kind=logprobs_kind,
        api_key_env=api_key_env,
    )
    models.add(server, model, check, as_json)


@model_app.command("list")
@with_server
def list_models(server: "Server", as_json: Json = False) -> None:
    """List the registered models."""
    from rollyard.cli import models

    models.list_models(server, as_json)


@model_app.command("remove")
@with_server
def remove_model(server: "Server", name: _ModelName, as_json: Json = False) -> None:
    """Remove a model from the registry."""
    with server.store() as store:
        store.remove_model(name)
    report(as_json, {"removed": name}, f"Removed model {name}.")


@model_app.command("serve")
def serve_model(
    name: Annotated[str, Argument(metavar="NAME", help="`stub`, or a Hugging Face model's name or folder.")],
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    host: Host = "127.0.0.1",
) -> None:
    """Serve a small model for development, with token ids."""
    os.execv(sys.executable, [sys.executable, "-m", "rollyard.devmodel", name, "--host", host, "--port", str(port)])


@key_app.command("create")
@with_server
def create_key(
    server: "Server",
    name: Annotated[str, Argument(metavar="NAME", help="Says who or what will hold the key.")],
    role: Annotated[
        str, Option(metavar="read|train|admin", help="To read; also to run jobs and train; or also to manage keys.")
    ],
    as_json: Json = False,
) -> None:
    """Make a key for the namespace of -n, and print it this once."""
    from rollyard.cli import keys

    keys.create(server, name, role, as_json)


@key_app.command("list")
@with_server
def list_keys(server: "Server", as_json: Json = False) -> None:
    """List the teams' keys, oldest first."""
    from rollyard.cli import keys

    keys.list_keys(server, as_json)


@key_app.command("revoke")
@with_server
def revoke_key(
    server: "Server",
    key: Annotated[str, Argument(metavar="ID", help="The key's id, or the key itself.")],
    as_json: Json = False,
) -> None:
    """End a key, with the workers' and viewing keys that were made from it."""
    from rollyard.cli import keys

    keys.revoke(server, key, as_json)
