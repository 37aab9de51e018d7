"""One training sequence a line."""

from collections import Counter
from collections.abc import Iterable
from typing import IO

from rollyard.exports.tally import Tally
from rollyard.exports.written import Written
from rollyard.schemas.records import ModelCall, Rollout
from rollyard.sequences import to_sequences
from rollyard.sequences.breaks import describe_counts


def write_sequences(rollouts: Iterable[Rollout], file: IO[bytes]) -> Written:
    tally = Tally()
    lines = 0
    calls = 0
    causes: Counter[str] = Counter()
    for rollout in tally.fit(rollouts):
        for step in rollout.steps:
            if isinstance(step, ModelCall) and not step.trainable and not step.auxiliary:
                tally.leave_out_call(rollout, step.untrainable_reason)
        if not (sequences := to_sequences(rollout)):
            tally.leave_out("nothing_trainable")
            continue
        file.writelines(sequence.model_dump_json().encode() + b"\n" for sequence in sequences)
        tally.keep(rollout)
        lines += len(sequences)
        calls += sum(len(sequence.calls) for sequence in sequences)
        causes.update(sequence.break_cause for sequence in sequences if sequence.break_cause)

    # A rollout's first call has nothing to continue, so it cannot break.
    breaks = lines - tally.rollouts
    later_calls = calls - tally.rollouts
    rate = breaks / later_calls if later_calls else None
    written = tally.written(lines)
    written.figures.update(calls=calls, breaks=breaks, break_rate=rate, break_causes=dict(causes))
    written.remarks.append(f"Model calls: {calls:,}.")
    if rate is not None:
        written.remarks.append(f"Breaks: {breaks:,} of {later_calls:,} later calls ({rate:.1%}) began a new sequence.")
    written.remarks.extend(f"  {line}" for line in describe_counts(causes))
    return written
