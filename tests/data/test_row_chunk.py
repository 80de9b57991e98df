import pytest
import torch

from tempscale_torch.data.row_chunk import SplitExampleReducer, iterate_chunks
from tempscale_torch.data.rows import build_rows


@pytest.mark.parametrize("max_row_count", [1, 4, 5, 14, 15, 31, 100])
def test_sum_of_squared_example_sums_is_independent_of_the_chunk_size(max_row_count):
    values = torch.randn(4, 3, 5, dtype=torch.float64)
    rows = build_rows(torch.zeros(4, 3, 5, 2), values, "multiclass", -1, None)
    reducer = SplitExampleReducer(lambda sums: sums.square().sum())
    total = sum(
        reducer.compute_increment(chunk, chunk.sum_by_example(chunk.target))
        for chunk in iterate_chunks(rows, max_row_count)
    )
    torch.testing.assert_close(total, values.sum((1, 2)).square().sum())
