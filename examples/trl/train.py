"""Train a small model with TRL's GRPOTrainer on the CPU, from two-turn rollouts that its current weights serve."""

import argparse
import os
import tempfile
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
# The agent shares these cores, and torch's threads would otherwise spin while they wait for one another.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

try:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer
except ImportError as error:
    raise SystemExit(f"This needs the `trl` extra ({error}). Run `pip install '.[trl]'` in the checkout.") from None

import rollyard
from rollyard.training.trl import GRPORollouts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "cat dog fish bird tree water fire rain snow book house car red blue green food music light time love"
HELD_OUT = "sun star horse milk black river paper school"
JOB = {
    "isolation": "Session",
    "config": {"command": ["python", "agent.py"]},
    "tasks": {"keepOpen": True},
    "parallelism": 32,
    "model": {"name": "policy"},
}


def train(steps: int, groups: int, eval_steps: int, out: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = GRPOConfig(
        output_dir=str(out),
        max_steps=steps,
        learning_rate=5e-6,
        num_generations=8,
        per_device_train_batch_size=8 * groups,
        eval_strategy="steps" if eval_steps else "no",
        eval_steps=eval_steps or None,
        eval_on_start=bool(eval_steps),
        num_generations_eval=4,
        per_device_eval_batch_size=32,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    with (
        rollyard.serve_model(model, tokenizer, name="policy") as url,
        rollyard.RolloutStore.open(out / "rollouts") as store,
    ):
        store.add_model(rollyard.Model(name="policy", endpoints=[url]))
        job = store.create_job("repeat", JOB).job_id
        rollouts = GRPORollouts(store, job)
        trainer = GRPOTrainer(
            model=model,
            processing_class=tokenizer,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": WORDS.split()}),
            eval_dataset=Dataset.from_dict({"prompt": HELD_OUT.split()}),
            rollout_func=rollouts,
            reward_funcs=rollouts.reward,
        )
        with store.running_here(job, Path(__file__).parent):
            trainer.train()
            store.close_job(job)
    trainer.save_model()
    trainer.save_state()
    print(f"The model, its log (trainer_state.json) and its rollouts are in {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--groups", type=int, default=2, help="of 8 rollouts, in each step; default: %(default)s")
    parser.add_argument("--eval-steps", type=int, default=10, help="0 for no evaluation; default: %(default)s")
    parser.add_argument("--out", type=Path, help="a new or empty folder; default: a temporary one, which is kept")
    args = parser.parse_args()
    if args.steps < 1 or not 1 <= args.groups <= len(WORDS.split()) or args.eval_steps < 0:
        parser.error(
            f"--steps must be at least 1, --groups from 1 to {len(WORDS.split())}, and --eval-steps at least 0"
        )
    if args.out and args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        parser.error(f"--out must be a new or empty folder, and {args.out} is not")
    train(args.steps, args.groups, args.eval_steps, args.out or Path(tempfile.mkdtemp(prefix="rollyard-trl-")))
