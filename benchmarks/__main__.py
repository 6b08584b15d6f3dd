"""Time longaxis and its peers, and print Markdown tables.

usage: python -m benchmarks [TABLE ...] [options]

tables (default: everyday):
  everyday    fit_transform on the tables that most users have
  large       fit and transform on hundreds of megabytes
  first-call  the first call in a new process with an empty home directory
  files       CSV and Parquet to a model as whole processes
  shards      a fit from shards against the same fit in memory, and against decoding alone
  out-of-core the peak memory of a fit on files of 1 GB and 10 GB
  compress    longaxis compress against one exact faiss search with the same queries
  threads     longaxis on 1, 2, 4, ... threads
  slower      the kinds of job on which a peer has been faster
  other       partial_fit, and the latency of tiny calls
  random      random shapes, dtypes, calls and workflows (--seed selects the draw)
  solvers     svd_solver="auto" against each named solver
  sizes       a usual size against ten times that size
  cluster     two Dask worker processes against dask-ml
  family      TruncatedSVD, KernelPCA and pp.pca; family-memory has their largest jobs

examples:
  python -m benchmarks everyday large --prepare        fill the data cache; time nothing
  python -m benchmarks everyday large --json run.json
  python -m benchmarks -k spectra -k digits            jobs whose name contains either text
  python -m benchmarks --peers-from run.json           time only longaxis, for tuning
  python -m benchmarks --avx2                          AVX2 code on an AVX-512 machine
  python -m benchmarks everyday large --load run.json --chart docs/images/speed.png
  python -m benchmarks all --tiny                      check the scripts; figures mean nothing

method:
  Contenders take turns, and each waits until the previous one's threads are idle. A time is the
  minimum over the runs; a call that takes over 2 s runs once. The peers are scikit-learn and its
  Intel extension at their defaults, and faiss on large float32 jobs. Absent ones are skipped:
  pip install ".[bench]" installs them. The speedup is over the fastest peer, whatever its error.

  The error, in parentheses, is the largest relative error of a singular value against LAPACK or
  ARPACK in float64. For transform it is the largest error of a score over the largest score.

  The syrk limit is the time of the job's dense products at the rate of BLAS syrk. The memory
  limit is the time to read the input once. Their columns give longaxis's time as a multiple, which
  is below 1 where an iterative solver or integer products avoid the work.

  --avx2 sets the variables that longaxis, OpenBLAS, NumPy, MKL and faiss read. It does not limit
  the Intel extension's own kernels, only the MKL inside it.

environment:
  LONGAXIS_BENCHMARK_CACHE  generated data (default ~/.cache/longaxis-benchmarks; several GB)
  LONGAXIS_DATA             holds fraud/creditcard_subset.csv.gz and sparse/pbmc_facs_counts.npz
  FASHION_MNIST             train-images-idx3-ubyte.gz (default: Debian's dataset-fashion-mnist)
  Synthetic data replaces a missing data set, and the output says so.

benchmarks.analysis, benchmarks.evaluate and benchmarks.gpu are separate scripts.
"""

import argparse
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

AVX2_ENVIRONMENT = {
    "LONGAXIS_KERNELS": "x86-64-v3",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FAISS_SIMD_LEVEL": "AVX2",
}


def create_parser():
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        usage=argparse.SUPPRESS,
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("tables", nargs="*", default=["everyday"], metavar="TABLE", help='names, or "all"')
    add("-k", action="append", default=[], metavar="TEXT", help="select jobs by name")
    add("--avx2", action="store_true", help="force AVX2 code in longaxis and the peers")
    add("--only-ours", action="store_true", help="skip the peers")
    add("--peers-from", type=Path, metavar="FILE", help="reuse the peers' figures from --json")
    add("--memory", action="store_true", help="also measure peak memory, in one more run")
    add("--seed", type=int, default=0, help="first seed of the random table")
    add("--json", type=Path, metavar="FILE", help="save the figures")
    add("--load", type=Path, metavar="FILE", help="print saved figures instead of measuring")
    add("--chart", type=Path, metavar="FILE", help="draw the speedups (.png or .svg)")
    add("--prepare", action="store_true", help="only generate data and reference answers")
    add("--tiny", action="store_true", help="shrink every input")
    return parser


def main():
    parser = create_parser()
    arguments = parser.parse_args()
    if arguments.avx2:
        os.environ.update(AVX2_ENVIRONMENT)
    # The libraries read those variables when they are first imported.
    from . import compress, data, family, jobs, processes, report, sweeps

    warnings.simplefilter("ignore")
    data.SETTINGS.is_tiny = arguments.tiny
    if arguments.tiny:
        data.add_note("Inputs were shrunk by --tiny, so these figures mean nothing.")
    tables = (
        family.TABLES
        | jobs.TABLES
        | processes.TABLES
        | compress.TABLES
        | sweeps.create_tables(arguments.seed)
    )
    names = list(tables) if "all" in arguments.tables else arguments.tables
    if unknown := [name for name in names if name not in tables]:
        parser.error(f"unknown table {unknown[0]!r}; choose from {', '.join(tables)}")
    selected = [
        (table, job)
        for table in names
        for job in tables[table]
        if any(text.lower() in job.lower() for text in arguments.k or [""])
    ]
    if not selected:
        parser.error(f"no job in {', '.join(names)} matches {arguments.k}")
    if arguments.prepare:
        for table, job in selected:
            if case := tables[table][job]():
                case.close()
        return 0

    if arguments.load:
        run = json.loads(arguments.load.read_text())
        run["rows"] = [row for row in run["rows"] if (row["table"], row["job"]) in selected]
    else:
        run = run_jobs({(table, job): tables[table][job] for table, job in selected}, arguments)
    print(report.format_markdown(run))
    if arguments.chart:
        report.save_chart(run["rows"], arguments.chart)
    return int(run["has_failures"])


def run_jobs(builders, arguments):
    """Measure each job, saving after every one. A job that fails is reported and skipped."""
    from . import data, measure, report

    saved = json.loads(arguments.peers_from.read_text())["rows"] if arguments.peers_from else []
    saved_results = {(row["table"], row["job"]): row["results"] for row in saved}
    if saved:
        data.add_note("The peers' figures are from an earlier run.")
    machine = measure.describe_machine()
    run = {"machine": machine, "notes": data.SETTINGS.notes, "rows": [], "has_failures": False}
    for (table, job), make_case in builders.items():
        peer_results = saved_results.get((table, job), {})
        only_ours = arguments.only_ours or bool(peer_results)
        try:
            row = measure.measure_case(make_case(), only_ours, arguments.memory)
        except Exception as error:
            traceback.print_exc()
            data.add_note(f"Failed: {job} ({type(error).__name__}).")
            row, run["has_failures"] = None, True
        if row:
            row |= {"table": table, "job": job, "results": peer_results | row["results"]}
            run["rows"].append(row)
            report.print_progress(row)
        if arguments.json:
            arguments.json.write_text(json.dumps(run, indent=1))
    return run


if __name__ == "__main__":
    sys.exit(main())
