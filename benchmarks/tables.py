"""The time of `tempscale fit` on a 500 MB CSV file, relative to `pandas.read_csv` alone."""

import contextlib
import io
import tempfile
from pathlib import Path

import pandas
import pyarrow.csv
from common import (
    create_classifier_logits,
    format_time,
    measure_median_times,
    print_header,
    print_row,
)

from tempscale_torch import cli

ROW_COUNT, CLASS_COUNT = 50_000, 1000


def write_table(path: Path) -> None:
    """Write logits and labels with pyarrow, which is much faster than `DataFrame.to_csv`."""
    logits, target = create_classifier_logits(ROW_COUNT, CLASS_COUNT)
    columns = {f"logit_{index}": column for index, column in enumerate(logits.T.numpy())}
    pyarrow.csv.write_csv(pyarrow.table(columns | {"label": target.numpy()}), path)


def run_fit(path: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(["fit", str(path)]) == 0


def main() -> None:
    print_header(f"{ROW_COUNT:,} x {CLASS_COUNT:,}", "tempscale fit", "pandas.read_csv", "ratio")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "logits.csv")
        write_table(path)
        times = measure_median_times(lambda: run_fit(path), lambda: pandas.read_csv(path))
        size = f"{path.stat().st_size / 1e6:.0f} MB"
        print_row(size, *map(format_time, times), f"{times[0] / times[1]:.2f}")


if __name__ == "__main__":
    main()
