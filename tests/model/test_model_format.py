"""The model file loses nothing, and a bad one is refused."""

import io
import json
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from reference import make_harmonic

import longaxis
from longaxis import InputError, Model
from longaxis._core.control_limits import calibrate_limits
from longaxis._core.impute import fit_with_missing
from longaxis._core.options import FitOptions

# Written by: longaxis fit examples/penguins.csv --ignore year --scale --missing impute -k 2
VERSION_1 = Path(__file__).with_name("version1.npz")
RELEASED = Path(__file__).parents[1] / "fixtures/released"
VERSION_2_KEYS = {"version": 2, "preprocess": [], "encoding": None, "normalize_scores": False}


def assert_same(a, b):
    if isinstance(a, tuple):
        assert type(a) is type(b)
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    elif isinstance(a, np.ndarray):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    else:
        assert a == b


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f8", FitOptions(3, scale=True, whiten=True, missing="impute")),
        ("f4", FitOptions(center=False, ddof=0)),
        ("f8", FitOptions(0)),
    ],
)
def test_a_round_trip_is_bit_exact(dtype, options, tmp_path):
    x = make_harmonic(60, 5).astype(dtype)
    x[3, 2] = np.nan if options.missing == "impute" else 0
    result, names = fit_with_missing(x, options), ["é", "重量", "a\0", "</b>", "\ud800"]
    model = Model(result, names, True, calibrate_limits(result, x, options))
    model.save(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    loaded = longaxis.load(tmp_path / "model")
    assert_same((result, model.limits), (loaded.result, loaded.limits))
    assert (loaded.features, loaded.imputes) == (names, True)
    assert_same(model.transform(x), loaded.transform(x))


def test_the_estimator_and_its_saved_model_agree(tmp_path):
    x = make_harmonic(60, 5)
    pca = longaxis.PCA(3, whiten=True).fit(x)
    pca.save(tmp_path / "m.npz")
    np.testing.assert_array_equal(longaxis.load(tmp_path / "m.npz").transform(x), pca.transform(x))


def test_edited_components_and_overflowing_column_variances_are_kept(tmp_path):
    x = make_harmonic(60, 5) * 1e200
    pca = longaxis.PCA(3, scale=True).fit(x)
    pca.components_ = 50 * pca.components_
    pca.save(tmp_path / "m.npz")
    np.testing.assert_array_equal(longaxis.load(tmp_path / "m.npz").transform(x), pca.transform(x))


def test_a_version_1_file_keeps_its_scores():
    model, rows = longaxis.load(VERSION_1), [[39.1, 18.7, 181, 3750], [50, np.nan, 220, 5000]]
    assert model.features[0] == "bill_length_mm"
    np.testing.assert_allclose(
        model.transform(rows),
        [[-1.84613801991, 0.04777190643], [2.0884505695, 0.25840686862]],
        rtol=1e-9,
    )
    np.testing.assert_allclose(
        model.limits.compute_thresholds(0.01), [10.82014835503, 2.93243915415], rtol=1e-9
    )


def test_loading_and_scoring_import_nothing_heavy():
    code = (
        "import longaxis, sys; longaxis.load(sys.argv[1]).transform([[1, 2, 3, 4]]); "
        "print({'sklearn', 'scipy', 'numba', 'polars'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, VERSION_1]).strip() == b"set()"


def write_modified_model(path, header=None, **arrays):
    with np.load(VERSION_1) as file:
        text = json.dumps(json.loads(file["header"].item()) | (header or {}))
        np.savez(path, **dict(file) | {"header": np.array(text.encode())} | arrays)
    return path


class PicklePayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["header", "components"])
def test_a_pickled_object_is_not_run(name, tmp_path):
    with np.load(VERSION_1) as file:
        np.savez(
            tmp_path / "m.npz", **dict(file) | {name: np.array([PicklePayload(tmp_path / "ran")])}
        )
    with pytest.raises(InputError, match="wrong type"):
        longaxis.load(tmp_path / "m.npz")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"header": {"version": 3}}, "newer longaxis"),
        ({"header": {"format": "other"}}, "not a longaxis model"),
        ({"header": {"features": ["a"]}}, "column names"),
        ({"header": {"n_samples": "many"}}, '"n_samples"'),
        ({"header": {"weight": float("nan")}}, '"weight"'),
        ({"header": {"dtype": "O"}}, "float32 or float64"),
        ({"header": VERSION_2_KEYS | {"preprocess": [{"step": "cube"}]}}, "unknown preprocessing"),
        ({"header": VERSION_2_KEYS | {"encoding": 1}}, "encoding"),
        ({"header": VERSION_2_KEYS | {"normalize_scores": 1}}, "normalize_scores"),
        ({"header": {"weight": 0.5}}, "weight=0.5 must exceed ddof=1"),
        ({"mean": np.zeros(5)}, '"mean" has the wrong shape'),
        ({"scale": np.zeros(4)}, '"scale" has values out of range'),
        ({"components": np.full((2, 4), np.nan)}, "out of range"),
        ({"variances": np.zeros(2)}, "has variance 0"),
        ({"components": np.full((2, 4), -1e200)}, '"components" has values out of range'),
        ({"column_variances": np.full(4, -1.0)}, '"column_variances" has values out of range'),
        ({"column_variances": np.full(4, np.nan)}, '"column_variances" has values out of range'),
        ({"filler_axes": np.full((2, 4), 2.0)}, '"filler_axes" has values out of range'),
        ({"filler_shrink": np.full(2, 2.0)}, '"filler_shrink" has values out of range'),
    ],
)
def test_an_invalid_field_is_named(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        longaxis.load(write_modified_model(tmp_path / "m.npz", **changes))


def test_other_files_are_refused(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=np.eye(2))
    (tmp_path / "data.csv").write_text("a,b\n1,2\n")
    for name in ("arrays.npz", "data.csv", "absent", "."):
        with pytest.raises(InputError, match="longaxis fit"):
            longaxis.load(tmp_path / name)


@pytest.mark.parametrize(
    ("compression", "size", "message"),
    [
        (zipfile.ZIP_STORED, 64, "does not match its shape"),
        (zipfile.ZIP_DEFLATED, 2**25, "compressed"),
    ],
)
def test_a_huge_declared_shape_allocates_nothing(compression, size, message, tmp_path):
    member = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(member, header)
    with zipfile.ZipFile(VERSION_1) as old, zipfile.ZipFile(tmp_path / "m.npz", "w") as new:
        new.writestr("header.npy", old.read("header.npy"))
        new.writestr("components.npy", member.getvalue() + bytes(size), compression)
    longaxis.load(VERSION_1)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            longaxis.load(tmp_path / "m.npz")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_corrupted_file_is_refused_or_gives_the_same_model(tmp_path):
    content, rng, path = VERSION_1.read_bytes(), np.random.default_rng(0), tmp_path / "m.npz"
    model = longaxis.load(VERSION_1)
    for length in range(0, len(content), 97):
        path.write_bytes(content[:length])
        with pytest.raises(InputError):
            longaxis.load(path)
    for _ in range(400):
        corrupted = np.frombuffer(content, np.uint8).copy()
        corrupted[rng.integers(len(content), size=2)] = rng.integers(256, size=2)
        path.write_bytes(corrupted.data)
        try:
            loaded = longaxis.load(path)
        except InputError:
            continue
        assert_same((model.result, model.limits), (loaded.result, loaded.limits))


@pytest.mark.parametrize("name", ["cli_impute", "cli_whiten", "estimator_float32"])
def test_released_files_keep_their_scores_and_their_content(name, tmp_path):
    model = longaxis.load(RELEASED / f"{name}.npz")
    with np.load(RELEASED / "expected.npz") as expected:
        tolerance = 1e-5 if "float32" in name else 1e-11
        np.testing.assert_allclose(
            model.transform(RELEASED / "input.csv"), expected[name], atol=tolerance
        )
    model.save(tmp_path / "m.npz")
    with np.load(RELEASED / f"{name}.npz") as old, np.load(tmp_path / "m.npz") as new:
        assert old.files == new.files
        for key in old:
            assert_same(old[key], new[key])
