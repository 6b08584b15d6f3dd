import json
from typing import NamedTuple

import pytest
from cli_helpers import FRAME

from longaxis._cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def run_cli(tmp_path, monkeypatch, capsys):
    """Run a command beside the table, stored as data.csv and as three shards in parts/."""
    monkeypatch.chdir(tmp_path)
    FRAME.write_csv("data.csv")
    (tmp_path / "parts").mkdir()
    for i, part in enumerate(FRAME.iter_slices(100)):
        part.write_csv(f"parts/part-{i}.csv")

    def run_cli(line, *more, status=0):
        result = Result(main([*line.split(), *map(str, more)]), *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run_cli
