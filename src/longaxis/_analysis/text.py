"""The sentences of an analysis, in the current language. The summary and the report share them."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

from longaxis._analysis.outliers import CLUSTER_FLAG
from longaxis._analysis.state import AnalysisState
from longaxis._analysis.tables import build_outlier_table, get_composite_columns, name_components
from longaxis._io.inference.schema import ROW_NAMES, make_unique_names
from longaxis._report.messages import (
    N_,
    describe_exclusions,
    format_name_list,
    format_reader_notes,
    get_translators,
    join_items,
    join_sentences,
)
from longaxis._text import escape_text, format_table, get_display_width, quote_text
from longaxis.exceptions import Option

_, ngettext = get_translators("longaxis._analysis")

MAX_NAME_LENGTH, MAX_LABEL_LENGTH, MAX_TERM_WIDTH = 40, 26, 19
MAX_NAMED_COLUMNS, MAX_SUMMARY_COMPONENTS, MAX_SUMMARY_ROWS = 4, 10, 5
# A column describes a component if its correlation reaches this fraction of the largest one.
SALIENCE_FRACTION = 0.6
MAX_IMPUTED_FRACTION, MIN_RELIABLE_ROWS, MIN_KMO = 0.1, 8, 0.5
_KMO_GRADES = {0.8: N_("good"), 0.6: N_("adequate"), MIN_KMO: N_("weak"), 0: N_("poor")}


class Meaning(NamedTuple):
    """A component in words."""

    name: str
    percentage: str
    description: str


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, but never round its integer part."""
    if value == 0 or not 1e-4 <= abs(value) < 1e12:
        return f"{value:.{digits}g}"
    text = f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def format_percentage(fraction: float) -> str:
    """Format such as "90.2%". A fraction below 1 is never rounded up to 100%."""
    return "100%" if fraction > 1 - 1e-9 else f"{min(fraction, 0.999):.1%}"


def truncate_name(name: str, limit: int = MAX_NAME_LENGTH) -> str:
    """Escape a name and elide its middle, since either end may be what distinguishes it."""
    name, head = escape_text(name), limit // 2
    if len(name) <= limit:
        return name
    # A partial word is dropped unless it is long enough to recognize.
    start = re.sub(r" \S{0,6}$", "", name[: head + 1])[:head]
    end = re.sub(r"^\S{0,6} ", "", name[head - limit :])[head + 1 - limit :]
    return f"{start}…{end}"


def truncate_names(names: Sequence[str], limit: int = MAX_NAME_LENGTH) -> list[str]:
    """Truncate names to unique labels. Names that would collide start where they first differ."""
    labels = [truncate_name(name, limit) for name in names]
    collisions = defaultdict(list)
    for index, label in enumerate(labels):
        collisions[label].append(index)
    for indices in (indices for indices in collisions.values() if len(indices) > 1):
        prefix = commonprefix([names[index] for index in indices])  # noqa: RUF071
        start = max(prefix.rfind(" ") + 1, len(prefix) - limit // 4)
        for index in indices if start else ():
            labels[index] = truncate_name(f"…{names[index][start:]}", limit)
    return make_unique_names(labels)


def get_row_names(state: AnalysisState, rows: np.ndarray) -> list[str]:
    """Return the IDs of some analyzed rows, or else their numbers."""
    indices = state.dataset.row_indices[rows]
    ids = state.dataset.get_labels(state.dataset.roles.id).gather(indices)
    return [name or _("row {number}", number=i + 1) for name, i in zip(ids, indices, strict=True)]


def list_notes(state: AnalysisState) -> list[str]:
    """List the reader's notes, without the directory of the file."""
    dataset = state.dataset
    name = dataset.file_name or dataset.table.name
    return [note.replace(dataset.table.name, name) for note in format_reader_notes(dataset.table)]


def describe_input(state: AnalysisState) -> str:
    """State the size of the input, and how it is transformed and fitted."""
    steps, count = state.dataset.preprocessor.specs, state.result.n_samples
    robust = _(
        "The results are those of a robust fit (ROBPCA) to {count:,} of the rows.", count=count
    )
    return join_sentences(
        _describe_shape(state),
        _("Preprocessing, in order: {steps}.", steps=join_items(steps)) if steps else "",
        robust if state.robust_fit else "",
    )


def _describe_shape(state: AnalysisState) -> str:
    dataset, options, roles = state.dataset, state.options, state.dataset.roles
    count = len(roles.numeric)
    if options.input == "correlation":
        return _("Analyzed a correlation matrix of {count:,} columns.", count=count)
    if options.input == "covariance" and options.scale:
        return _("Analyzed a covariance matrix of {count:,} columns, as correlations.", count=count)
    if options.input == "covariance":
        return _("Analyzed a covariance matrix of {count:,} columns, unscaled.", count=count)
    sizes = {"rows": len(dataset.values), "count": count}
    if options.mixed:
        return _(
            "Analyzed {rows:,} rows by FAMD (numeric columns: {count:,}, categorical: {other:,}).",
            other=len(roles.categorical),
            **sizes,
        )
    if options.scale:
        return _("Analyzed {rows:,} rows and {count:,} standardized columns.", **sizes)
    return _("Analyzed {rows:,} rows and {count:,} centered, unscaled columns.", **sizes)


def describe_preparation(state: AnalysisState, with_options: bool = False) -> list[str]:
    """State the roles of the columns, and what happened to rows and missing values."""
    roles = state.dataset.roles
    id_sentence = _("The ID is {name}.", name=quote_text(roles.id)) if roles.id else ""
    role_sentences = join_sentences(
        _("The row names are the ID.") if roles.id == ROW_NAMES else id_sentence,
        _("The group is {name}.", name=quote_text(roles.group)) if roles.group else "",
        _("The weights are {name}.", name=quote_text(roles.weights)) if roles.weights else "",
    )
    excluded = {name: reason for name, reason in roles.excluded.items() if name != ROW_NAMES}
    lines = [role_sentences, describe_exclusions(excluded)]
    if roles.supplementary:
        names = format_name_list(roles.supplementary)
        lines.append(_("Supplementary (not used in the fit): {names}.", names=names))
    if roles.years and with_options:
        remedy = _("{option} makes a year column active.", option=Option("use", roles.years[0]))
        lines[-1] = join_sentences(lines[-1], remedy)
    lines.append(join_sentences(_describe_dropped_rows(state), _describe_imputation(state)))
    return list(filter(None, lines))


def _describe_dropped_rows(state: AnalysisState) -> str:
    dataset = state.dataset
    rows = np.delete(np.arange(len(dataset.cells)), dataset.row_indices) + 1
    rows = rows[rows > dataset.preprocessor.warmup_row_count]
    if not (state.has_rows and len(rows)):
        return ""
    numbers = join_items([*map(str, rows[:MAX_SUMMARY_ROWS]), *"…"[: len(rows) > MAX_SUMMARY_ROWS]])
    if state.options.missing == "drop":
        return describe_exclusions({}, len(rows))
    return ngettext(
        "Dropped {count:,} row without values (row {numbers}).",
        "Dropped {count:,} rows without values (rows {numbers}).",
        len(rows),
        numbers=numbers,
    )


def _describe_imputation(state: AnalysisState) -> str:
    if not (count := state.imputed_count):
        return ""
    return ngettext("Imputed {count:,} missing value.", "Imputed {count:,} missing values.", count)


def describe_verdict(state: AnalysisState) -> str:
    """State how many components are kept."""
    k, percentage = state.k, format_percentage(state.result.ratios.sum())
    parallel = state.parallel_analysis
    if state.trend is not None and k:
        return ngettext(
            "{count:,} component holds {percentage} of the variance, but may reflect a trend.",
            "{count:,} components hold {percentage} of the variance, but may reflect a trend.",
            k,
            percentage=percentage,
        )
    if k == 0 and state.options.k is None and parallel is not None:
        return _("No structure: no component has more variance than random data gives.")
    if state.options.k is None:
        return ngettext(
            "Keep {count:,} component: {percentage} of the variance.",
            "Keep {count:,} components: {percentage} of the variance.",
            k,
            percentage=percentage,
        )
    return ngettext(
        "Kept {count:,} component, as requested: {percentage} of the variance.",
        "Kept {count:,} components, as requested: {percentage} of the variance.",
        k,
        percentage=percentage,
    )


def describe_evidence(state: AnalysisState) -> str:
    """State what parallel analysis finds, unless the verdict has said it or a trend voids it."""
    parallel, k = state.parallel_analysis, state.k
    if state.trend is not None or (parallel is not None and k == 0 and state.options.k is None):
        return ""
    if parallel is None:
        rule = _("That follows Kaiser's rule.") if state.options.k is None else ""
        remedy = _(
            "Parallel analysis and Bartlett's test need the sample size ({option}).",
            option=Option("n_samples"),
        )
        return join_sentences(rule, remedy)
    if parallel.n_components == 0:
        return _("No structure: no component passes parallel analysis.")
    if parallel.n_components != k:
        return _("Parallel analysis would keep {count:,}.", count=parallel.n_components)
    if parallel.stopped_at_min_ratio:
        return ngettext(
            "It passes parallel analysis, and PC{next} has under 1% of the variance.",
            "Each passes parallel analysis, and PC{next} has under 1% of the variance.",
            k,
            next=k + 1,
        )
    if k == state.rank:
        return ngettext("It passes parallel analysis.", "Each passes parallel analysis.", k)
    return ngettext(
        "It passes parallel analysis, and PC{next} does not.",
        "Each passes parallel analysis, and PC{next} does not.",
        k,
        next=k + 1,
    )


def describe_other_rules(state: AnalysisState) -> str:
    """List the counts of the rules other than parallel analysis."""
    counts = [
        _("{count:,} by {rule}", rule=_(rule), count=count)
        for rule, count in list(state.rules.items())[1:]
        if count is not None
    ]
    return _("Other rules would keep {counts}.", counts=join_items(counts)) if counts else ""


def format_kmo(kmo: float) -> tuple[str, str]:
    """Return KMO, with enough digits that rounding does not cross a grade, and its grade."""
    lower_bound = next(bound for bound in _KMO_GRADES if kmo >= bound - 1e-12)
    upper_bound = min((bound for bound in _KMO_GRADES if bound > lower_bound), default=2)
    digits = next(digits for digits in range(3, 16) if round(kmo, digits) < upper_bound)
    return f"{kmo:.{digits}f}", _(_KMO_GRADES[lower_bound])


def format_p_value(p_value: float) -> str:
    """Format such as "p = 0.042" or "p < 0.001"."""
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def describe_adequacy(state: AnalysisState) -> str:
    """State KMO and Bartlett's test, or why they are undefined."""
    if (adequacy := state.adequacy) is None:
        if state.options.mixed:
            return _("KMO and Bartlett's test do not apply to categorical columns.")
        if 0 < state.spectrum.n_samples <= len(state.dataset.features):
            return _("KMO and Bartlett's test are undefined: they need more rows than columns.")
        if not state.has_full_spectrum:
            return _("KMO and Bartlett's test are omitted for a table of this size.")
        return _("KMO and Bartlett's test are undefined: some columns are linearly dependent.")
    value, grade = format_kmo(adequacy.kmo)
    kmo = _("KMO is {value} ({grade}).", value=value, grade=grade)
    if math.isnan(adequacy.p_value):
        return kmo
    statistic = (
        f"χ² = {format_number(adequacy.chi_square, 4)}, df = {adequacy.degrees_of_freedom:,}, "
        f"{format_p_value(adequacy.p_value)}"
    )
    if state.trend is not None:
        test = _(
            "Bartlett's test ({result}) is not valid with serial correlation.", result=statistic
        )
    elif adequacy.p_value < 0.05:
        test = _("Bartlett's test finds the columns correlated ({result}).", result=statistic)
    else:
        test = _("Bartlett's test finds no evidence of correlation ({result}).", result=statistic)
    return join_sentences(kmo, test)


def list_cautions(state: AnalysisState) -> list[str]:
    """List what a reader must know before trusting the components."""
    cautions = [_describe_trend(state), *map(str, state.warnings), *describe_clusters(state, True)]
    features, adequacy = state.dataset.features, state.adequacy
    if adequacy is not None and adequacy.kmo < MIN_KMO - 1e-9 and state.k:
        cautions.append(
            _(
                "KMO is only {value}: partial correlations outweigh what the columns share, so "
                "do not read the components as common factors.",
                value=format_kmo(adequacy.kmo)[0],
            )
        )
    cautions.append(_describe_close_eigenvalues(state))
    fractions = state.spectrum.column_variances / state.spectrum.column_variances.sum()
    if not state.options.scale and fractions.max() > 0.8:
        cautions.append(
            _(
                "{name} alone has {percentage} of the variance. If the columns have different "
                "units, standardize them.",
                name=quote_text(features[fractions.argmax()]),
                percentage=format_percentage(fractions.max()),
            )
        )
    missing_fractions = state.is_missing[state.active_rows].sum(axis=0) / max(
        state.spectrum.n_samples, 1
    )
    if missing_fractions.mean() > MAX_IMPUTED_FRACTION:
        cautions.append(
            _(
                "{percentage} of the values are imputed, which makes the components look stronger "
                "than they are. Compare with {option}.",
                percentage=format_percentage(missing_fractions.mean()),
                option=Option("missing", "drop"),
            )
        )
    if names := [features[j] for j in np.flatnonzero(missing_fractions > 0.5)]:
        cautions.append(
            _(
                "More than half of the values are imputed in {names}. A component that depends "
                "on such columns may be an artifact of imputation.",
                names=format_name_list(names),
            )
        )
    if state.sample_size < MIN_RELIABLE_ROWS:
        cautions.append(
            _(
                "With only {count:g} rows, chance can hide a component or an outlier.",
                count=state.sample_size,
            )
        )
    return list(filter(None, cautions))


def _describe_trend(state: AnalysisState) -> str:
    if (trend := state.trend) is None:
        return ""
    finding = _(
        "The rows follow a trend or cycle: {count:,} columns have strong serial correlation "
        "(median {value:.2f} at lag 1). Unrelated trends look correlated, so no test here is "
        "evidence of structure. Analyze the changes from row to row with {option}.",
        count=trend.column_count,
        value=min(trend.autocorrelation, 0.99),
        option=Option("preprocess", "diff"),
    )
    is_dated = state.dataset.times is not None
    return join_sentences(
        finding, "" if is_dated else _("Ignore this if the rows are just sorted.")
    )


def _describe_close_eigenvalues(state: AnalysisState) -> str:
    """Name the eigenvalues within a standard error of the next (North and others 1982)."""
    variances = state.spectrum.variances[: min(state.k + 1, state.rank)]
    tolerance = np.fmax(np.sqrt(2 / state.sample_size), 1e-9)
    runs = _split_runs(np.flatnonzero(-np.diff(variances) < variances[:-1] * tolerance))
    if not runs:
        return ""
    return _(
        "Components with nearly equal eigenvalues may mix in another sample, so interpret them "
        "together: {ranges}.",
        ranges=join_items(f"PC{run[0] + 1}–PC{run[-1] + 2}" for run in runs),
    )


def _split_runs(indices: np.ndarray) -> list[np.ndarray]:
    """Split sorted indices into runs of consecutive ones."""
    return np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1) if len(indices) else []


def list_meanings(state: AnalysisState, rotated: bool = False) -> list[Meaning]:
    """Describe each kept, or each rotated, component by the columns most correlated with it."""
    correlations, variances = state.correlations[:, : state.k], state.result.variances
    if rotated:
        if state.rotation is None:
            return []
        correlations, variances = (
            state.rotation.loadings / state.deviations,
            state.rotation.variances,
        )
    names = truncate_names(state.dataset.features)
    if is_ordered := state.column_positions is not None:
        # The description must match the line plot, which shows the loadings.
        correlations = correlations * np.nan_to_num(state.deviations, posinf=0)
    columns = name_components(correlations, "RC" if rotated else "PC").items()
    return [
        Meaning(
            name,
            format_percentage(variance / state.spectrum.total_variance),
            _describe_component(names, column, is_ordered),
        )
        for (name, column), variance in zip(columns, variances, strict=True)
    ]


def _describe_component(names: list[str], correlations: np.ndarray, is_ordered: bool) -> str:
    threshold = SALIENCE_FRACTION * np.abs(correlations).max()
    if is_ordered:
        # The shape of the curve is the meaning, so weaker stretches count too.
        threshold /= 2

    def list_columns(signed: np.ndarray) -> str:
        indices = np.flatnonzero(signed >= threshold)
        if is_ordered:
            items = [
                _("{first} to {last}", first=names[run[0]], last=names[run[-1]])
                if len(run) > 1
                else names[run[0]]
                for run in _split_runs(indices)
            ]
        else:
            items = [
                names[j] for j in indices[np.argsort(-signed[indices].round(9), kind="stable")]
            ]
        if len(items) <= MAX_NAMED_COLUMNS + 1:
            return join_items(items)
        shown = join_items(items[:MAX_NAMED_COLUMNS])
        return _("{names} and {count:,} more", names=shown, count=len(items) - MAX_NAMED_COLUMNS)

    high, low = list_columns(correlations), list_columns(-correlations)
    if high and low:
        return _("high {high}; low {low}", high=high, low=low)
    return _("high {high}", high=high) if high else _("low {low}", low=low)


def describe_rotation(state: AnalysisState) -> str:
    """Introduce the rotated components, or return "" if no rotation was requested."""
    if state.options.rotate is None:
        return ""
    if state.rotation is None:
        return _("Not rotated: a rotation needs two or more components.")
    is_varimax = state.options.rotate == "varimax"
    return _("After varimax rotation:") if is_varimax else _("After promax rotation:")


def describe_communalities(state: AnalysisState) -> str:
    """Name the columns that the kept components represent worst and best."""
    if state.k == 0:
        return _("The charts show the first two components, which may reflect only chance.")
    fractions, names = state.communalities, truncate_names(state.dataset.features)
    if np.ptp(fractions) < 5e-4:
        percentage = format_percentage(fractions[0])
        return _(
            "The components hold {percentage} of each column's variance.", percentage=percentage
        )
    return _(
        "The communalities range from {low} ({worst}) to {high} ({best}).",
        low=format_percentage(fractions.min()),
        worst=names[fractions.argmin()],
        high=format_percentage(fractions.max()),
        best=names[fractions.argmax()],
    )


def describe_group_difference(state: AnalysisState, column: str | None) -> str:
    """State on which component the categories of a grouping column differ most."""
    # An active column defines the components, so a test of its categories would be circular.
    if not state.k or column is None or column in state.dataset.roles.categorical:
        return ""
    categories, found = state.groups[column]
    if not 2 <= np.count_nonzero(found.sizes) <= len(state.values) / 2:
        return ""
    best, name = int(found.eta_squared[: state.k].argmax()), quote_text(column)
    if found.p_values[best] * state.k > 0.05:
        return _("The groups in {name} differ no more than random groups would.", name=name)
    percentage = format_percentage(found.eta_squared[best])
    if found.eta_squared[best] < 0.1:
        return _(
            "The groups in {name} explain at most {percentage} of any kept component.",
            name=name,
            percentage=percentage,
        )
    return _(
        "The groups in {name} explain {percentage} of PC{number}: {high} scores highest and {low} "
        "lowest.",
        name=name,
        percentage=percentage,
        number=best + 1,
        high=quote_text(categories.names[np.nanargmax(found.centroids[:, best])]),
        low=quote_text(categories.names[np.nanargmin(found.centroids[:, best])]),
    )


def format_equation(name: str, coefficients: np.ndarray, terms: Sequence[str]) -> str:
    """Format a linear equation such as "F1 = 0.250 z(a) − 0.500 z(b)", without its zero terms."""
    largest = np.abs(coefficients).max()
    style = (
        ".3e" if not 1e-4 < largest < 1e6 else f".{max(3, 2 - math.floor(math.log10(largest)))}f"
    )
    products = (
        f"{'−' if value < 0 else '+'} {abs(value):{style}} {term}"
        for value, term in zip(coefficients, terms, strict=True)
        if value
    )
    return f"{name} = " + re.sub(r"^\+ |(?<=^−) ", "", " ".join(products))


def list_score_equations(state: AnalysisState, terms: Sequence[str] = ()) -> dict[str, str]:
    """Map each score (PC), unit-variance score (F) and rotated score (RC) to its equation."""
    matrices = {"PC": state.result.components.T, "F": state.score_coefficients}
    if state.rotation is not None:
        matrices["RC"] = state.rotated_score_coefficients
    terms = terms or _make_terms(state)
    return {
        name: format_equation(name, column, terms)
        for prefix, matrix in matrices.items()
        for name, column in name_components(matrix, prefix).items()
    }


def _make_terms(state: AnalysisState) -> list[str]:
    return [f"z({name})" for name in truncate_names(state.dataset.features)]


def list_equation_lines(state: AnalysisState) -> list[str]:
    """List the score equations. Long names are replaced by symbols, which a last line defines."""
    terms = _make_terms(state)
    if sum(map(get_display_width, terms)) <= MAX_TERM_WIDTH * len(terms):
        return list(list_score_equations(state).values())
    symbols = [f"Z{j + 1}" for j in range(len(terms))]
    definitions = join_items(f"{s} = {term}" for s, term in zip(symbols, terms, strict=True))
    legend = _("Here {definitions}.", definitions=definitions)
    return [*list_score_equations(state, symbols).values(), legend]


def describe_equation_terms(state: AnalysisState) -> str:
    """Define the symbols of the score equations."""
    if state.options.mixed:
        term = _(
            "z(x) is a standardized column, or a centered indicator divided by the square root "
            "of its frequency."
        )
    elif state.options.scale:
        term = _("z(x) is column x minus its mean, divided by its standard deviation.")
    else:
        term = _("z(x) is column x minus its mean.")
    return join_sentences(
        term,
        _("The variance of a score PC is its eigenvalue; F is that score scaled to variance 1."),
        _("RC is a rotated score, with variance 1.") if state.rotation else "",
    )


def describe_composite(state: AnalysisState) -> list[str]:
    """State the formula of the composite score, and its negated and problematic terms."""
    composite, features = state.composite, np.array(state.dataset.features)
    weights = name_components(composite.component_weights[None])
    lines = [format_equation(_("Composite score"), composite.component_weights, list(weights))]
    if reversed_names := [name for name, weight in weights.items() if weight < 0]:
        lines.append(
            _(
                "The sign of {names} is reversed, so that a higher score is better.",
                names=join_items(reversed_names),
            )
        )
    if negated := features[composite.signs < 0].tolist():
        lines.append(_("Negated, since less is better: {names}.", names=format_name_list(negated)))
    if omitted := [name for name, weight in weights.items() if not weight.any()]:
        lines.append(
            _("Omitted, since their loadings sum to zero: {names}.", names=join_items(omitted))
        )
    if negative := features[composite.weights < -1e-12].tolist():
        lines.append(
            _(
                "The weight is negative for {names}, so better values there lower the score. If "
                "less is better in a column, name it with {option}.",
                names=format_name_list(negative, 20),
                option=Option("negative"),
            )
        )
    return lines


def list_top_ranks(state: AnalysisState, count: int) -> list[tuple[str, str, str]]:
    """List the rank, the name and the composite score of the first `count` rows."""
    columns = get_composite_columns(state)
    rows = np.argsort(columns["rank"], kind="stable")[:count]
    return [
        (str(columns["rank"][row]), truncate_name(name), f"{columns['composite'][row]:z.3f}")
        for row, name in zip(rows, get_row_names(state, rows), strict=True)
    ]


def describe_top_ranks(state: AnalysisState) -> str:
    """Name the rows with the highest composite scores."""
    names = join_items(name for _rank, name, _score in list_top_ranks(state, 3))
    return _("The composite score is highest for {names}.", names=names)


def describe_outlier_count(state: AnalysisState) -> str:
    """Compare the number of outliers with the number of false alarms to expect."""
    count, expected = len(state.outliers.indices), state.options.alpha * len(state.values)
    if not count and math.isinf(min(state.distances.t2_limit, state.distances.q_limit)):
        return _("There are too few rows to detect outliers.")
    found = ngettext("{count:,} row is an outlier.", "{count:,} rows are outliers.", count)
    chance = _("Chance alone would flag about {count:,.0f}.", count=expected)
    unclustered_count = np.count_nonzero(state.outliers.flags != CLUSTER_FLAG)
    return join_sentences(
        found if count else _("No row is an outlier."),
        chance if expected > 0.5 else _("Chance alone would flag fewer than 1."),
        _("So many suggest heavy tails or several populations.")
        if unclustered_count >= max(20, 3 * expected)
        else "",
    )


def describe_clusters(state: AnalysisState, influential: bool) -> list[str]:
    """Describe the compact clusters of outliers that drive a component, or else the others."""
    sentences: list[str] = []
    if not state.has_rows:
        return sentences
    outliers = state.outliers
    for label in np.unique(outliers.cluster_labels[outliers.cluster_labels >= 0]):
        rows = np.sort(outliers.indices[outliers.cluster_labels == label])
        contributions = state.row_contributions[rows].sum(axis=0)
        if (contributions.max(initial=0) > 0.5) != influential:
            continue
        sentence = _(
            "{count:,} rows, such as {names}, form a compact cluster far from the others: a "
            "separate group or outliers.",
            count=len(rows),
            names=join_items(map(truncate_name, get_row_names(state, rows[:3]))),
        )
        if influential:
            effect = _(
                "They drive PC{number}, with {percentage} of its variance. To analyze the other "
                "rows, use {option}.",
                number=contributions.argmax() + 1,
                percentage=format_percentage(contributions.max()),
                option=Option("robust", True),
            )
            sentence = join_sentences(sentence, effect)
        sentences.append(sentence)
    return sentences[:MAX_SUMMARY_ROWS]


def list_outliers(state: AnalysisState, count: int) -> list[tuple[str, str, str]]:
    """List the name, the flag and the cause of the `count` most severe outliers."""
    outliers, labels = state.outliers, truncate_names(state.dataset.features)
    rows = build_outlier_table(state).head(count).select("flag", "observed", "expected").rows()
    lines = []
    for i, name in enumerate(get_row_names(state, outliers.indices[:count])):
        flag, observed, expected = rows[i]
        # Two values far from zero need more digits to differ.
        ratio = abs(observed) / (abs(observed - expected) or math.inf)
        digits = 3 + min(int(math.log10(max(1, ratio / 3))), 12)
        label = labels[outliers.columns[i]]
        fields = {
            "name": quote_text(label) if label[0].isdigit() else label,
            "observed": format_number(observed, digits),
            "expected": format_number(expected, digits),
        }
        if outliers.is_mean[i]:
            cause = _("{name} is {observed}, mean {expected}", **fields)
        else:
            cause = _("{name} is {observed}, expected {expected}", **fields)
        lines.append((truncate_name(name), _(flag), cause))
    return lines


def format_summary(state: AnalysisState) -> str:
    """Format the main results for a terminal."""
    options = state.options
    rotated_meanings = list_meanings(state, rotated=True)
    paragraphs = [
        [describe_input(state), *describe_preparation(state, True), describe_adequacy(state)],
        [
            join_sentences(describe_verdict(state), describe_evidence(state)),
            _format_lines(list_meanings(state), "<><", state.k),
            describe_other_rules(state),
            describe_group_difference(state, state.dataset.roles.group),
        ],
        list_cautions(state),
        [describe_rotation(state), _format_lines(rotated_meanings, "<><", len(rotated_meanings))],
    ]
    if options.composite:
        ranks = list_top_ranks(state, MAX_SUMMARY_ROWS)
        paragraphs.append(
            [*describe_composite(state), _format_lines(ranks, "><>", len(state.values))]
        )
    if state.has_rows:
        outliers = list_outliers(state, MAX_SUMMARY_ROWS)
        lines = _format_lines(outliers, "<", len(state.outliers.indices))
        paragraphs.append([describe_outlier_count(state), lines, *describe_clusters(state, False)])
    return "\n\n".join("\n".join(filter(None, lines)) for lines in paragraphs if any(lines))


def _format_lines(rows: Sequence[Sequence[str]], align: str, total_count: int) -> str:
    rows = rows[:MAX_SUMMARY_COMPONENTS]
    table = format_table(rows, align, "  ")
    remainder = _("and {count:,} more", count=total_count - len(rows))
    return f"{table}\n  {remainder}" if total_count > len(rows) else table


def list_methods(state: AnalysisState) -> list[str]:
    """List the conventions that another program needs to reproduce the numbers."""
    options, is_weighted = state.options, state.dataset.weights is not None
    divisor = ("Σw" if is_weighted else "n") + (f" − {options.ddof:g}" if options.ddof else "")
    methods = {
        _("Variances are divided by {divisor}.", divisor=divisor): state.has_rows,
        _("The sign of a component is arbitrary; its largest coefficient is made positive."): True,
        _(
            "The component matrix holds the loadings: each unit eigenvector times the square "
            "root of its eigenvalue. The score coefficients divide by that root instead."
        ): True,
        _(
            "Sequential parallel analysis (Green and others 2012) keeps a component if its "
            "eigenvalue exceeds the 95th percentile in tables simulated from the preceding "
            "factors and noise."
        ): state.parallel_analysis is not None and not options.mixed,
        _(
            "Factor analysis of mixed data (FAMD, Pagès 2004) gives numeric and categorical "
            "columns comparable weight. Parallel analysis is Horn's test, on permuted columns."
        ): options.mixed,
        _(
            "Missing values are imputed by regularized iterative PCA, and then count as data."
        ): state.is_missing.any(),
        _(
            "Parallel analysis tests only the complete rows, since imputed values have no noise."
        ): state.imputation_check == "complete rows",
        _("The rotation uses Kaiser normalization."): state.rotation is not None,
        _(
            "The composite score is Σ λt / Σ λ over the kept components, where t is a score of "
            "variance λ, signed such that its loadings have a positive sum. A column's weight is "
            "its coefficient in that score, over the sum of the absolute coefficients."
        ): options.composite,
        _(
            "T² sums the squared scores over their eigenvalues, and Q is the squared distance "
            "from the kept components. A row of normal data exceeds a limit with probability "
            "{percentage:g}%. Rows far beyond the limits of a robust fit (ROBPCA) to their group "
            "are outliers too.",
            percentage=100 * options.alpha,
        ): state.has_rows,
    }
    return [sentence for sentence, applies in methods.items() if applies]
