import pytest

from longaxis._io.table import ReaderConfig, ReadOptions, open_table

# Small enough that a few thousand rows span several blocks.
SMALL_BLOCKS = ReaderConfig(batch_bytes=2**16, head_bytes=2**15, thread_count=2)


@pytest.fixture
def read(tmp_path):
    """Write text or bytes to a file, and open it with the given reader options."""

    def write_and_open(
        content, *, features=None, keep=(), keep_empty_rows=False, config=SMALL_BLOCKS, **options
    ):
        path = tmp_path / options.pop("name", "t.csv")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return open_table(
            path,
            ReadOptions(**options),
            features=features,
            keep=keep,
            keep_empty_rows=keep_empty_rows,
            config=config,
        )

    return write_and_open
