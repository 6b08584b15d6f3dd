import numpy as np

from longaxis import PCA


def test_fit_on_path_logs_notes(tmp_path, caplog):
    (tmp_path / "t.csv").write_text("name;a;b\nx;1,5;2\ny;2,5;1\nz;5,0;9\nTotal;9,0;12\n")
    pca = PCA(svd_solver="full").fit(tmp_path / "t.csv")
    np.testing.assert_allclose(pca.mean_, [3, 4])
    assumed, excluded = caplog.messages
    assert "decimal commas" in assumed
    assert "total" in assumed.lower()
    assert excluded.startswith('Left out "name"')
