"""Ask for a word, then for the same word again. Each reply that begins with it earns half the reward."""

import random
import re

import rollyard


async def repeat(attempt: rollyard.Attempt) -> float:
    word = attempt.input["prompt"]
    messages = [{"role": "system", "content": "Be brief."}]
    # Each rollout of the job gets its own seeds, and the same ones in every run.
    seeds = random.Random(attempt.rollout_id.partition(".")[2])
    reward = 0.0
    for request in (f"Say {word}.", "Again."):
        messages.append({"role": "user", "content": request})
        reply = await attempt.async_openai.chat.completions.create(
            model=attempt.model, messages=messages, max_tokens=2, seed=seeds.getrandbits(31)
        )
        text = reply.choices[0].message.content or ""
        messages.append({"role": "assistant", "content": text})
        if re.findall(r"\w+", text.lower())[:1] == [word]:
            reward += 0.5
    return reward


if __name__ == "__main__":
    rollyard.run_agent(repeat)
