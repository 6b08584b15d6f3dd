"""Check parsed numbers for signs that the table was misread, in any language or format."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from longaxis._io.inference.notes import Note, NoteKind, make_note
from longaxis._io.inference.totals import AGGREGATE_LABEL, estimate_rounding_errors
from longaxis._text import format_count, format_names, quote_text
from longaxis.exceptions import InputError, Option

# A missing-value code lies at least this many ranges away from the other values of its column.
MIN_CODE_DISTANCE = 3
MAX_RATING = 10
# Among more columns than this, a small value is isolated in a few columns by chance.
WIDE_COLUMN_COUNT = 100
PROBE_CELL_COUNT = 2**15
MAX_TESTED_VALUES, MAX_TESTED_COLUMNS = 16, 32
# A shorter column could be monotone by chance.
MIN_AXIS_LENGTH = 8
MIN_CHECKED_ROWS = 5
MIN_DOMINANT_SHARE = 0.99
MIN_DERIVED_ROW_COUNT = 3
# Whatever its precision, a derived column is within this fraction of the exact value.
MAX_DERIVED_ERROR = 0.01
# With more columns named like totals than this, the names describe measurements.
MAX_DERIVED_COLUMNS = 50

# The significant digits of 99, 998, 999.9, 77 and the limits of the integer types.
_CODE_DIGITS = re.compile(r"9+[0-8]?|([5-8])\1+|3276[78]|65535|214748")
_SPECTRAL_NAME = re.compile(
    r"(?<![a-z])(nm|[µμu]m|cm\W{0,2}[1¹]|1/cm|m/z|k?ev|[kmg]?hz|2θ)\W*$"
    r"|wave ?(length|number)|raman shift|wellen(länge|zahl)|波[长長数]"
)
_DERIVED_NAMES = {
    "sum": re.compile(
        r"total|totaal|summe|gesamt|(?<![a-z])(sum|somme|suma)(?![a-z])|итого|всего|합계"
        r"|[合小][计計]|[总總総]",
        re.I,
    ),
    "mean": re.compile(
        r"(?<![a-z])(mean|avg|average)(?![a-z])|mittel|schnitt|moyenne|promedio|平均|均[值分]", re.I
    ),
}


class Labels(NamedTuple):
    """The first cells of the column that names the rows."""

    name: str
    cells: list[str]


@np.errstate(all="ignore")
def check_missing_codes(values: np.ndarray, names: Sequence[str], path: str) -> list[Note]:
    """Raise for a repeated value far outside its columns' range. Return notes on weaker signs."""
    notes = []
    for code, columns in _find_code_candidates(values).items():
        tested = columns[:: -(-len(columns) // MAX_TESTED_COLUMNS)]
        counts = {j: count for j in tested if (count := _count_isolated(values[:, j], code))}
        if not counts:
            continue
        total, max_count = sum(counts.values()), max(counts.values())
        is_conventional = _is_conventional_code(code)
        # A stuck sensor or a duplicated outlier also repeats a value, but within one column.
        is_round = float(f"{code:.2g}") == code and max_count > 1 + (code > 0)
        is_suspected = total > 1 and code != 0 and (is_conventional or is_round or len(counts) > 1)
        if code == 9:
            is_suspected = sum(count > 1 for count in counts.values()) > 1 and max_count > 2
        share = len(counts) / len(tested) * len(columns) / len(names)
        if len(names) > WIDE_COLUMN_COUNT and share < 0.02 and abs(code) < 999:
            is_suspected = is_conventional = False
        text = str(values.dtype.type(code)).removesuffix(".0")
        option = Option("empty", int(text) if text.lstrip("-").isdigit() else float(text))
        listed = format_names([names[j] for j in counts], 3)
        if is_suspected:
            raise InputError(
                f"{text} occurs {format_count(total, 'time')} in {listed}, far from the other "
                "values, so it may be a missing-value code.",
                t"Pass {option} to read it as missing, or {Option('empty', 'none')} if it is data.",
                location=path,
                value=option.value,
            )
        if (is_conventional and code != 9) or max_count > 2:
            notes.append(make_note(NoteKind.SUSPECTED_CODE, option, value=text, columns=listed))
    return notes


def _find_code_candidates(values: np.ndarray) -> dict[float, list[int]]:
    """Map column extremes to their columns, where a probe of rows finds a gap next to them."""
    row_count, column_count = values.shape
    if row_count < 6 or not column_count:
        return {}
    probe_count = min(256, max(16, PROBE_CELL_COUNT // column_count))
    probe = np.sort(values[:: max(1, row_count // probe_count)].astype(float), axis=0)
    low, high = values.min(axis=0), values.max(axis=0)
    if np.isnan(low).any():
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    low, high = low.astype(float), high.astype(float)
    has_levels = (np.diff(probe, axis=0) > 0).sum(axis=0) > 1
    is_rare_negative = (low < 0) & ((probe < 0).mean(axis=0) < 0.4)
    is_rare_negative &= (low % 1 == 0) | ((probe < 0) == (probe == low)).all(axis=0)
    candidates: dict[float, list[int]] = {}
    for extreme, is_candidate in ((low, is_rare_negative), (high, False)):
        distances = np.abs(probe - extreme) / (high - low)
        has_gap = ~((distances > 0.15) & (distances < 0.45)).any(axis=0) & (low < high)
        # Adjacent codes, such as 77 and 88 below 99, fill the gap.
        has_gap |= np.isin(extreme, (9, 99, 999)) & ((distances > 0.4).mean(axis=0) > 0.7)
        is_candidate |= has_gap & (has_levels | (np.abs(extreme) >= 9))
        for j in np.flatnonzero(is_candidate & np.isfinite(extreme)).tolist():
            candidates.setdefault(float(extreme[j]), []).append(j)
    # The maximum of a skewed column has a gap too, but occurs once and has no conventional digits.
    plausible = [
        code
        for code, columns in candidates.items()
        if len(columns) > 1
        or _is_conventional_code(code)
        or float(f"{code:.2g}") == code
        or (probe[:, columns[0]] == code).sum() > 1
    ]
    plausible.sort(key=lambda code: (not _is_conventional_code(code), -len(candidates[code])))
    return {code: candidates[code] for code in plausible[:MAX_TESTED_VALUES]}


def _is_conventional_code(value: float) -> bool:
    if abs(value) >= 1e20 or value == 9 or (-9 <= value <= -1 and value % 1 == 0):
        return True
    digits = f"{abs(value):.5e}".partition("e")[0].replace(".", "").rstrip("0")
    is_padded = abs(value) % 10 == 0 and len(digits) < 3
    return abs(value) >= 55 and not is_padded and bool(_CODE_DIGITS.fullmatch(digits))


def _count_isolated(column: np.ndarray, code: float) -> int:
    """Count the occurrences of the extreme value `code`, or return 0 unless it is isolated."""
    levels, counts = np.unique(column[np.isfinite(column)].astype(float), return_counts=True)
    if len(levels) < 3:
        return 0
    if levels[0] == code:
        levels, counts = levels[::-1], counts[::-1]
    # Surveys use up to three adjacent codes, such as 97, 98 and 99, and codes at both ends.
    gaps = np.abs(np.diff(levels))
    code_count = int(gaps[:-4:-1].argmax()) + 1
    rest, gap = levels[:-code_count], gaps[-code_count]
    if len(rest) > 2 and _is_conventional_code(rest[0]) and gaps[0] >= np.ptp(rest[1:]):
        rest = rest[1:]
    if len(rest) < 2 or counts[:-code_count].sum() < 5:
        return 0
    if not all(_is_conventional_code(level) or level in (7, 8) for level in levels[-code_count:-1]):
        return 0
    return int(counts[-1]) if _is_isolated(code, rest, gap) else 0


def _is_isolated(code: float, levels: np.ndarray, gap: float) -> bool:
    """Return whether `code`, which is `gap` away from the other `levels`, is not one of them."""
    spread, low, high = np.ptp(levels), levels.min(), levels.max()
    is_rating = low >= 0 and high <= MAX_RATING and not (levels % 1).any()
    if code == 9:
        return is_rating and high <= 5
    if is_rating and low >= 1 and code < 0 and (len(levels) > 2 or high == 2):
        # A bipolar scale may omit zero.
        return code % 1 == 0 and code != -high
    # The levels of a geometric series, such as doses, are all far apart.
    is_dense = len(levels) >= 20 or np.abs(np.diff(levels)).max() <= spread / 2
    is_continuous = len(levels) >= (5 if code < 0 else 8) and is_dense
    is_conventional = _is_conventional_code(code)
    is_distant = (is_conventional and code <= -9) or (is_continuous and gap > spread / 2)
    if code < 0 <= low and is_distant:
        return True
    min_distance = 1 if is_conventional and abs(code) >= 999 else MIN_CODE_DISTANCE
    return (is_conventional or is_continuous) and gap > min_distance * spread


def reject_imprecise_integers(cells: Sequence[str], name: str, path: str) -> None:
    """Raise if float64 would lose the differences between the integers in `cells`."""
    integers = [int(cell) for cell in cells if re.fullmatch(r"-?[0-9]{1,40}", cell)]
    if integers and 0 < max(integers) - min(integers) < 2**-30 * max(map(abs, integers)):
        raise InputError(
            f"integers near {integers[0]} differ by less than float64 can represent accurately.",
            t"Subtract a constant from the column, or pass {Option('ignore', name)}.",
            location=f"{path}, column {quote_text(name)}",
        )


def is_symmetric(matrix: np.ndarray) -> bool:
    """Return whether a square matrix equals its transpose to about three digits."""
    diagonal = np.sqrt(np.abs(matrix.diagonal()))
    with np.errstate(all="ignore"):
        tolerance = 1e-3 * np.fmax(np.abs(matrix), np.outer(diagonal, diagonal))
        return bool((np.abs(matrix - matrix.T) <= tolerance).all())


def mirror_triangle(matrix: np.ndarray) -> np.ndarray:
    """Fill the missing entries of a square matrix from its transpose."""
    return np.where(np.isnan(matrix), matrix.T, matrix)


def reject_symmetric(values: np.ndarray, path: str) -> None:
    """Raise if the first rows of a table are those of a symmetric or triangular matrix."""
    # A triangle without its diagonal has a row with no values.
    if len(values) == values.shape[1] + 1:
        values = values[~np.isnan(values).all(axis=1)]
    row_count, column_count = values.shape
    if row_count > column_count or row_count < max(2, min(column_count, 20)):
        return
    block = mirror_triangle(values[:, :row_count])
    off_diagonal = block[~np.eye(row_count, dtype=bool)]
    if row_count > 2 and np.ptp(off_diagonal) > 0.01 * np.abs(block.diagonal()).min():
        # A block of zeros with a few other entries, as in a corner of an image, proves nothing.
        is_informative = np.count_nonzero(off_diagonal) >= row_count
    else:
        is_informative = (block.diagonal() == 1).all() and 0 < np.abs(off_diagonal).max() < 1
    if is_informative and is_symmetric(block):
        raise InputError(
            "it is a symmetric matrix, so its rows may not be observations.",
            t"Run analyze with {Option('input', 'correlation')} or "
            t"{Option('input', 'covariance')}, or pass {Option('input', 'observations')}.",
            location=path,
        )


@np.errstate(all="ignore")
def has_axis_column(values: np.ndarray) -> bool:
    """Return whether the first column is smooth and monotone, and the others are not all so."""
    if len(values) < MIN_AXIS_LENGTH or values.shape[1] < 3:
        return False
    steps = np.diff(values, axis=0)
    ratios = steps[1:] / steps[:-1]
    is_smooth = ((ratios >= 0.5) & (ratios <= 2)).all(axis=0)
    # A sample can also rise smoothly, but unevenly and within the range of the other samples.
    is_even = np.allclose(ratios[:, 0], 1, rtol=0.1)
    is_separate = np.median(values[:, 0]) > 2 * np.fmax.reduce(values[:, 1:], axis=None)
    return bool(is_smooth[0] and not is_smooth[1:].all() and (is_even or is_separate))


@np.errstate(all="ignore")
def check_axis(values: np.ndarray, names: Sequence[str]) -> Note | None:
    """Return a note if the first column is an axis of samples that are stored as columns."""
    is_spectral = _SPECTRAL_NAME.search(names[0].lower())
    if len(names) < (3 if is_spectral else 4) or not has_axis_column(values):
        return None
    if not _share_scale(values[:, 1:]):
        return None
    if 1800 <= values[:, 0].min() < values[:, 0].max() <= 2100 and not (values[:, 0] % 1).any():
        return None
    # Samples are numbered, with a common prefix or none.
    first_stem, *stems = (re.sub(r"[\d.]+", "#", name) for name in names)
    are_numbered = len(stems) > 4 and len(set(stems)) == 1 and first_stem != stems[0]
    # Sensors are numbered too, next to a time column, whose steps start from zero.
    starts_at_origin = np.abs(values[:, 0]).min() <= abs(values[1, 0] - values[0, 0]) * 1.01
    column, transpose = quote_text(names[0]), Option("transpose", True)
    if is_spectral or (are_numbered and not starts_at_origin):
        return make_note(NoteKind.AXIS, transpose, Option("use", names[0]), column=column)
    return make_note(NoteKind.SUSPECTED_AXIS, transpose, Option("ignore", names[0]), column=column)


def _share_scale(values: np.ndarray) -> bool:
    magnitudes = np.abs(np.nan_to_num(values)).mean(axis=0)
    return bool(0 < np.quantile(magnitudes, 0.9) <= 5 * np.quantile(magnitudes, 0.1))


def check_sample(
    values: np.ndarray, names: Sequence[str], labels: Labels | None, is_complete: bool
) -> Iterator[Note]:
    """Yield notes on the first rows of the features. `is_complete` says there are no more rows."""
    if len(names) < 3:
        return
    yield from _check_derived_columns(values, names)
    rows = np.flatnonzero(np.isfinite(values).all(axis=1))
    if len(rows) < MIN_CHECKED_ROWS:
        return
    values = values[rows]
    variances = values.var(axis=0)
    column, share = values[:, (j := int(variances.argmax()))], variances[j] / variances.sum()
    is_distinct = len(np.unique(column)) >= max(MIN_AXIS_LENGTH, 0.9 * len(column))
    if share >= MIN_DOMINANT_SHARE and is_distinct and not (column % 1).any():
        fields = {"column": quote_text(names[j]), "share": f"{share:.1%}"}
        yield make_note(NoteKind.DOMINANT_COLUMN, Option("ignore", names[j]), **fields)
    if labels is None:
        return
    if len(set(labels.cells)) >= 0.9 * len(labels.cells) and _has_variables_in_rows(values):
        option = Option("transpose", True)
        yield make_note(NoteKind.VARIABLES_IN_ROWS, option, column=quote_text(labels.name))
    labeled = [i for i, cell in enumerate(labels.cells) if re.match(AGGREGATE_LABEL, cell)]
    central = [int(rows[i]) for i in (0, -1) if is_complete and _is_central_row(values, i)]
    if 0 < len(suspects := sorted({*labeled, *central})) <= 2:
        for row in suspects:
            label = quote_text(labels.cells[row])
            yield make_note(NoteKind.SUSPECTED_AGGREGATE, row=row + 1, label=label)


def _has_variables_in_rows(values: np.ndarray) -> bool:
    """Return whether magnitudes differ far more between rows than within them."""
    values = values[values.any(axis=1)]
    if len(values) < MIN_CHECKED_ROWS or not _share_scale(values):
        return False
    # Log-transformed expression data has many rows, each nearly constant across the samples.
    is_tall = len(values) >= max(150, 10 * values.shape[1]) and values.shape[1] > 3
    if is_tall and values.mean(axis=1).var() > 10 * values.var(axis=1).mean():
        return True
    values = np.abs(values)
    logs = np.log10(values + values[values > 0].min())
    row_means = logs.mean(axis=1)
    spans_decades = np.ptp(np.quantile(row_means, [0.05, 0.95])) > 1.3
    return bool(spans_decades and row_means.var() > 4 * logs.var(axis=1).mean())


def _is_central_row(values: np.ndarray, index: int) -> bool:
    """Return whether a row is much closer to the mean than any other, as a weighted mean is."""
    varying = values[:, values.std(axis=0) > 0]
    if varying.shape[1] < 5 or len(varying) < MIN_AXIS_LENGTH:
        return False
    distances = np.linalg.norm((varying - varying.mean(axis=0)) / varying.std(axis=0), axis=1)
    others = np.delete(distances, index)
    return bool(distances[index] < min(others.min() / 2, np.median(others) / 4))


def _check_derived_columns(values: np.ndarray, names: Sequence[str]) -> Iterator[Note]:
    """Yield a note for each column that is named as, and equals, its neighbors' sum or mean."""
    candidates = [
        (index, statistic)
        for statistic, pattern in _DERIVED_NAMES.items()
        for index, name in enumerate(names)
        if pattern.search(name)
    ]
    if not 0 < len(candidates) <= MAX_DERIVED_COLUMNS:
        return
    errors = np.fmin.reduce(estimate_rounding_errors(np.where(values == 0, np.nan, values)))
    remaining = list(range(len(names)))
    # A grand total matches only after the subtotals next to it have been removed.
    for index, statistic in candidates * 2:
        if index not in remaining:
            continue
        position = remaining.index(index)
        for neighbors in (remaining[:position][::-1], remaining[position + 1 :]):
            columns = [index, *neighbors]
            if count := _count_terms(values[:, columns], errors[columns], statistic):
                first, *_, last = (quote_text(names[j]) for j in sorted(neighbors[:count]))
                yield make_note(
                    NoteKind.DERIVED_COLUMN,
                    Option("ignore", names[index]),
                    column=quote_text(names[index]),
                    statistic=statistic,
                    first=first,
                    last=last,
                )
                remaining.remove(index)
                break


def _count_terms(values: np.ndarray, errors: np.ndarray, statistic: str) -> int:
    """Return how many of the following columns give the first as their `statistic`, or 0."""
    values = values[~np.isnan(values[:, 0])]
    total, terms = values[:, :1], np.nan_to_num(values[:, 1:])
    if len(np.unique(total)) < MIN_DERIVED_ROW_COUNT:
        return 0
    divisor = np.isfinite(values[:, 1:]).cumsum(axis=1) if statistic == "mean" else 1
    magnitude = np.abs(terms).cumsum(axis=1) / divisor
    tolerance = errors[0] + np.nan_to_num(errors[1:]).cumsum() / divisor + 1e-6 * magnitude
    residuals = np.abs(terms.cumsum(axis=1) / divisor - total)
    matches = (residuals <= np.minimum(tolerance, MAX_DERIVED_ERROR * magnitude)).all(axis=0)
    # A near copy of one neighbor matches with any small column added.
    if not matches.any() or matches[0]:
        return 0
    count = int(matches.argmax()) + 1
    row_count = (np.count_nonzero(terms[:, :count], axis=1) > 1).sum()
    return count if row_count >= MIN_DERIVED_ROW_COUNT else 0
