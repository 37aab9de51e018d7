"""Write products of two numbers to data/, as the Parquet files that verl reads."""

import random
from itertools import product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

pairs = random.Random(0).sample(list(product(range(11, 1000), range(11, 100))), 1152)
rows = [
    {
        "data_source": "products",
        "prompt": [{"role": "user", "content": f"What is {left} * {right}?"}],
        "reward_model": {"ground_truth": str(left * right)},
        "extra_info": {"index": index},
    }
    for index, (left, right) in enumerate(pairs)
]
Path("data").mkdir(exist_ok=True)
pq.write_table(pa.Table.from_pylist(rows[:1024]), "data/train.parquet")
pq.write_table(pa.Table.from_pylist(rows[1024:]), "data/validation.parquet")
