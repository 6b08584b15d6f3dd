"""Time `analyze`: its tables beside prince's, and the whole command.

Run as `python -m benchmarks.analysis`. It needs the `bench` extra.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import polars as pl
import prince

import longaxis
from longaxis._text import format_table

from . import measure

PENGUINS = Path(__file__).parents[1] / "examples" / "penguins.csv"
FRAUD_SHAPE, MIXED_SHAPE, K = (284_807, 30), (100_000, 20), 5
# A typical table, then ten times its rows and ten times its columns.
SCALING_SHAPES = [(28_481, 30), FRAUD_SHAPE, (28_481, 300)]


def make_table(n_samples, n_features):
    """Return K factors plus noise."""
    generator = np.random.default_rng(0)
    values = generator.normal(size=(n_samples, K)) @ generator.normal(size=(K, n_features))
    values += generator.normal(size=values.shape)
    return pd.DataFrame(values, columns=[f"V{j + 1}" for j in range(n_features)])


def make_mixed_table(n_samples, n_features):
    """Return a table in which half of the columns are cut into five categories."""
    table = make_table(n_samples, n_features)
    for name in table.columns[n_features // 2 :]:
        table[name] = pd.qcut(table[name], 5, labels=list("abcde")).astype(str)
    return table


def compute_tables(table, k):
    analysis = longaxis.analyze(table, k)
    names = "variance correlations contributions cos2 scores row_contributions row_cos2"
    return [getattr(analysis, name) for name in names.split()]


def compute_prince_tables(table):
    pca = prince.PCA(n_components=K).fit(table)
    rows = [pca.row_coordinates(table), pca.row_contributions_, pca.row_cosine_similarities(table)]
    columns = [pca.column_correlations, pca.column_contributions_, pca.column_cosine_similarities_]
    return [pca.eigenvalues_summary, *columns, *rows]


def compute_famd_scores(table):
    return longaxis.analyze(table, K, mixed=True, ddof=0).scores


def compute_prince_famd_scores(table):
    return prince.FAMD(n_components=K).fit(table).row_coordinates(table)


def run_command(path, output_directory, *flags):
    """Run the command in a new process: imports, reading, report, workbook and model."""
    arguments = ["analyze", str(path), "-o", str(output_directory), *flags]
    subprocess.run([sys.executable, "-m", "longaxis", *arguments], check=True, capture_output=True)


def measure_seconds(function, *arguments):
    return measure.measure_best_time(partial(function, *arguments), budget=10)[0]


def format_shape(shape):
    return f"{shape[0]:,} x {shape[1]}"


def compare_with_prince():
    table, mixed = make_table(*FRAUD_SHAPE), make_mixed_table(*MIXED_SHAPE)
    pca_seconds = measure_seconds(compute_prince_tables, table)
    cases = [
        (f"PCA, k = {K}", FRAUD_SHAPE, measure_seconds(compute_tables, table, K), pca_seconds),
        ("PCA, default k", FRAUD_SHAPE, measure_seconds(compute_tables, table, None), pca_seconds),
        (
            f"FAMD, k = {K}",
            MIXED_SHAPE,
            measure_seconds(compute_famd_scores, mixed),
            measure_seconds(compute_prince_famd_scores, mixed),
        ),
    ]
    rows = [
        (name, format_shape(shape), f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}x")
        for name, shape, ours, theirs in cases
    ]
    print(format_table([("tables", "shape", "longaxis", "prince", "speedup"), *rows]))


def time_commands():
    rows = [("whole command", "default", "--robust")]
    with TemporaryDirectory() as directory:
        paths = {"penguins": PENGUINS}
        for index, shape in enumerate(SCALING_SHAPES):
            paths[format_shape(shape)] = path = Path(directory, f"{index}.csv")
            pl.from_pandas(make_table(*shape)).write_csv(path)
        for name, path in paths.items():
            command = partial(run_command, path, Path(directory, "results"))
            times = measure_seconds(command), measure_seconds(command, "--robust")
            rows.append((name, *(f"{seconds:.2f} s" for seconds in times)))
    print(format_table(rows))


if __name__ == "__main__":
    print(measure.describe_machine())
    compare_with_prince()
    time_commands()
