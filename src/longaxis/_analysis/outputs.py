"""The files of an analysis: the HTML report, the workbook and the model."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.resources import files
from itertools import combinations
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from longaxis import __version__
from longaxis._analysis import charts, tables, text
from longaxis._analysis.state import AnalysisState
from longaxis._io.atomic import PathLike, check_outputs, create_directories, write_all_atomically
from longaxis._io.inference.cells import MISSING_MARKERS
from longaxis._io.inference.schema import ROW_NAMES, make_unique_names
from longaxis._io.xlsx import MAX_COLUMNS, TEXT_WIDTH, Sheet, write_xlsx
from longaxis._model.model import Model
from longaxis._report.chart import Chart, Spec, get_vega_bundle
from longaxis._report.messages import (
    N_,
    get_translators,
    join_sentences,
    translate_exclusion_reason,
)
from longaxis._text import get_display_width, wrap_text
from longaxis.exceptions import InputError

_, ngettext = get_translators("longaxis._analysis")

FILE_NAMES = {"report": "report.html", "workbook": "results.xlsx", "model": "model.npz"}
_GENERATOR_TAG = b'<meta name="generator" content="longaxis '
MAX_AXES, MAX_COLORINGS = 5, 24
MAX_REPORT_ROWS, MAX_REPORT_COLUMNS, MAX_REPORT_OUTLIERS = 40, 21, 15
MAX_HEADER_WIDTH = 100
# The correlation matrix grows quadratically, and an equation must fit in a cell.
MAX_WORKBOOK_FEATURES = 500

# Other text, such as 00088 or a number of 16 digits, would change as a number.
_INTEGER_PATTERN = "-?(0|[1-9][0-9]{0,14})"
_DECIMAL_PATTERN = rf"{_INTEGER_PATTERN}(\.[0-9]+)?([eE][-+]?[0-9]{{1,2}})?"

# The headings of the frames in `tables`, as the report and the workbook show them.
_HEADINGS = {
    "category": N_("category"),
    "column": N_("column"),
    "component": N_("component"),
    "composite": N_("composite score"),
    "deviation": N_("standard deviation"),
    "estimate": N_("estimate"),
    "estimated cells": N_("imputed values"),
    "expected": N_("expected"),
    "flag": N_("flag"),
    "id": N_("name"),
    "label": N_("label"),
    "mean": N_("mean"),
    "negated": N_("negated"),
    "observed": N_("observed"),
    "rank": N_("rank"),
    "role": N_("role"),
    "row": N_("row"),
    "size": N_("size"),
    "unusual": N_("unusual"),
    "weight": N_("weight"),
    "why": N_("why"),
}
_ROLES = {N_("used"), N_("supplementary"), N_("group"), N_("weights"), N_("ID")}


class ResultTable(NamedTuple):
    """A translated table, for the report and for a sheet of the workbook."""

    title: str
    frame: pl.DataFrame
    style: Literal["fixed", "shaded", "units"] = "fixed"
    """Shaded cells range from -1 to 1. With "units", each row has a unit of its own."""


def check_output_directory(directory: PathLike, inputs: Iterable[PathLike] = ()) -> dict[str, Path]:
    """Return the output paths, unless they would replace anything but an earlier analysis."""
    directory = Path(directory)
    paths = {kind: directory / name for kind, name in FILE_NAMES.items()}
    if not directory.exists():
        return paths
    if not directory.is_dir():
        raise InputError("not a directory.", "Choose another name.", location=str(directory))
    check_outputs(paths.values(), inputs)
    existing = [path for path in paths.values() if path.exists()]
    if existing and not _is_report(paths["report"]):
        raise InputError(
            "the file exists, and its directory has no report of an earlier analysis.",
            "Move the file, or choose another directory.",
            location=str(existing[0]),
        )
    return paths


def _is_report(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return _GENERATOR_TAG in file.read(1000)
    return False


def write_outputs(
    directory: PathLike, state: AnalysisState, model: Model | None, command: str
) -> dict[str, Path]:
    """Write all files or none, and return their paths."""
    inputs = state.dataset.table.paths
    paths = check_output_directory(directory, inputs)
    stale_model = paths.pop("model") if model is None else None
    results = _build_result_tables(state)
    with (
        create_directories([Path(directory)]),
        write_all_atomically(paths.values(), inputs) as temporary_paths,
    ):
        report = _render_report(state, results, command)
        temporary_paths[0].write_text(report, "utf-8", "backslashreplace")
        write_xlsx(temporary_paths[1], _build_sheets(state, results, command))
        if model is not None:
            model.save(temporary_paths[2])
    # The model of the analysis that was just replaced would pass for this one's.
    if stale_model is not None:
        stale_model.unlink(missing_ok=True)
    return paths


def _build_result_tables(state: AnalysisState) -> dict[str, ResultTable]:
    """Return the nonempty tables by key, in the order of the sheets."""
    results = {key: ResultTable(*fields) for key, *fields in _iter_result_tables(state)}
    return {key: table for key, table in results.items() if table.frame.height}


def _iter_result_tables(state: AnalysisState) -> Iterator[tuple]:
    def translate(frame: pl.DataFrame) -> pl.DataFrame:
        return _translate_frame(state, frame)

    def label(matrix: np.ndarray, prefix: str = "PC") -> pl.DataFrame:
        return translate(tables.label_matrix(state, matrix, prefix))

    columns = tables.build_column_table(state).filter(pl.col("column") != ROW_NAMES)
    yield "columns", _("Columns"), translate(columns), "units"
    if len(state.dataset.features) <= MAX_WORKBOOK_FEATURES:
        matrix = tables.build_correlation_matrix(state)
        matrix.columns = make_unique_names([_("column"), *state.dataset.features])
        yield "correlation_matrix", _("Correlation matrix"), matrix, "shaded"
    if state.adequacy is not None:
        yield "adequacy", _("KMO and Bartlett's test"), _build_adequacy_frame(state), "units"
        by_column = tables.label_features(state, {"KMO": state.adequacy.kmo_by_column})
        yield "kmo", _("KMO by column"), translate(by_column)
    yield "variance", _("Total variance explained"), _build_variance_frame(state)
    if state.k:
        extracted = {
            _("initial"): np.ones(len(state.communalities)),
            _("extraction"): state.communalities,
        }
        yield (
            "communalities",
            _("Communalities"),
            translate(tables.label_features(state, extracted)),
        )
        style = "shaded" if state.options.scale else "fixed"
        yield "loadings", _("Component matrix"), label(state.loadings), style
        if state.rotation is not None:
            is_oblique = state.options.rotate == "promax"
            title = _("Rotated pattern matrix") if is_oblique else _("Rotated component matrix")
            yield "rotated", title, label(state.rotation.loadings, "RC"), style
            correlations = translate(tables.build_rotated_correlation_table(state))
            yield "rotated_correlations", _("Rotated correlations"), correlations, "shaded"
        coefficients = label(state.score_coefficients, "F")
        if state.rotation is not None:
            coefficients = coefficients.hstack(label(state.rotated_score_coefficients, "RC")[:, 1:])
        yield "coefficients", _("Score coefficients"), coefficients
        if len(state.dataset.features) <= MAX_WORKBOOK_FEATURES:
            lines = [
                *text.list_equation_lines(state),
                text.describe_equation_terms(state),
            ]
            yield "equations", _("Score equations"), _build_text_frame(_("Score equations"), lines)
        if state.options.composite:
            weights = tables.build_composite_weight_table(state)
            weights = weights if state.options.negative else weights.drop("negated")
            yield "weights", _("Indicator weights"), translate(weights)
            yield "ranking", _("Composite ranking"), translate(tables.build_ranking_table(state))
        components = state.result.components.T
        yield "eigenvectors", _("Eigenvectors"), label(components)
        yield "correlations", _("Component correlations"), label(state.correlations), "shaded"
        yield "contributions", _("Contributions"), label(components**2)
        yield "cos2", _("Cos2"), label(state.correlations**2)
        supplementary = translate(tables.build_supplementary_table(state))
        yield "supplementary", _("Supplementary correlations"), supplementary, "shaded"
        yield "centroids", _("Category centroids"), translate(tables.build_category_table(state))
        yield "v_tests", _("Category v-tests"), translate(tables.build_category_table(state, True))
        yield "eta", _("Correlation ratios (η²)"), translate(tables.build_eta_squared_table(state))
    if state.has_rows:
        yield "outliers", _("Outliers"), translate(tables.build_outlier_table(state)), "units"
        imputed = translate(tables.build_imputation_table(state))
        yield "imputed", _("Imputed values"), imputed, "units"


def _translate_frame(state: AnalysisState, frame: pl.DataFrame) -> pl.DataFrame:
    """Translate the headings, flags and roles of a frame from `tables`."""

    def translate_cell(cell: str) -> str:
        if (reason := cell.removeprefix("left out: ")) != cell:
            return _("excluded: {reason}", reason=translate_exclusion_reason(reason))
        return _(cell)

    for name in {"flag", "why", "role"}.intersection(frame.columns):
        cells = {cell: translate_cell(cell) for cell in frame[name].drop_nulls().unique()}
        frame = frame.with_columns(pl.col(name).replace(cells)) if cells else frame
    headings = {name: _(_HEADINGS[name]) if name in _HEADINGS else name for name in frame.columns}
    id_column = state.dataset.roles.id
    if "id" in headings and id_column is None:
        del headings["id"]
    elif "id" in headings and id_column not in (None, ROW_NAMES):
        headings["id"] = id_column
    return frame.select(list(headings)).rename(
        dict(zip(headings, make_unique_names(headings.values()), strict=True))
    )


def _build_adequacy_frame(state: AnalysisState) -> pl.DataFrame:
    adequacy = state.adequacy
    assert adequacy is not None
    values = {
        _("KMO measure of sampling adequacy"): adequacy.kmo,
        _("Bartlett's approximate chi-square"): adequacy.chi_square,
        _("Degrees of freedom"): float(adequacy.degrees_of_freedom),
        _("p-value"): adequacy.p_value,
    }
    return tables.build_frame(
        {_("statistic"): list(values), _("value"): np.array([*values.values()])}
    )


def _build_variance_frame(state: AnalysisState) -> pl.DataFrame:
    """Lay out the initial, extracted and rotated variances side by side, as SPSS does."""
    initial = tables.build_variance_table(state)
    blocks = {_("Initial eigenvalues"): initial}
    if state.k:
        blocks[_("Extraction sums of squared loadings")] = initial.head(state.k)
    if state.rotation is not None:
        blocks[_("Rotation sums of squared loadings")] = tables.build_variance_table(state, True)
    columns: dict[str, np.ndarray] = {_("component"): np.arange(state.rank) + 1}
    for title, block in blocks.items():
        values = np.full((state.rank, 3), np.nan)
        values[: block.height] = block.drop("component").to_numpy() * [1, 100, 100]
        headings = _("Total"), _("% of variance"), _("Cumulative %")
        columns |= {f"{title}: {h}": column for h, column in zip(headings, values.T, strict=True)}
    return tables.build_frame(columns)


def _build_text_frame(heading: str, lines: Iterable[str]) -> pl.DataFrame:
    """Wrap lines into rows, since spreadsheets misjudge the height of a wrapped cell."""
    wrapped = (wrap_text(line, TEXT_WIDTH, "    ") for line in lines)
    return pl.DataFrame({heading: "\n".join(wrapped).split("\n")})


def _build_sheets(
    state: AnalysisState, results: dict[str, ResultTable], command: str
) -> dict[str, Sheet]:
    sheets, notes = {}, text.list_notes(state)
    if state.has_rows:
        sheets[_("Rows")], notes = _build_row_sheet(state, notes)
    lines = [
        *text.format_summary(state).split("\n"),
        "",
        *notes,
        *text.list_methods(state),
        command,
    ]
    sheets[_("Summary")] = Sheet(_build_text_frame(state.options.title or _("Summary"), lines))
    for title, frame, style in results.values():
        sheets[title] = Sheet(frame, _select_formats(frame, style == "units"))
    return sheets


def _select_formats(frame: pl.DataFrame, has_row_units: bool = False) -> dict[str, str]:
    """Show 3 decimals, or more for small values. Mixed units must not show any value as 0."""
    formats = {}
    for column in frame.select(pl.col(pl.Float64)):
        magnitudes = np.abs(column.drop_nulls().to_numpy())
        largest = magnitudes.max(initial=0)
        if has_row_units and (magnitudes < 0.1).any():
            continue
        fixed = "0.000" if largest >= 0.1 or not largest else "0.00000"
        formats[column.name] = "0.000E+00" if largest >= 1e8 or 0 < largest < 1e-3 else fixed
    return formats


def _build_row_sheet(state: AnalysisState, notes: list[str]) -> tuple[Sheet, list[str]]:
    """Return the input rows with their results, and `notes` extended by what the sheet omits."""
    dataset = state.dataset
    results: dict[str, np.ndarray | pl.Series] = {
        **tables.name_components(state.scores[:, : state.plotted_count]),
        **(tables.name_components(state.rotated_scores, "RC") if state.rotation else {}),
        **(tables.get_composite_columns(state) if state.options.composite else {}),
        **tables.get_distance_columns(state),
    }
    flags = pl.repeat(None, len(state.values), dtype=pl.String, eager=True)
    results["why"] = flags.scatter(state.outliers.indices, state.outliers.flags.tolist())
    if state.is_missing.any():
        results["estimated cells"] = state.is_missing.sum(axis=1)
    if state.plotted_count > state.k:
        notes = [*notes, _("The scores include each plotted component, whether kept or not.")]

    labels = [name for name in (dataset.roles.id, dataset.roles.group) if name]
    columns: dict[str, np.ndarray | pl.Series] = {
        column.name: _restore_numbers(column, column.name in labels)
        for column in dataset.passthrough
    }
    columns |= dict(zip(dataset.table.features, dataset.cells.T, strict=True))
    names = [name for name in dataset.table.column_names if name in columns]
    if len(names) + len(results) > MAX_COLUMNS:
        names = labels
        omission = _(
            "A sheet holds {count:,} columns, so the first has only the labels and the results.",
            count=MAX_COLUMNS,
        )
        notes = [*notes, omission]
    translated = _translate_frame(state, pl.DataFrame(tables.expand_rows(state, results)))
    frame = tables.build_frame({name: columns[name] for name in names}, translated.to_dict())
    return Sheet(frame, _select_formats(frame[:, len(names) :])), notes


def _restore_numbers(column: pl.Series, is_label: bool) -> pl.Series:
    """Convert a column that was read as text back to numbers, if no cell would change."""
    is_missing = column.str.to_lowercase().is_in(list(MISSING_MARKERS)).fill_null(False)
    cells, pattern = (
        column.set(is_missing, None),
        _INTEGER_PATTERN if is_label else _DECIMAL_PATTERN,
    )
    is_numeric = cells.count() and cells.str.contains(f"^{pattern}$").all()
    return cells.cast(pl.Float64) if is_numeric else column


def _render_report(state: AnalysisState, results: dict[str, ResultTable], command: str) -> str:
    """Render one HTML page that needs no network."""
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": ",:"}
    environment.filters["number"] = text.format_number
    environment.globals |= {"_": _, "join_sentences": join_sentences, "format_cells": _format_cells}
    assets = files("longaxis._analysis") / "assets"
    template, style, script = (
        (assets / f"report.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    return environment.from_string(template).render(
        state=state,
        text=text,
        results=results | _format_adequacy_table(state, results) | _abbreviate_matrix(results),
        figures=_build_figures(state),
        max_rows=MAX_REPORT_ROWS,
        max_columns=MAX_REPORT_COLUMNS,
        max_outliers=MAX_REPORT_OUTLIERS,
        command=command,
        version=__version__,
        style=style,
        script=script,
        libraries=get_vega_bundle(),
    )


def _format_adequacy_table(
    state: AnalysisState, results: dict[str, ResultTable]
) -> dict[str, ResultTable]:
    """Format each statistic in its customary way, which one format for the column cannot."""
    if (adequacy := state.adequacy) is None:
        return {}
    title, frame, _style = results["adequacy"]
    cells = [
        text.format_kmo(adequacy.kmo)[0],
        f"{adequacy.chi_square:,.3f}",
        f"{adequacy.degrees_of_freedom:,}",
        text.format_p_value(adequacy.p_value).removeprefix("p ").removeprefix("= "),
    ]
    frame = frame.with_columns(pl.Series(frame.columns[1], cells))
    return {"adequacy": ResultTable(title, frame.head(1 if np.isnan(adequacy.p_value) else 4))}


def _abbreviate_matrix(results: dict[str, ResultTable]) -> dict[str, ResultTable]:
    """Number the rows and columns of a correlation matrix whose names would overflow the page."""
    table = results.get("correlation_matrix")
    if table is None or sum(map(get_display_width, table.frame.columns)) <= MAX_HEADER_WIDTH:
        return {}
    heading, *names = table.frame.columns
    labels = [f"({j + 1}) {name}" for j, name in enumerate(text.truncate_names(names, 30))]
    frame = table.frame.with_columns(pl.Series(heading, labels))
    frame.columns = [heading, *(f"({j + 1})" for j in range(len(names)))]
    return {"correlation_matrix": table._replace(frame=frame)}


def _format_cells(table: ResultTable, row_count: int) -> list[list[tuple[str, bool, str]]]:
    """Return the text of each cell, whether it is numeric, and its background color."""
    frame = table.frame[:row_count, :MAX_REPORT_COLUMNS]
    magnitudes = np.abs(frame.select(pl.col(pl.Float64)).to_numpy())
    largest = np.nanmax(magnitudes, initial=0) if magnitudes.size else 1
    is_fixed = table.style != "units" and 0.02 <= largest < 1e6

    def format_cell(cell: object) -> tuple[str, bool, str]:
        match cell:
            case None | str():
                return text.truncate_name(cell or "", 80), False, ""
            case bool():
                return "✓" if cell else "", True, ""
            case float():
                digits = f"{cell:z.3f}" if is_fixed else text.format_number(cell, 4)
                color = "213 94 0" if cell > 0 else "0 114 178"
                shade = f"rgb({color} / {0.55 * cell**2:.2f})" if table.style == "shaded" else ""
                return digits.replace("-", "−"), True, shade
        return str(cell), True, ""

    return [list(map(format_cell, row)) for row in frame.rows()]


def _build_figures(state: AnalysisState) -> Spec:
    """Return each figure's specification for every view, and the data that they share."""
    roles, is_ordered = state.dataset.roles, state.column_positions is not None
    axis_count = min(state.plotted_count, MAX_AXES)
    views = [
        charts.View(x, y, rotated)
        for rotated in ([False, True] if state.rotation else [False])
        for x, y in combinations(range(axis_count), 2)
    ]
    specs = {"scree": [charts.make_scree_plot(state)]}
    if is_ordered:
        specs["loadings"] = [charts.make_loading_plot(state)]
    elif len(state.dataset.features) > MAX_REPORT_ROWS or not (state.options.scale and state.k):
        specs["correlations"] = [charts.make_correlation_plot(state)]
    if state.rotation and (is_ordered or "correlations" in specs):
        specs["rotated"] = [charts.make_correlation_plot(state, rotated=True)]
    if roles.numeric and not is_ordered:
        specs["circle"] = [charts.make_correlation_circle(state, view) for view in views]
    if len(roles.grouping) > 1:
        specs["categories"] = [charts.make_category_map(state, view) for view in views]
    figures: Spec = {"views": [view.names for view in views], "colorings": [], "rows": []}
    if state.has_rows:
        categorical = [name for name in roles.excluded if _has_few_levels(state, name)]
        numeric = [*roles.supplementary_numeric, *([] if is_ordered else roles.numeric)]
        columns = [*roles.grouping, *categorical, *numeric][:MAX_COLORINGS]
        row_charts = charts.RowCharts(state, columns, axis_count)
        specs["map"] = [row_charts.make_score_map(view) for view in views]
        if not (is_ordered or state.options.mixed):
            specs["biplot"] = [row_charts.make_biplot(view) for view in views]
        if state.dataset.times is not None or state.trend is not None:
            specs["time"] = [charts.make_time_plot(state)]
        specs["distances"] = [row_charts.make_outlier_plot()]
        figures["rows"] = row_charts.records
        figures["colorings"] = [
            {
                "name": text.truncate_name(name),
                "encoding": coloring.encoding,
                "overlays": [row_charts.make_overlay(coloring, view) for view in views],
            }
            for name, coloring in zip(columns, row_charts.colorings, strict=True)
        ]
    themed = {key: [Chart(spec).spec for spec in found] for key, found in specs.items() if found}
    return figures | {"specs": themed}


def _has_few_levels(state: AnalysisState, column: str) -> bool:
    passthrough = state.dataset.passthrough
    max_count = min(2 * len(charts.GROUP_COLORS), passthrough.height // 2)
    return column in passthrough and 2 <= passthrough[column].drop_nulls().n_unique() <= max_count
