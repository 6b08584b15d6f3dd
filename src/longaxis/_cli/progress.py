"""A progress bar that appears only on a terminal, and only after a delay."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longaxis._model.scoring import ProgressCallback

DELAY_SECONDS = 1.0


@contextmanager
def show_progress() -> Iterator[ProgressCallback | None]:
    """Yield a callback that counts rows, or None if stderr is not a terminal."""
    deadline, bar, current_pass, row_count = time.monotonic() + DELAY_SECONDS, None, 1, 0

    def update_bar(new_row_count: int, total: int | None, pass_number: int) -> None:
        nonlocal bar, current_pass, row_count
        if pass_number != current_pass:
            current_pass, row_count = pass_number, 0
            if bar is not None:
                bar.set_description(f"Pass {pass_number}", refresh=False)
                bar.reset()
        row_count += new_row_count
        if bar is None and time.monotonic() >= deadline:
            from tqdm import tqdm

            title = f"Pass {pass_number}"
            bar = tqdm(None, title, total, False, unit=" rows", unit_scale=True, initial=row_count)
        if bar is not None:
            bar.total = total and max(total, row_count)
            bar.update(row_count - bar.n)

    try:
        yield update_bar if sys.stderr.isatty() else None
    finally:
        if bar is not None:
            bar.close()
