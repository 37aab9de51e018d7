"""Which rollouts the plug-ins for trainers leave out."""

from rollyard.schemas.records import Rollout
from rollyard.sequences import TokenSequence


def why_left_out(rollout: Rollout, sequences: list[TokenSequence]) -> str | None:
    """The end of a sentence about the rollout, or None if it can be trained on."""
    if rollout.excluded is not None:
        return f"was excluded: {rollout.excluded}"
    if rollout.state != "succeeded":
        cause = rollout.error and rollout.error.message.partition("\n")[0]
        return f"failed: {cause}" if rollout.state == "failed" else f"was {rollout.state}"
    if rollout.reward is None:
        return "has no reward"
    if not sequences:
        calls = [step for step in rollout.steps if step.kind == "model_call"]
        return f"has no trainable tokens: {calls[-1].untrainable_reason if calls else 'it made no model call'}"
    if any(sequence.images for sequence in sequences):
        return "has images, which this trainer's plug-in does not pass on; train on those with TokenPipeline"
    return None
