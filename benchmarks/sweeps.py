"""Jobs that look for weak spots: random draws, solver selection, growth with size, and Dask."""

import itertools
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import sklearn.decomposition
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

import longaxis

from .data import compute_reference_variances, generate_counts, generate_dense, load_dense
from .jobs import (
    compute_singular_value_error,
    import_optional,
    limit_components,
    make_analysis_case,
    make_fit_case,
    make_incremental_case,
    make_method_case,
    make_monitor_case,
    to_pandas,
    to_polars,
)
from .measure import Case, Timed

RANDOM_CALL_COUNT, RANDOM_WORKFLOW_COUNT = 48, 12
SOLVERS = ["full", "covariance_eigh", "arpack", "randomized"]
CALLS = [
    *["fit"] * 4,
    *["fit_transform"] * 4,
    *["transform"] * 2,
    *["inverse_transform", "score", "partial_fit", "mle", "fraction"],
    *SOLVERS,
]
DENSE_CALLS = ["partial_fit", "mle", "fraction", "full", "randomized", "score"]
CONVERTERS = {
    "float64": lambda x: x,
    "float32": lambda x: x.astype("f4"),
    "float64, Fortran order": np.asfortranarray,
    "float32, Fortran order": lambda x: np.asfortranarray(x, "f4"),
    "float16": lambda x: x.astype("f2"),
    "uint8": lambda x: np.clip(128 + 30 * (x - x.mean(0)) / x.std(0), 0, 255).astype("u1"),
    "int64": lambda x: (1000 * x).astype("i8"),
    "pandas": to_pandas,
    "polars": to_polars,
}


def draw_log_uniform(generator, low, high):
    return round(np.exp(generator.uniform(np.log(low), np.log(high))))


def draw_call(seed):
    """Return the name and the builder of a random call on random data."""
    generator = np.random.default_rng(seed)
    draw, call = partial(draw_log_uniform, generator), str(generator.choice(CALLS))
    kinds = [*CONVERTERS, "float64", "float32", *["sparse"] * 2 * (call not in DENSE_CALLS)]
    kind = str(generator.choice(kinds))
    while True:
        n, d, density = draw(10, 10**7), draw(2, 200_000), 1 / draw(5, 2000)
        if kind == "sparse":
            is_feasible = 10**4 < n * d * density < 10**7 and d * density > 1 and min(n, d) > 20
        else:
            is_feasible = 10**4 < n * d < 6e7 and n * d * min(n, d) < 2e10
        needs_covariance = call in ("mle", "covariance_eigh", "score", "partial_fit")
        if is_feasible and not (needs_covariance and d > min(n, 200 if call == "mle" else 2000)):
            break
    k = draw(1, min(n - 1, d - 1, 100 if kind == "sparse" else 2000))
    if kind != "sparse" and call in ("fit", "fit_transform", "full") and generator.random() < 0.2:
        k = None
    k = {"mle": "mle", "fraction": 0.9}.get(call, k)
    spectrum = str(generator.choice(["harmonic", "harmonic", "steep", "flat"]))
    batch_size = max(draw(1, 100_000), n // 2000)

    def make_case():
        if kind == "sparse":
            data = generate_counts(n, d, density, seed)
        else:
            data = CONVERTERS[kind](generate_dense(n, d, "f8", spectrum, seed))
        if call == "partial_fit":
            return make_incremental_case(data, k, batch_size)
        if call in ("transform", "inverse_transform", "score"):
            return make_method_case(data, k, call)
        method = "fit_transform" if call == "fit_transform" else "fit"
        return make_fit_case(data, k, method, svd_solver=call if call in SOLVERS else "auto")

    details = f"density {density:.2g}" if kind == "sparse" else spectrum
    batches = f" by {batch_size:,} rows" if call == "partial_fit" else ""
    return f"#{seed} {call}{batches}, {n:,} x {d:,}, {kind}, {details}, k={k}", make_case


def remove_values(values, fraction):
    return np.where(np.random.default_rng(0).random(values.shape) < fraction, np.nan, values)


def make_imputation_case(values, k):
    """The peer is statsmodels' EM, which is not regularized and stops after 100 iterations."""
    if not (peer := import_optional("statsmodels.multivariate.pca")):
        return None
    values, k = remove_values(values, 0.05), limit_components(k, values.shape)
    values = values[np.isfinite(values).sum(axis=1) >= k]
    calls = {
        "longaxis": partial(longaxis.PCA(k, scale=True, missing="impute").fit, values),
        "statsmodels": partial(peer.PCA, values, k, missing="fill-em", method="eig"),
    }
    return Case(calls)


def make_evaluation_case(values, k):
    """The peer is a grid search over the same candidates."""
    from imblearn.over_sampling import SMOTE
    from imblearn.pipeline import make_pipeline

    signal = values[:, 0] / values[:, 0].std() + np.random.default_rng(0).normal(size=len(values))
    target, split = signal > np.quantile(signal, 0.8), len(values) * 4 // 5
    counts, penalties = sorted({1, limit_components(k, values.shape)}), [0.1, 1, 10]
    table, pca = to_pandas(values).assign(y=target), sklearn.decomposition.PCA
    pipeline = make_pipeline(StandardScaler(), pca(), SMOTE(), LogisticRegression(max_iter=1000))
    grid = {"pca": [*map(pca, counts), "passthrough"], "logisticregression__C": penalties}
    search = GridSearchCV(pipeline, grid, scoring="average_precision")

    def run_search():
        return search.fit(values[:split], target[:split]).score(values[split:], target[split:])

    ours = partial(longaxis.evaluate, table, "y", n_components=counts, C=penalties, progress=False)
    return Case({"longaxis": ours, "scikit-learn": run_search})


# The name, the builder, and the maximum cell and column counts that the peer finishes quickly.
WORKFLOWS = [
    ("impute", make_imputation_case, 1e6, 400),
    ("monitor", make_monitor_case, 3e7, 3000),
    ("analyze", make_analysis_case, 1e7, 5000),
    ("evaluate", make_evaluation_case, 5e5, 500),
]


def draw_workflow(seed):
    draw = partial(draw_log_uniform, np.random.default_rng(seed))
    name, make_case, max_cell_count, max_column_count = WORKFLOWS[seed % len(WORKFLOWS)]
    d = draw(3, max_column_count)
    n = draw(100, max_cell_count / d)
    k = draw(1, min(n // 4, d - 1, 50))
    title = f"#{seed} {name}, {n:,} x {d:,}, k={k}"
    return title, lambda: make_case(generate_dense(n, d, seed=seed), k)


def make_solver_case(generate, k):
    """A speedup below 1 means that "auto" missed the fastest solver."""
    values = generate()
    (n, d), k = values.shape, limit_components(k, values.shape)
    # The omitted solvers would take minutes.
    is_plausible = {
        "auto": True,
        "covariance_eigh": d <= min(4 * n, 6000),
        "gram": n <= min(4 * d, 6000),
        "full": n * d <= 10**5 and isinstance(values, np.ndarray),
        "krylov": k <= 0.2 * min(n, d),
    }
    solvers = filter(is_plausible.get, is_plausible)
    return Case({name: partial(longaxis.PCA(k, svd_solver=name).fit, values) for name in solvers})


def create_solver_table():
    shapes = [(100, 10), (60, 300), (1000, 100), (600, 600), (20_000, 300), (200, 20_000)]
    shapes += [(3000, 1000), (1000, 4000), (30_000, 1000), (8000, 3000), (2500, 12_000)]
    kinds = [("float64", "harmonic"), ("float32", "harmonic"), ("float64", "flat")]
    sparse = [(2000, 500, 0.02), (100_000, 300, 0.03), (20_000, 2000, 0.1), (50_000, 3000, 0.003)]
    sparse += [(1500, 100_000, 0.005), (20_000, 20_000, 0.005)]
    inputs = [(generate_dense, *shape, *kind) for shape, kind in itertools.product(shapes, kinds)]
    inputs += [(generate_counts, *arguments) for arguments in sparse]
    return {
        f"{n:,} x {d:,}, {', '.join(map(str, details))}, k={k}": partial(
            make_solver_case, partial(generate, n, d, *details), k
        )
        for generate, n, d, *details in inputs
        for k in (2, 20, 150)
        if k < min(n, d)
    }


def bind_fit(values, k=10, **options):
    return partial(longaxis.PCA(k, **options).fit, values)


def bind_method(method, values):
    return partial(getattr(longaxis.PCA(10).fit(values[:2000]), method), values)


def bind_partial_fit(values):
    def fit_batches():
        pca = longaxis.PCA(10)
        for batch in np.split(values, len(values) // 100):
            pca.partial_fit(batch)
        return pca.components_

    return fit_batches


def bind_analyze(values):
    table = to_pandas(values)
    return lambda: longaxis.analyze(table, 5).outliers


def bind_monitor(values):
    return partial(longaxis.analyze(values[:5000], 5).model.monitor, values)


# The argument multiplies the size that is marked with an asterisk.
SIZES = {
    "fit 500,000* x 100": lambda m: bind_fit(generate_dense(500_000 * m, 100)),
    "fit 20,000 x 1,000*": lambda m: bind_fit(generate_dense(20_000, 1000 * m, "f4"), 20),
    "fit 300 x 50,000*": lambda m: bind_fit(generate_dense(300, 50_000 * m)),
    "fit sparse 20,000* x 10,000": lambda m: bind_fit(generate_counts(20_000 * m, 10_000, 0.01)),
    "fit sparse 20,000 x 10,000*": lambda m: bind_fit(generate_counts(20_000, 10_000 * m, 0.01)),
    "transform 500,000* x 100": lambda m: bind_method(
        "transform", generate_dense(500_000 * m, 100)
    ),
    "score 200,000* x 100": lambda m: bind_method("score", generate_dense(200_000 * m, 100)),
    "partial_fit 100,000* x 100": lambda m: bind_partial_fit(generate_dense(100_000 * m, 100)),
    "impute 30,000* x 50": lambda m: bind_fit(
        remove_values(generate_dense(30_000 * m, 50), 0.05), 5, missing="impute"
    ),
    "analyze 100,000* x 30": lambda m: bind_analyze(generate_dense(100_000 * m, 30)),
    "analyze 300 x 1,000*": lambda m: bind_analyze(generate_dense(300, 1000 * m)),
    "monitor 100,000* x 50": lambda m: bind_monitor(generate_dense(100_000 * m, 50)),
}


def make_size_case(bind):
    return Case({"usual size": bind(1), "ten times": bind(10)})


def get_sent_byte_count(dask_worker):
    return dask_worker.transfer_outgoing_bytes_total


def make_cluster_case():
    if not (distributed := import_optional("distributed")):
        return None
    import dask.array as da

    values, stack = load_dense(10**6, 100), ExitStack()
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options)
    client = stack.enter_context(distributed.Client(stack.enter_context(cluster)))
    workers = itertools.cycle(client.run(get_sent_byte_count))
    chunks = [
        da.from_delayed(client.scatter(chunk, next(workers)), chunk.shape, float)
        for chunk in np.split(values, 8)
    ]
    distributed.wait(array := da.concatenate(chunks).persist())

    def fit(pca):
        before, start = client.run(get_sent_byte_count), time.perf_counter()
        pca.fit(array)
        seconds, after = time.perf_counter() - start, client.run(get_sent_byte_count)
        sent = max(after[worker] - before[worker] for worker in after)
        return Timed(seconds, pca.explained_variance_, f"{sent / 1e6:,.1f} MB sent by one worker")

    calls = {"longaxis": partial(fit, longaxis.PCA(10))}
    if peer := import_optional("dask_ml.decomposition"):
        calls["dask-ml"] = partial(fit, peer.PCA(10))
        calls["dask-ml, full SVD"] = partial(fit, peer.PCA(10, svd_solver="full"))
    expected = compute_reference_variances(values, None, False)
    return Case(calls, partial(compute_singular_value_error, expected=expected), close=stack.close)


def create_tables(first_seed):
    draws = [draw_call(first_seed + index) for index in range(RANDOM_CALL_COUNT)]
    draws += [draw_workflow(first_seed + index) for index in range(RANDOM_WORKFLOW_COUNT)]
    return {
        "random": dict(draws),
        "solvers": create_solver_table(),
        "sizes": {name: partial(make_size_case, bind) for name, bind in SIZES.items()},
        "cluster": {"1,000,000 x 100, k=10": make_cluster_case},
    }
