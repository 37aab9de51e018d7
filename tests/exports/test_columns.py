import io
import json
import subprocess
import sys
from datetime import UTC

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given
from hypothesis import strategies as st

from rollyard import EnvStep, Event, ModelCall, Rollout
from rollyard.schemas.columns import SCHEMA, to_batch, to_row
from tests.support.columns import to_record
from tests.support.conversations import rollout_of

numbers = st.floats(allow_nan=False, allow_infinity=False)
counts = st.integers(0, 2**63 - 1)
leaves = st.none() | st.booleans() | st.integers() | st.just(10**30 + 1) | numbers | st.text()
values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)
objects = st.dictionaries(st.text(), values, max_size=2)
steps = st.one_of(
    st.builds(
        ModelCall,
        request=objects,
        response=objects,
        prompt_token_ids=st.none() | st.lists(counts),
        logprobs=st.none() | st.lists(st.none() | numbers),
        policy_version=st.none() | counts,
        policy_versions=st.lists(st.fixed_dictionaries({"start": counts, "end": counts, "version": counts})),
        routed_experts=st.none() | st.just({"start": 1, "shape": (1, 1, 3), "dtype": "uint8", "data": "AAEC"}),
        sampling=objects,
    ),
    st.builds(EnvStep, observation=values, action=values, reward=st.none() | numbers, info=objects),
    st.builds(Event, data=values),
)
rollouts = st.builds(
    rollout_of,
    st.just([]),
    input=objects,
    output=values,
    reward=st.none() | numbers,
    error=st.none() | st.fixed_dictionaries({"kind": st.just("agent"), "message": st.text()}),
    metrics=st.dictionaries(st.text(), numbers, max_size=2),
    finished_at=st.none() | st.datetimes(timezones=st.just(UTC)),
    excluded=st.none() | st.text(),
    steps=st.lists(steps, max_size=3),
)


@given(rollouts)
def test_a_row_gives_back_its_record_exactly(rollout):
    record = json.loads(rollout.model_dump_json())
    sparse = json.loads(rollout.model_dump_json(exclude_defaults=True))
    for step, whole in zip(sparse["steps"], record["steps"], strict=True):
        step["kind"] = whole["kind"]
    rows = [to_row(record), to_row(rollout.model_dump()), to_row(sparse)]
    pq.write_table(pa.Table.from_batches([to_batch(rows)]), file := io.BytesIO())
    # As text, since 1 == 1.0 == True.
    assert [json.dumps(to_record(row)) for row in pq.ParquetFile(file).read().to_pylist()] == [json.dumps(record)] * 3


def test_every_field_has_a_column():
    assert SCHEMA.names == list(Rollout.model_fields)
    step_fields = {name for model in (ModelCall, EnvStep, Event) for name in model.model_fields}
    assert set(SCHEMA.field("steps").type.value_type.names) == step_fields | {"delta"}


def test_agents_and_commands_start_without_pyarrow():
    code = "import sys, rollyard.exports, rollyard.agent.entry; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
