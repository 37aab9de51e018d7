"""The build script, against stand-ins for the builders, and the pins."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rollyard.cli.init import write_environment

ROOT = Path(__file__).parents[2]

# As the real one does, it reads the Dockerfile from the context, and exits 0 whether or not the build worked.
MINIKUBE = """#!/bin/sh
case "$1 $2" in
  "image build")
    [ "$5" = "$FAILS" ] || cksum <"$8/$7" >"$STATE/$(echo "$5" | tr / +)"
    [ "$8" = . ] || { rm -rf "$STATE/context"; cp -R "$8" "$STATE/context"; } ;;
  "image ls") cd "$STATE"; for tag in *:dev; do
    [ ! -s "$tag" ] || printf '{"id":"%s","repoTags":["%s"]},' "$(cat "$tag")" "$(echo "$tag" | tr + /)"; done ;;
esac
"""
RECORDER = '#!/bin/sh\necho "$(basename "$0") $*" >>"$STATE/calls"\n'


@pytest.fixture
def build(tmp_path):
    shutil.copytree(ROOT / "images", tmp_path / "images")
    shutil.copytree(ROOT / "examples/coding", tmp_path / "examples/coding")
    for folder in ("scripts", "bin", "tmp", "elsewhere/scripts", "elsewhere/my-env"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(ROOT / "scripts/build_images.sh", tmp_path / "scripts")
    for name, text in {"minikube": MINIKUBE, "docker": RECORDER, "kind": RECORDER}.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)

    def run(*arguments, fails=""):
        env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "STATE": str(tmp_path), "FAILS": fails}
        env |= {"TMPDIR": str(tmp_path / "tmp"), "CDPATH": str(tmp_path / "elsewhere")}
        return subprocess.run(
            ["scripts/build_images.sh", *arguments], env=env, cwd=tmp_path, capture_output=True, text=True
        )

    return run


def test_minikube_tells_an_unchanged_rebuild_from_a_failed_one(build, tmp_path):
    assert build("math", fails="rollyard/platform:dev").returncode == 1
    assert build("math").returncode == 0
    assert build("math").returncode == 0
    failed = build("math", fails="rollyard/math:dev")
    assert failed.returncode == 1
    assert "did not build rollyard/math:dev" in failed.stderr
    shutil.rmtree(tmp_path / "context")
    assert not [*tmp_path.rglob("Dockerfile.*"), *(tmp_path / "tmp").iterdir()]


@pytest.mark.parametrize("ignored", [None, "secret"])
def test_the_dockerfile_that_is_staged_for_minikube_stays_out_of_the_image(build, tmp_path, ignored):
    folder = tmp_path / "my-env"
    folder.mkdir()
    (folder / "Dockerfile").write_text("FROM scratch\nCOPY . .")
    if ignored:
        (folder / ".dockerignore").write_text(ignored)
    before = {file.name: file.read_text() for file in folder.iterdir()}
    assert build("./my-env").returncode == 0
    (staged,) = (tmp_path / "context").glob("Dockerfile.*")
    assert (tmp_path / "context/.dockerignore").read_text().split() == [ignored or ".dockerignore", staged.name]
    assert {file.name: file.read_text() for file in folder.iterdir()} == before


def test_no_dockerfile_asks_docker_hub_for_an_image_of_ours():
    for file in [*ROOT.glob("images/*/*Dockerfile"), *ROOT.glob("examples/*/Dockerfile")]:
        assert not re.search(r"(FROM |--from=)rollyard/", file.read_text()), file


def test_kind_gets_the_platform_first(build, tmp_path):
    assert build("math", "--target=kind").returncode == 0
    assert (tmp_path / "calls").read_text().splitlines() == [
        "docker build --tag rollyard/platform:dev --file images/platform/Dockerfile .",
        "kind load docker-image rollyard/platform:dev",
        "docker tag rollyard/platform:dev localhost/rollyard/platform:dev",
        "docker build --tag rollyard/math:dev --file images/math/Dockerfile examples",
        "kind load docker-image rollyard/math:dev",
    ]


@pytest.mark.parametrize("name", ["my-env", "_My Énv.2_", "世界"])
def test_a_folder_gets_the_image_that_init_names(build, tmp_path, name):
    write_environment(tmp_path / name, as_json=True)
    image = yaml.safe_load((tmp_path / name / "job.yaml").read_text())["spec"]["image"]
    assert build(f"./{name}/", "--target=docker").returncode == 0
    built = (tmp_path / "calls").read_text().splitlines()[-1]
    assert built == f"docker build --tag {image} --file {tmp_path / name}/Dockerfile {tmp_path / name}"


def test_each_coding_row_gets_the_image_that_it_names(build, tmp_path):
    assert build("coding", "--target=docker").returncode == 0
    _, _, shared, second_name, *own = (tmp_path / "calls").read_text().splitlines()
    assert shared == "docker build --tag rollyard/coding:dev --file images/coding/Dockerfile examples"
    assert second_name == "docker tag rollyard/coding:dev localhost/rollyard/coding:dev"
    rows = yaml.safe_load((ROOT / "examples/coding/job.yaml").read_text())["spec"]["tasks"]["inline"]
    assert own == sorted(
        f"docker build --tag {row['image']} --file images/coding/repo.Dockerfile examples/coding/repos/{row['id']}"
        for row in rows
    )


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["maths"], "The environments are"),
        (["--target", "k3s"], "unknown target"),
        (["--target"], "needs a value"),
        (["./bin"], "no Dockerfile in ./bin"),
    ],
)
def test_bad_arguments_build_nothing(build, arguments, complaint):
    done = build(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


def pins(file):
    lines = [Requirement(line) for line in file.read_text().splitlines() if not line.startswith("#")]
    return {(canonicalize_name(pin.name), str(pin.specifier).removeprefix("==")) for pin in lines}


def test_the_pins_cover_the_package_and_the_image_runs_what_is_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    tested, shipped = pins(ROOT / "constraints.txt"), pins(ROOT / "images/platform/requirements.txt")
    advice = "run scripts/update_constraints.sh"
    assert shipped <= tested, advice
    for file in ROOT.glob("examples/*/requirements.txt"):
        shared = {pin for pin in pins(file) if pin[0] in dict(tested)}
        assert shared <= tested, f"{file}: {advice}"
    assert "torch" not in dict(shipped)
    extras = project["optional-dependencies"]
    for wanted, pinned in [(project["dependencies"] + extras["tokens"], shipped), (extras["dev"], tested)]:
        for need in map(Requirement, wanted):
            versions = [version for name, version in pinned if name == canonicalize_name(need.name)]
            assert any(version in need.specifier for version in versions), f"{need} is not pinned: {advice}"
