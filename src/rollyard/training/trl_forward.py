"""Has a `GRPOTrainer` run each sequence of a row through the model by itself.

One method of the trainer gives the logprobs of the policy, the old policy and the reference. With that wrapped, the
rest of TRL sees an episode as one completion, and every loss weighs it as one.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from rollyard.training.trl_rows import Part, split_row

# These are handed a row's ids, and only TRL's own are known to reach the model through the last of them.
_READERS_OF_ROWS = (
    "_prepare_inputs",
    "_generate_and_score_completions",
    "compute_loss",
    "_compute_loss",
    "_get_per_token_logps_and_entropies",
)


def overridden_methods(trainer: Any) -> list[str]:
    """The trainer's methods that are not TRL's, and so might give a joined row to a model as it is."""
    modules = {name: getattr(getattr(trainer, name, None), "__module__", None) or "" for name in _READERS_OF_ROWS}
    return [name for name, module in modules.items() if not module.startswith("trl.")]


def forward_by_sequence(trainer: Any) -> None:
    import torch

    forward = trainer._get_per_token_logps_and_entropies

    @wraps(forward)
    def by_sequence(
        model: Any,
        input_ids: Any,
        attention_mask: Any,
        logits_to_keep: int,
        batch_size: int | None = None,
        **options: Any,
    ) -> tuple[Any, Any, Any]:
        # One forward pass for each that TRL would make, since distributed processes must all make as many.
        size = batch_size or len(input_ids)
        results = [
            _forward_rows(trainer, forward, model, ids, mask.bool(), logits_to_keep, options)
            for ids, mask in zip(input_ids.split(size), attention_mask.split(size), strict=True)
        ]
        logprobs, entropies, aux_losses = zip(*results, strict=True)
        return (
            torch.cat(logprobs),
            None if entropies[0] is None else torch.cat(entropies),
            None if aux_losses[0] is None else torch.stack(aux_losses).mean(),
        )

    trainer._get_per_token_logps_and_entropies = by_sequence


def _forward_rows(
    trainer: Any, forward: Callable[..., Any], model: Any, ids: Any, mask: Any, width: int, options: dict[str, Any]
) -> tuple[Any, Any, Any]:
    """The last `width` columns of `ids` and `mask` are the rows' completions."""
    import torch

    parts: list[Part] = []
    for row, present in zip(ids, mask, strict=True):
        parts += split_row(row[:-width][present[:-width]].tolist(), row[-width:][present[-width:]].tolist())
    prompts, prompt_mask = _pad(trainer, [part.prompt_ids for part in parts], "left", ids.device)
    completions, completion_mask = _pad(trainer, [part.completion_ids for part in parts], "right", ids.device)
    logprobs, entropies, aux_loss = forward(
        model,
        torch.cat([prompts, completions], dim=1),
        torch.cat([prompt_mask, completion_mask], dim=1),
        completions.size(1),
        **options,
    )

    def by_row(values: Any) -> Any:
        # Both masks select the same tokens in the same order.
        return values.new_zeros(len(ids), width).masked_scatter(mask[:, -width:], values[completion_mask.bool()])

    return by_row(logprobs), None if entropies is None else by_row(entropies), aux_loss


def _pad(trainer: Any, lists: list[list[int]], side: str, device: Any) -> tuple[Any, Any]:
    """The ids and their attention mask, padded as TRL pads them, and at least one column wide."""
    import torch
    from trl.trainer.utils import pad

    filler = trainer._tokenizer.pad_token_id
    ids = [torch.tensor(each or [filler]) for each in lists]
    masks = [torch.tensor([1] * len(each) or [0]) for each in lists]
    layout = {"padding_side": side, "pad_to_multiple_of": trainer.pad_to_multiple_of}
    return pad(ids, padding_value=filler, **layout).to(device), pad(masks, padding_value=0, **layout).to(device)
