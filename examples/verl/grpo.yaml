# GRPO on one GPU, with rollouts from the job in job.yaml. All that is not here is verl's default.
hydra:
  searchpath: [pkg://verl.trainer.config]

defaults:
  - ppo_trainer
  - _self_

data:
  train_files: data/train.parquet
  val_files: data/validation.parquet
  train_batch_size: 32
  max_prompt_length: 256
  max_response_length: 768

algorithm:
  adv_estimator: grpo

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-0.5B-Instruct
  actor:
    optim: {lr: 1.0e-6}
    ppo_mini_batch_size: 16
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 8192
  rollout:
    name: vllm
    n: 8
    tensor_model_parallel_size: 1
    gpu_memory_utilization: 0.5
    # The sum of the two lengths above, so that no sequence is longer than verl trains on.
    max_model_len: 1024
    agent:
      agent_loop_manager_class: rollyard.integrations.verl.RolloutManager
    custom:
      rollyard:
        job: verl-products
        tokenizer: ${actor_rollout_ref.model.path}
        timeout: 1800

trainer:
  project_name: rollyard
  experiment_name: verl-products
  logger: [console]
  nnodes: 1
  n_gpus_per_node: 1
  total_epochs: 2
  save_freq: 10
  test_freq: 10
  v1:
    sampler:
      # Replaces a group that has no usable episode with the next prompt.
      sync_refill_failed_groups: true
