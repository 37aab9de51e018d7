"""Let the model answer an OpenEnv server's questions. One WebSocket connection to /ws holds the whole episode."""

import os

from openenv.core import GenericEnvClient

import rollyard

SERVER = f"http://127.0.0.1:{os.environ.get('OPENENV_PORT', '8000')}"
INSTRUCTIONS = "Answer each question. End with #### and the answer alone."


async def answer_questions(attempt: rollyard.Attempt) -> float:
    messages = [{"role": "system", "content": INSTRUCTIONS}]
    rewards = []
    async with GenericEnvClient(base_url=SERVER) as environment:
        now = await environment.reset(**attempt.input)
        while not now.done:
            messages.append({"role": "user", "content": now.observation["question"]})
            reply = await attempt.async_openai.chat.completions.create(
                model=attempt.model, messages=messages, max_tokens=int(os.environ.get("MAX_TOKENS", "512"))
            )
            text = reply.choices[0].message.content or ""
            messages.append({"role": "assistant", "content": text})
            action = {"answer": text.rpartition("####")[2].strip()}
            before, now = now, await environment.step(action)
            step = rollyard.EnvStep(
                observation=before.observation["question"],
                action=action,
                reward=now.reward,
                next_observation=now.observation["question"],
                terminated=now.done,
            )
            attempt.record(step)
            rewards.append(now.reward)
    return sum(rewards) / len(rewards)


if __name__ == "__main__":
    rollyard.run_agent(answer_questions)
