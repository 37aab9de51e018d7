#!/usr/bin/env bash
# Build rollyard/platform:dev, then rollyard/ENVIRONMENT:dev from each images/ENVIRONMENT/Dockerfile named.
# One with a repo.Dockerfile also gets rollyard/ENVIRONMENT-REPO:dev for each examples/ENVIRONMENT/repos/REPO.
# One with Harbor tasks in examples/ENVIRONMENT/tasks also gets their images.
# A FOLDER of your own, written with a slash as in ./my-env, is built from its Dockerfile as my-env:dev.
# A FOLDER of Harbor tasks, or one task's, gets an image for each environment/, under the name that a job looks for.
#
#   scripts/build_images.sh [--target TARGET] [--repository NAME] [--force-build] [ENVIRONMENT...] [FOLDER...]
#
# --repository and --force-build are for Harbor tasks, and must match the job's tasks.harborOptions. Reading those
# tasks needs Rollyard's package, in $PYTHON (by default this checkout's .venv, or else python3).
#
# Targets:
#   minikube      build on minikube's nodes (the default; MINIKUBE_PROFILE picks the cluster)
#   docker        build with the local Docker, to tag and push yourself
#   kind          build with Docker and load into kind (KIND_CLUSTER_NAME picks the cluster)
#   testcluster   build into scripts/testcluster, with the Redis image that it cannot pull
set -euo pipefail
# With it, cd may go to another folder of the same name, and prints where it went.
unset CDPATH
SELF=$(cd "$(dirname "$0")" && pwd -P)/$(basename "$0")
CALLED_FROM=$PWD
cd "$(dirname "$SELF")/.."

die() { echo "build_images: $2" >&2; exit "$1"; }
need() { command -v "$1" >/dev/null || die 1 "$1 is not installed. Install it, or choose another --target (see --help)."; }

environments() {
  for dockerfile in images/*/Dockerfile; do basename "$(dirname "$dockerfile")"; done | grep -vx platform
}

minikube_image_ids() {
  minikube image ls --format json | tr -d ' \n' | tr '{' '\n' | grep -F "$1\"" | grep -o '"id":"[^"]*"' | sort || true
}

# Each builder takes TAG DOCKERFILE CONTEXT.

# Copies a context, and tells the builder to leave the named file out of the image.
copy_ignoring() {
  local name=$1 context=$2 copy=$3
  cp -Rp "$context/." "$copy" || return
  chmod u+w "$copy"
  rm -f "$copy/.dockerignore"
  {
    if [[ -f $context/.dockerignore ]]; then cat "$context/.dockerignore"; else echo .dockerignore; fi
    printf '\n%s\n' "$name"
    # With containerd, minikube copies the file to this name.
    [[ -e $context/Dockerfile ]] || echo Dockerfile
  } >"$copy/.dockerignore"
}

remove_staged() { chmod -R u+w "$staged" && rm -rf "$staged"; }

# minikube sends its nodes only the context, so the Dockerfile is staged there. It also exits 0 when a build fails,
# so a label gives each finished build a new image id, and that is the proof.
build_minikube() {
  local before context=$3 name=Dockerfile.minikube-$$
  trap remove_staged EXIT
  if [[ $context == . ]]; then
    # The checkout is too big to copy, and its .dockerignore leaves out whatever it does not name.
    staged=$name
  else
    staged=$(mktemp -d)
    copy_ignoring "$name" "$context" "$staged" || die 1 "cannot copy $context to $staged."
    context=$staged
  fi
  { cat "$2"; printf '\nLABEL dev.rollyard.build="%s-%s"\n' "$(date +%s)" $$; } >"$context/$name"
  before=$(minikube_image_ids "$1")
  minikube image build --all --tag "$1" --file "$name" "$context"
  remove_staged
  trap - EXIT
  [[ -n $(comm -13 <(echo "$before") <(minikube_image_ids "$1")) ]] ||
    die 1 "minikube did not build $1. The cause is above, or in 'minikube logs'."
}
build_docker() { docker build --tag "$1" --file "$2" "$3"; }
build_kind() { build_docker "$@" && kind load docker-image "$1"; }
build_testcluster() { scripts/testcluster/testcluster build "$1" -f "$2" "$3"; }

build() {
  echo "==> $1"
  "build_$target" "$@"
}

# For an image that Dockerfiles name. A builder that lacks it under its second name does not ask Docker Hub.
build_base() {
  build "$@"
  case $target in
    docker | kind) docker tag "$1" "localhost/$1" ;;
    testcluster) scripts/testcluster/testcluster tag "docker.io/$1" "localhost/$1" ;;
    minikube) build "localhost/$1" "$2" "$3" ;;
  esac
}

# Prints lines of an image's name and its build context.
harbor_builds() {
  local python=${PYTHON:-.venv/bin/python}
  [[ -n ${PYTHON:-} || -x $python ]] || python=python3
  "$python" -c 'import rollyard' 2>/dev/null ||
    die 2 "reading $1 as Harbor tasks needs Rollyard's package, which $python lacks. Install it, or set PYTHON."
  "$python" -m rollyard.tasks.harbor ${harbor_options[@]+"${harbor_options[@]}"} -- "$1"
}

target=minikube
wanted=""
folders=()
task_folders=()
harbor_options=()
while (($#)); do
  case $1 in
    -h | --help) sed -n '2,/^set /s/^# \{0,1\}//p' "$SELF"; printf '\nEnvironments: %s\n' "$(environments | xargs)"; exit ;;
    --target) (($# > 1)) || die 2 "--target needs a value (see --help)."; target=$2; shift ;;
    --target=*) target=${1#*=} ;;
    --repository) (($# > 1)) || die 2 "--repository needs a value (see --help)."; harbor_options+=("$1=$2"); shift ;;
    --repository=* | --force-build) harbor_options+=("$1") ;;
    -*) die 2 "unknown option $1 (see --help)." ;;
    platform) ;;
    */*)
      folder=$(cd "$CALLED_FROM" && cd "$1" 2>/dev/null && pwd -P) || folder=""
      # A task's own folder is never a build context, since it holds the tests.
      if [[ -n $folder && -f $folder/Dockerfile && ! -f $folder/task.toml ]]; then
        folders+=("$folder")
      elif [[ -n $folder && -n $(find -L "$folder" -maxdepth 5 -name task.toml -print -quit) ]]; then
        task_folders+=("$folder")
      else
        die 2 "there is no Dockerfile in $1, and no Harbor task. 'rollyard init' writes a Dockerfile."
      fi
      ;;
    *)
      environments | grep -Fx -- "$1" >/dev/null ||
        die 2 "there is no images/$1/Dockerfile. The environments are: $(environments | xargs). For a folder, write ./$1."
      wanted="$wanted $1"
      [[ ! -d examples/$1/tasks ]] || task_folders+=("examples/$1/tasks")
      ;;
  esac
  shift
done

task_builds=""
for folder in ${task_folders[@]+"${task_folders[@]}"}; do
  task_builds+=$(harbor_builds "$folder")$'\n'
done

case $target in
  minikube) need minikube; minikube status >/dev/null 2>&1 || die 1 "minikube is not running. Run 'minikube start'." ;;
  docker) need docker ;;
  kind) need docker; need kind ;;
  testcluster) build rollyard/redis:test tests/e2e/redis/Dockerfile tests/e2e/redis ;;
  *) die 2 "unknown target '$target'. Choose minikube, docker, kind or testcluster." ;;
esac

build_base rollyard/platform:dev images/platform/Dockerfile .
for name in $wanted; do
  if [[ ! -f images/$name/repo.Dockerfile ]]; then
    build "rollyard/$name:dev" "images/$name/Dockerfile" examples
    continue
  fi
  build_base "rollyard/$name:dev" "images/$name/Dockerfile" examples
  for repo in "examples/$name/repos"/*/; do
    build "rollyard/$name-$(basename "$repo"):dev" "images/$name/repo.Dockerfile" "${repo%/}"
  done
done
for folder in ${folders[@]+"${folders[@]}"}; do
  # The name that `rollyard init` puts in job.yaml.
  name=$(basename "$folder" | LC_ALL=C tr '[:upper:]' '[:lower:]' | LC_ALL=C tr -cs 'a-z0-9' - | cut -c 1-63 | sed 's/^-//; s/-$//')
  build "${name:-my-env}:dev" "$folder/Dockerfile" "$folder"
done
# One task that does not build, as when a package has gone from its mirror, does not stop the rest.
unbuilt=""
while read -r image context <&3; do
  [[ -n $image ]] || continue
  (build "$image" "$context/Dockerfile" "$context") || unbuilt+=$'\n'"  $context"
done 3<<<"$task_builds"
[[ -z $unbuilt ]] || die 1 "these did not build, for the causes above:$unbuilt"
echo "Built. A Rollyard that is already running takes the new platform image after:"
echo "  kubectl rollout restart deployment -l app.kubernetes.io/name=rollyard"
