"""Pure: the images that scripts/build_images.sh puts on a node. Their names on Docker Hub are someone else's."""

import re

from rollyard.schemas.base import JsonObject

# The chart's `rollyard.pullPolicy` has the same pattern.
_LOCAL = re.compile(r"^(?:(?:(?:index\.)?docker\.io/)?rollyard/(?P<ours>.+)|(?P<folder>[-a-z0-9]+):dev)$")
_ABSENT = re.compile(r'image "([^"]+)" is not present')


def forbid_pulls(pod: JsonObject) -> None:
    """Over any template's policy, which may have been meant for another of the job's images."""
    for container in (*pod["spec"].get("initContainers", []), *pod["spec"].get("containers", [])):
        if _LOCAL.match(str(container.get("image"))):
            container["imagePullPolicy"] = "Never"


def with_advice(message: str) -> str:
    """The kubelet's message, and how to build the image if it says that a local one is missing."""
    if not (absent := _ABSENT.search(message)) or not (local := _LOCAL.match(absent[1])):
        return message
    if local["folder"]:
        argument = f"./{local['folder']}"
    elif local["ours"].startswith("harbor-task:"):
        argument = "./FOLDER_OF_TASKS"
    else:
        # An environment's further images are named ENVIRONMENT-REPO.
        argument = re.split("[-:@]", local["ours"])[0]
    return (
        f"{message}. An image of this name is never pulled: build it with `scripts/build_images.sh {argument}`, "
        "or push it to your registry and use that name"
    )
