"""Small files that would expand beyond memory, and corrupt archives, raise with the cause."""

import gzip

import numpy as np
import openpyxl
import pytest
from scipy import sparse

from longaxis._io.table import ReaderConfig, open_table
from longaxis.exceptions import InputError


@pytest.mark.parametrize("rows", [0, 20_000])
def test_line_longer_than_limit(read, rows):
    config = ReaderConfig(2**16, head_bytes=2**15, max_line_bytes=2**17)
    with pytest.raises(InputError, match="a line is longer than"):
        read(gzip.compress(b"a,b\n" + b"1,2\n" * rows + b"1," * 2**19), config=config).read_all()


def test_too_many_cells_in_a_row(read):
    with pytest.raises(InputError, match="line 1: a row of text can have at most 100 cells"):
        read("1," * 200, config=ReaderConfig(max_column_count=100))


def test_run_of_blank_rows_ends_before_a_second_table(read):
    table = read("a,b\n1,2\n3,5\n" + ",\n" * 50_000 + "4,4\n\n\n\n\np,q\n7,8\n")
    assert table.read_all().values.tolist() == [[1, 2], [3, 5], [4, 4]]


def test_cell_far_from_the_table(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    for row in (["a", "b"], [1, 2], [3, 5]):
        book.active.append(row)
    book.active["XFD1048576"].number_format = "0.00"
    book.save(path)
    assert open_table(path).read_all().values.tolist() == [[1, 2], [3, 5]]
    book.active["XFD1048576"] = 1
    book.save(path)
    with pytest.raises(InputError, match="extends to row 1,048,576 and column 16,384"):
        open_table(path)


@pytest.mark.parametrize("shape", [(2, 10**14), (10**14, 2)])
def test_sparse_file_with_oversized_shape(tmp_path, shape):
    np.savez(tmp_path / "x.npz", format="coo", shape=shape, data=[1.0], row=[0], col=[0])
    with pytest.raises(InputError, match="Check its shape"):
        open_table(tmp_path / "x.npz")


@pytest.mark.parametrize("offset", [6, 8])
def test_corrupt_zip_directory(tmp_path, offset):
    path = tmp_path / "x.npz"
    sparse.save_npz(path, sparse.csr_array(np.eye(3)))
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\x01\x02") + offset] = 127
    path.write_bytes(content)
    with pytest.raises(InputError, match="corrupt"):
        open_table(path)
