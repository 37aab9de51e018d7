"""The releases that the working tree must stay compatible with."""

FIRST_RELEASE = "ad483813c9882799b69b31d506acd35ff924fcc5"
RELEASES = [
    FIRST_RELEASE,
]

# Findings that break no program, such as a pattern that was rewritten to accept more. Each has its reason.
ACCEPTED: dict[str, str] = {
    "crd: v1alpha1.spec: a new or changed rule: verifier.command is required": (
        "the schema required it of every verifier, and the rule that took its place spares Harbor jobs"
    ),
}
ACCEPTED |= {
    f"crd: v1alpha1.spec.{template}.spec{part}: no longer takes unknown fields": (
        "the schema names every field of a pod up to Kubernetes 1.37, and a job with any other failed at its first pod"
    )
    for template in ("podTemplate", "verifier.podTemplate")
    for part in (
        "",
        ".containers[]",
        ".containers[].env[]",
        ".containers[].volumeMounts[]",
        ".imagePullSecrets[]",
        ".initContainers[]",
        ".volumes[]",
    )
}
