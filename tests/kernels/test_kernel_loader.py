"""Selecting, loading and rebuilding the kernel library."""

import functools
import shutil
import subprocess
import sys

import pytest

from longaxis import _config
from longaxis._backends.cpu.kernels import abi, loader
from longaxis._backends.cpu.kernels.source import build
from longaxis.exceptions import InputError

AVX2 = ["AVX2", "FMA3", "F16C"]


@pytest.fixture(autouse=True)
def empty_loader_cache(monkeypatch):
    """Give each test a cache of its own."""
    monkeypatch.setattr(loader, "load_library", functools.cache(loader.load_library.__wrapped__))
    monkeypatch.setattr(_config, "load_library", loader.load_library)
    monkeypatch.delenv("LONGAXIS_KERNELS", raising=False)


@pytest.fixture
def library_directory(tmp_path, monkeypatch):
    """An empty library directory, on a simulated CPU with AVX2."""
    monkeypatch.setattr(abi, "LIBRARY_DIRECTORY", tmp_path)
    monkeypatch.setattr(loader, "__cpu_features__", dict.fromkeys(AVX2, True))
    return tmp_path


def install_library(target_name, digest=None):
    """Add a loadable file under a library's name. These tests call none of its functions."""
    from numpy._core import _multiarray_tests

    name = abi.format_library_name(target_name, digest or abi.compute_source_digest())
    path = abi.LIBRARY_DIRECTORY / name
    shutil.copy(_multiarray_tests.__file__, path)
    return path


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ([*AVX2, "AVX512_SKX", "AVX512VNNI"], "x86-64-v4-vnni"),
        ([*AVX2, "AVX512_SKX"], "x86-64-v3"),
        (AVX2, "x86-64-v3"),
        (["AVX2"], None),
        (["ASIMD"], "aarch64"),
        ([], None),
    ],
)
def test_the_best_supported_target_is_selected(features, expected, library_directory, monkeypatch):
    monkeypatch.setattr(loader, "__cpu_features__", dict.fromkeys(features, True))
    for target_name in abi.TARGETS:
        install_library(target_name)
    assert loader.get_target() == expected
    assert loader.has_integer_products() == (expected not in (None, "aarch64"))


@pytest.mark.parametrize(("setting", "expected"), [("off", None), ("x86-64-v3", "x86-64-v3")])
def test_the_environment_overrides_the_selection(setting, expected, library_directory, monkeypatch):
    loader.__cpu_features__.update(AVX512_SKX=True, AVX512VNNI=True)
    for target_name in abi.TARGETS:
        install_library(target_name)
    monkeypatch.setenv("LONGAXIS_KERNELS", setting)
    assert loader.get_target() == expected


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("avx", "not a known target"), ("aarch64", "needs a CPU with"), ("x86-64-v3", "no library")],
)
def test_an_unusable_setting_is_an_error(setting, cause, library_directory, monkeypatch):
    monkeypatch.setenv("LONGAXIS_KERNELS", setting)
    with pytest.raises(InputError, match=f"LONGAXIS_KERNELS={setting} .*{cause}.*auto, off"):
        loader.get_target()


def test_without_a_library_show_config_gives_the_reason(library_directory, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    _config.show_config()
    report = capsys.readouterr().out
    assert "none, using BLAS (this installation has no library for x86-64-v3)" in report
    assert "PyTorch is not installed" in report


def test_a_corrupt_library_warns_and_selects_blas(library_directory):
    install_library("x86-64-v3").write_bytes(b"not a library")
    with pytest.warns(RuntimeWarning, match="failed to load"):
        assert loader.get_target() is None


def test_an_outdated_library_is_rebuilt(library_directory, monkeypatch, capsys):
    install_library("x86-64-v3", "outdated")
    monkeypatch.setattr(build, "build_libraries", lambda names, _: install_library(*names))
    assert abi.compute_source_digest() in loader.load_library().library._name
    assert "rebuilding x86-64-v3" in capsys.readouterr().err


def test_an_outdated_library_is_never_loaded(library_directory, monkeypatch):
    install_library("x86-64-v3", "outdated")
    monkeypatch.setattr(build, "KERNEL_MODULES", ["missing_module"])
    with pytest.warns(RuntimeWarning, match="exited with status"):
        assert loader.get_target() is None


def test_the_digest_follows_the_kernel_source(tmp_path, monkeypatch):
    digest = abi.compute_source_digest()
    monkeypatch.setattr(
        abi, "SOURCE_DIRECTORY", shutil.copytree(abi.SOURCE_DIRECTORY, tmp_path / "s")
    )
    assert abi.compute_source_digest() == digest
    with (abi.SOURCE_DIRECTORY / "tiles.py").open("a") as file:
        file.write("# edited\n")
    assert abi.compute_source_digest() != digest


def test_a_missing_linker_is_detected(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    assert build.find_system_linker() is None


def test_a_fit_imports_no_compiler_and_writes_no_file(tmp_path, monkeypatch):
    for name in "HOME", "XDG_CACHE_HOME", "TMPDIR":
        monkeypatch.setenv(name, str(tmp_path))
    script = (
        "import sys, longaxis, numpy as np\n"
        "longaxis.PCA(5).fit_transform(np.random.default_rng(0).random((5000, 100)))\n"
        "assert not {'numba', 'llvmlite'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []
