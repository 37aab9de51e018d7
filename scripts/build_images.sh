#!/usr/bin/env bash
# Build rollyard/platform:dev, then rollyard/ENVIRONMENT:dev from each images/ENVIRONMENT/Dockerfile named.
# One with a repo.Dockerfile also gets rollyard/ENVIRONMENT-REPO:dev for each examples/ENVIRONMENT/repos/REPO.
# A FOLDER of your own, written with a slash as in ./my-env, is built from its Dockerfile as my-env:dev.
#
#   scripts/build_images.sh [--target TARGET] [ENVIRONMENT...] [FOLDER...]
#
# Targets:
#   minikube      build on minikube's nodes (the default; MINIKUBE_PROFILE picks the cluster)
#   docker        build with the local Docker, to tag and push yourself
#   kind          build with Docker and load into kind (KIND_CLUSTER_NAME picks the cluster)
#   testcluster   build into scripts/testcluster, with the Redis image that it cannot pull
set -euo pipefail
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

# minikube sends its nodes only the context, so the Dockerfile is copied there. It also exits 0 when a build fails,
# so a label gives each finished build a new image id, and that is the proof.
build_minikube() {
  local before name=Dockerfile.minikube-$$
  staged=$3/$name
  trap 'rm -f "$staged"' EXIT
  { cat "$2"; printf '\nLABEL dev.rollyard.build="%s-%s"\n' "$(date +%s)" $$; } >"$staged"
  before=$(minikube_image_ids "$1")
  minikube image build --all --tag "$1" --file "$name" "$3"
  rm "$staged"
  [[ -n $(comm -13 <(echo "$before") <(minikube_image_ids "$1")) ]] ||
    die 1 "minikube did not build $1. The cause is above, or in 'minikube logs'."
}
build_docker() { docker build --tag "$1" --file "$2" "$3"; }
build_kind() { build_docker "$@"; kind load docker-image "$1"; }
build_testcluster() { scripts/testcluster/testcluster build "$1" -f "$2" "$3"; }

build() {
  echo "==> $1"
  "build_$target" "$@"
}

target=minikube
wanted=""
folders=()
while (($#)); do
  case $1 in
    -h | --help) sed -n '2,12s/^# \{0,1\}//p' "$SELF"; printf '\nEnvironments: %s\n' "$(environments | xargs)"; exit ;;
    --target) (($# > 1)) || die 2 "--target needs a value (see --help)."; target=$2; shift ;;
    --target=*) target=${1#*=} ;;
    -*) die 2 "unknown option $1 (see --help)." ;;
    platform) ;;
    */*)
      folder=$(cd "$CALLED_FROM" && cd "$1" 2>/dev/null && [[ -f Dockerfile ]] && pwd -P) ||
        die 2 "there is no Dockerfile in $1. 'rollyard init' writes one."
      folders+=("$folder")
      ;;
    *)
      environments | grep -Fx -- "$1" >/dev/null ||
        die 2 "there is no images/$1/Dockerfile. The environments are: $(environments | xargs). For a folder, write ./$1."
      wanted="$wanted $1"
      ;;
  esac
  shift
done

case $target in
  minikube) need minikube; minikube status >/dev/null 2>&1 || die 1 "minikube is not running. Run 'minikube start'." ;;
  docker) need docker ;;
  kind) need docker; need kind ;;
  testcluster) build rollyard/redis:test tests/e2e/redis/Dockerfile tests/e2e/redis ;;
  *) die 2 "unknown target '$target'. Choose minikube, docker, kind or testcluster." ;;
esac

build rollyard/platform:dev images/platform/Dockerfile .
for name in $wanted; do
  build "rollyard/$name:dev" "images/$name/Dockerfile" examples
  [[ -f images/$name/repo.Dockerfile ]] || continue
  for repo in "examples/$name/repos"/*/; do
    build "rollyard/$name-$(basename "$repo"):dev" "images/$name/repo.Dockerfile" "${repo%/}"
  done
done
for folder in ${folders[@]+"${folders[@]}"}; do
  # The name that `rollyard init` puts in job.yaml.
  name=$(basename "$folder" | LC_ALL=C tr '[:upper:]' '[:lower:]' | LC_ALL=C tr -cs 'a-z0-9' - | cut -c 1-63 | sed 's/^-//; s/-$//')
  build "${name:-my-env}:dev" "$folder/Dockerfile" "$folder"
done
echo "Built. A Rollyard that is already running takes the new platform image after:"
echo "  kubectl rollout restart deployment -l app.kubernetes.io/name=rollyard"
