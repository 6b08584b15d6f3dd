"""Jobs that start a new process or read files. Files and bytecode are in the system's cache."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from sklearn.datasets import load_digits

import longaxis

from .data import (
    SETTINGS,
    compute_fingerprint,
    compute_reference_variances,
    get_cached_path,
    load_cells,
    load_dense,
    load_embeddings,
)
from .jobs import (
    MODULES,
    compute_singular_value_error,
    get_modules,
    import_optional,
    limit_components,
    to_polars,
)
from .measure import Case, Timed, sample_memory
from .report import format_seconds

FIRST_CALL_SCRIPT = """
import json, pickle, sys, time
values = pickle.load(open(sys.argv[1], "rb"))
start = time.perf_counter()
{setup}
seconds = [time.perf_counter() - start]
for _ in range(2):
    start = time.perf_counter()
    scores = {call}
    seconds.append(time.perf_counter() - start)
print(json.dumps([seconds, scores.astype(float).var(axis=0, ddof=1).tolist()]))
"""
PANDAS_SCRIPT = """
import json, pickle, sys, pandas
from {module} import PCA
from sklearn.preprocessing import StandardScaler
table = pandas.read_{format}(sys.argv[1])
scaler, pca = StandardScaler(), PCA(25)
pca.fit(scaler.fit_transform(table))
pickle.dump((scaler, pca), open(sys.argv[2], "wb"))
variances = pca.explained_variance_ * (1 - 1 / len(table))
print(json.dumps(dict(explained_variance=variances.tolist())))
"""
SHARD_COUNT = 5


def run_python(*arguments):
    """Run Python with an empty home directory. The value is its standard output."""
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"HOME": home, "XDG_CACHE_HOME": home}
        command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process,
            sample_memory(process.pid) as sizes,
        ):
            output = process.communicate()[0]
            seconds = time.perf_counter() - start
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Timed(seconds, output, f"{max(sizes) / 1e6:.0f} MB")


def save_pickle(value, path):
    with path.open("wb") as file:
        pickle.dump(value, file)


def time_first_call(values_path, setup, call, *arguments):
    """The time includes the library's imports, but not NumPy's."""
    script = FIRST_CALL_SCRIPT.format(setup=setup, call=call)
    seconds, variances = json.loads(run_python("-c", script, values_path, *arguments).value)
    detail = f"first call {format_seconds(seconds[1])}, second {format_seconds(seconds[2])}"
    return Timed(seconds[0] + seconds[1], variances, detail)


def cache_pickle(values):
    return get_cached_path(f"{compute_fingerprint(values)}.pickle", partial(save_pickle, values))


def make_first_fit_case(values, k):
    path, k = cache_pickle(values), limit_components(k, values.shape)
    call = f"PCA({k}).fit_transform(values)"
    calls = {
        name: partial(time_first_call, path, f"from {MODULES[name]} import PCA", call)
        for name in get_modules()
    }
    expected = compute_reference_variances(values, k if sp.issparse(values) else None, False)
    return Case(calls, partial(compute_singular_value_error, expected=expected))


def make_first_transform_case(values, k):
    """A service loads a saved model and scores its first request."""
    directory, calls = tempfile.TemporaryDirectory(), {}
    for name, module in get_modules().items():
        pca, path = module.PCA(k).fit(values), Path(directory.name, f"{module.__name__}.npz")
        if module is longaxis:
            pca.save(path)
            setup = "import longaxis; model = longaxis.load(sys.argv[2])"
        else:
            save_pickle(pca, path)
            setup = "model = pickle.load(open(sys.argv[2], 'rb'))"
        request = cache_pickle(values[:256])
        calls[name] = partial(time_first_call, request, setup, "model.transform(values)", path)
    return Case(calls, close=directory.cleanup)


def make_command_case(path, expected, *options):
    """Run `longaxis fit` on `path`. `close` removes the directory that receives the model."""
    directory = tempfile.TemporaryDirectory()
    command = "-m", "longaxis", "fit", path, *options, "--json", "-o", f"{directory.name}/model.npz"

    def compute_error(output):
        return compute_singular_value_error(json.loads(output)["explained_variance"], expected)

    calls = {"longaxis": partial(run_python, *command)}
    return Case(calls, compute_error, close=directory.cleanup)


def make_table_case(file_format):
    """The peers read with pandas, standardize, fit and pickle the model."""
    values = load_dense(284_807, 30)
    write = getattr(to_polars(values), f"write_{file_format}")
    path = get_cached_path(f"{compute_fingerprint(values)}.{file_format}", write)
    expected = compute_reference_variances(values, None, True)
    case = make_command_case(path, expected, "--scale", "-k", 25)
    for name in list(get_modules())[1:] if import_optional("pandas") else ():
        script = PANDAS_SCRIPT.format(module=MODULES[name], format=file_format)
        case.calls[name] = partial(run_python, "-c", script, path, os.devnull)
    return case


def cache_shards(file_format):
    """Return 300,000 x 768 float32 values, and a directory that holds them as shards."""
    import polars as pl

    values = load_dense(300_000, 768, "f4")

    def write_shards(directory):
        directory.mkdir(exist_ok=True)
        for index, shard in enumerate(np.array_split(values, SHARD_COUNT)):
            path = directory / f"{index}.{file_format}"
            if file_format == "npy":
                np.save(path, shard)
            else:
                pl.DataFrame({"vector": shard}).write_parquet(path)

    return values, get_cached_path(f"{compute_fingerprint(values)}-{file_format}", write_shards)


def make_shard_command_case(file_format):
    values, directory = cache_shards(file_format)
    expected = compute_reference_variances(values, None, False)
    return make_command_case(directory, expected, "-k", limit_components(128, values.shape))


def make_shard_rate_case(file_format, k, baseline):
    """Fit shards in this process. The speedup is the fraction of the baseline's rate."""
    import polars as pl
    import pyarrow.parquet as pq

    values, directory = cache_shards(file_format)
    paths, pca = sorted(directory.iterdir()), longaxis.PCA(limit_components(k, values.shape))
    baselines = {
        "memory": {"fit in memory": partial(pca.fit, values)},
        "decoder": {
            "polars, decoding only": lambda: pl.read_parquet(paths).height,
            "pyarrow, decoding only": lambda: pq.read_table(paths).num_rows,
        },
    }
    return Case({"longaxis": partial(pca.fit, directory)} | baselines[baseline])


def make_large_file_case(gigabytes):
    """Show that peak memory does not grow with the file. The file is not kept."""
    block, directory = load_dense(6250, 2000), tempfile.TemporaryDirectory()
    copy_count = 2 if SETTINGS.is_tiny else 10 * gigabytes
    path, shape = f"{directory.name}/values.npy", (copy_count * len(block), block.shape[1])
    np.lib.format.open_memmap(path, "w+", float, shape).reshape(-1, *block.shape)[...] = block
    factor = copy_count * (len(block) - 1) / (shape[0] - 1)
    case = make_command_case(path, compute_reference_variances(block) * factor, "-k", 20)
    return case._replace(close=lambda: (case.close(), directory.cleanup()))


FIRST_CALL = {
    "digits, k=2": lambda: make_first_fit_case(load_digits().data, 2),
    "284,807 x 29, k=25": lambda: make_first_fit_case(load_dense(284_807, 29), 25),
    "embeddings, 20,000 x 384, k=96": lambda: make_first_fit_case(load_embeddings(20_000, 384), 96),
    "20,000 x 2,000, k=50": lambda: make_first_fit_case(load_dense(20_000, 2000), 50),
    "cells, sparse 3,774 x 16,791, k=50": lambda: make_first_fit_case(load_cells(), 50),
    "load a model, transform 256 x 384": lambda: make_first_transform_case(
        load_embeddings(20_000, 384), 30
    ),
}

FILES = {
    "CSV to model, 284,807 x 30": partial(make_table_case, "csv"),
    "Parquet to model, 284,807 x 30": partial(make_table_case, "parquet"),
    "npy shards to model, 300,000 x 768": partial(make_shard_command_case, "npy"),
    "Parquet shards to model, 300,000 x 768": partial(make_shard_command_case, "parquet"),
    "longaxis --help": lambda: Case({"longaxis": partial(run_python, "-m", "longaxis", "--help")}),
}

SHARDS = {
    "npy shards, 300,000 x 768, k=128": partial(make_shard_rate_case, "npy", 128, "memory"),
    "Parquet shards, 300,000 x 768, k=128": partial(make_shard_rate_case, "parquet", 128, "memory"),
    "Parquet shards against the decoder": partial(make_shard_rate_case, "parquet", 128, "decoder"),
}

OUT_OF_CORE = {
    f"{size} GB npy of 2,000 columns, k=20": partial(make_large_file_case, size) for size in (1, 10)
}

TABLES = {"first-call": FIRST_CALL, "files": FILES, "shards": SHARDS, "out-of-core": OUT_OF_CORE}
