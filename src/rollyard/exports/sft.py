"""One conversation a line, in chat format, for supervised fine-tuning."""

from collections.abc import Iterable
from typing import IO

from rollyard.common import jsontext
from rollyard.exports.conversations import Conversation, to_conversations
from rollyard.exports.tally import Tally
from rollyard.exports.written import Written
from rollyard.schemas.base import JsonObject
from rollyard.schemas.records import Rollout


def write_sft(rollouts: Iterable[Rollout], file: IO[bytes]) -> Written:
    """Text needs no token ids, so a call that is untrainable for want of them is written."""
    tally = Tally()
    lines = 0
    with_images = 0
    for rollout in tally.fit(rollouts):
        conversations, problems = to_conversations(rollout)
        whole = []
        for conversation in conversations:
            if conversation.messages[0].call:
                problems.append("the call has no prompt as text")
            else:
                whole.append(conversation)
        for problem in problems:
            tally.leave_out_call(rollout, problem)
        if not whole:
            tally.leave_out("nothing_trainable")
            continue
        for index, conversation in enumerate(whole):
            file.write(jsontext.dumps(_line(rollout, index, conversation)) + b"\n")
            if any(message.has_images for message in conversation.messages):
                with_images += 1
        tally.keep(rollout)
        lines += len(whole)
    written = tally.written(lines)
    written.figures["records_with_images"] = with_images
    if with_images:
        written.remarks.append(
            f"Conversations with images: {with_images:,}. Those are `image_url` parts of their messages. "
            "TRL's SFTTrainer would train without them, as it reads images only from an `images` column."
        )
    return written


def _line(rollout: Rollout, index: int, conversation: Conversation) -> JsonObject:
    return {
        "messages": [
            chat | {"weight": 0 if call is None else 1} if chat["role"] == "assistant" else chat
            for chat, call in conversation.messages
        ],
        "tools": conversation.tools,
        "chat_template_kwargs": conversation.template_options,
        "rollout_id": rollout.id,
        "task_id": rollout.task_id,
        "group_id": rollout.group_id,
        "sample": rollout.sample,
        "split": rollout.split,
        "conversation_index": index,
        "reward": rollout.reward,
        "truncated": any(call.truncated for _, call in conversation.messages if call),
    }
