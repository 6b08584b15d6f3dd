"""Charts as Vega-Lite dictionaries: the theme, the shared primitives, and rendering."""

import functools
import json
import math
import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from longaxis._io.atomic import PathLike, check_outputs, write_atomically
from longaxis.exceptions import InputError, Option, OptionError, TooLargeError, import_extra

# A JSON object of the Vega-Lite grammar.
type Spec = dict[str, Any]

CHART_SUFFIXES = (".png", ".svg", ".pdf", ".html")
DEFAULT_DPI, MAX_DPI = 144, 1200
# V8 reserves 64 GiB of virtual memory for its heap, without using it.
MIN_RENDERER_ADDRESS_SPACE = 66 * 2**30

# The Okabe-Ito palette is distinguishable under each common color vision deficiency.
BLUE, RED, GREEN, ORANGE, LIGHT_BLUE = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9"
PALETTE = [BLUE, RED, GREEN, ORANGE, "#CC79A7", LIGHT_BLUE, "#000000", "#F0E442"]
INK, GRAY, GRID = "#222222", "#767676", "#EBEBEB"

_CJK_FONTS = "'PingFang SC', 'Microsoft YaHei', 'Noto Sans CJK SC', 'WenQuanYi Micro Hei'"
_CJK_PATTERN = re.compile("[\u3040-\u9fff]")
FONT = f"Arial, 'Liberation Sans', Helvetica, {_CJK_FONTS}, sans-serif"
_GUIDE_STYLE = {"labelFontSize": 12, "titleFontSize": 13, "titleFontWeight": "normal"}
THEME: Spec = {
    "font": FONT,
    "background": "white",
    "padding": 14,
    "view": {"stroke": None},
    "mark": {"color": BLUE},
    "text": {"color": INK, "fontSize": 12},
    "title": {"anchor": "start", "color": INK, "fontSize": 15, "subtitleColor": GRAY, "offset": 12},
    "axis": {**_GUIDE_STYLE, "gridColor": GRID, "domainColor": GRAY, "tickColor": GRAY},
    "legend": _GUIDE_STYLE,
    "range": {"category": PALETTE, "diverging": [BLUE, "#F7F7F7", RED]},
}

_PAGE_TEMPLATE = """<!DOCTYPE html>
<html><head><meta charset="utf-8"><title>Chart</title><script>{libraries}</script></head>
<body><div id="chart"></div>
<script>vegaEmbed("#chart", {spec}, {{renderer: "svg", actions: false}});</script>
</body></html>
"""


def encode_number(field: str, **properties: object) -> Spec:
    """Return the encoding of a quantitative field."""
    return {"field": field, "type": "quantitative", **properties}


def encode_category(field: str, **properties: object) -> Spec:
    """Return the encoding of a nominal field, with its categories in data order."""
    return {"field": field, "type": "nominal", "sort": None, **properties}


def encode_color(field: str, colors: Mapping[str, str], **legend: object) -> Spec:
    """Return a color encoding whose legend lists the keys of `colors`."""
    scale = {"domain": list(colors), "range": list(colors.values())}
    return encode_category(field, scale=scale, legend={"title": None, "symbolOpacity": 1, **legend})


def make_fixed_scale(low: float, high: float, **properties: object) -> Spec:
    """Return a scale whose domain is exactly [low, high]."""
    return {"domain": [float(low), float(high)], "nice": False, "zero": False, **properties}


def make_records(*, significant_digits: int = 6, **columns: Iterable[object]) -> list[Spec]:
    """Convert columns of equal length to rows. Floats are rounded; NaN and inf become null."""

    def convert_cell(cell: object) -> object:
        cell = cell.item() if isinstance(cell, np.generic) else cell
        if not isinstance(cell, float):
            return cell
        return float(f"{cell:.{significant_digits}g}") if math.isfinite(cell) else None

    cells = (c.tolist() if isinstance(c, np.ndarray) else c for c in columns.values())
    rows = zip(*cells, strict=True)
    return [dict(zip(columns, map(convert_cell, row), strict=True)) for row in rows]


def make_layer(mark: str | Spec, data: list[Spec] | Spec | None = None, **encoding: object) -> Spec:
    """Return one layer. `data` is records, a data reference, or None for the parent's data."""
    layer: Spec = {"mark": mark, "encoding": encoding}
    if data is not None:
        layer["data"] = {"values": data} if isinstance(data, list) else data
    return layer


def make_title(text: str, *subtitle_lines: str) -> Spec:
    """Return a title with the nonempty `subtitle_lines` under it."""
    return {"text": text, "subtitle": list(filter(None, subtitle_lines))}


class Chart:
    """A chart that displays in a notebook and saves as PNG, SVG, PDF or HTML.

    Parameters
    ----------
    spec : dict
        A Vega-Lite specification. Its ``config`` overrides the longaxis theme.

    Attributes
    ----------
    spec : dict
        The specification, with the theme.

    Examples
    --------
    >>> import longaxis
    >>> chart = longaxis.steps([(1, 1), (1, 3), (2, 3), (4, 4), (2, 4)]).chart()
    >>> chart.spec["title"]["text"]
    'PC1 explains 83.3% of the variance'
    """

    def __init__(self, spec: Spec) -> None:
        config = THEME | spec.get("config", {})
        for key, defaults in THEME.items():
            if isinstance(defaults, dict):
                config[key] = defaults | config[key]
        self.spec: Spec = spec | {"config": config}

    def to_altair(self) -> Any:
        """Return the chart as an Altair object, to restyle or combine. Needs the `altair` extra."""
        return import_extra("altair", "altair").Chart.from_dict(self.spec)

    def to_json(self) -> str:
        """Return the specification as JSON that is safe inside a <script> element."""
        return json.dumps(self.spec).replace("<", "\\u003c")

    def to_svg(self) -> str:
        """Return an SVG document."""
        return _import_renderer().vegalite_to_svg(self.spec, allowed_base_urls=[])

    def to_png(self, dpi: float = DEFAULT_DPI) -> bytes:
        """Return a PNG image with `dpi` pixels per inch. A chart unit is 1/72 inch."""
        if not (isinstance(dpi, Real) and 1 <= dpi <= MAX_DPI):
            raise OptionError(
                t"{Option('dpi', dpi)} is out of range.", f"Pass a number from 1 to {MAX_DPI}."
            )
        return _import_renderer().vegalite_to_png(
            self._select_fonts(), ppi=dpi, allowed_base_urls=[]
        )

    def to_pdf(self) -> bytes:
        """Return a one-page vector PDF with its fonts embedded."""
        return _import_renderer().vegalite_to_pdf(self._select_fonts(), allowed_base_urls=[])

    def to_html(self) -> str:
        """Return an interactive page that needs no network."""
        # vl-convert's own page lets a "</script>" in the data end the script.
        return _PAGE_TEMPLATE.format(libraries=get_vega_bundle(), spec=self.to_json())

    def save(
        self, path: PathLike, inputs: Iterable[PathLike] = (), *, dpi: float = DEFAULT_DPI
    ) -> None:
        """Write the chart atomically, in the format of the file name's suffix.

        Parameters
        ----------
        path : str or path
            A name that ends in .png, .svg, .pdf or .html.
        inputs : iterable of paths
            Files that must not be overwritten.
        dpi : float, default=144
            The resolution of a PNG image. The other formats are vector graphics.
        """
        suffix = check_chart_path(path)
        with write_atomically(path, inputs) as temporary:
            content = self.to_png(dpi) if suffix == ".png" else getattr(self, f"to_{suffix[1:]}")()
            temporary.write_bytes(content if isinstance(content, bytes) else content.encode())

    def _select_fonts(self) -> Spec:
        """Return the specification with CJK fonts first, if its text needs them."""
        spec = self.spec
        if not _CJK_PATTERN.search(json.dumps(spec, ensure_ascii=False)):
            return spec
        if not has_cjk_font():
            warnings.warn(
                "No installed font has Chinese glyphs, so the chart shows boxes for them. Install "
                "Noto Sans CJK SC (Debian: fonts-noto-cjk), or save it as .svg or .html.",
                stacklevel=3,
            )
        if spec["config"]["font"] != FONT:
            return spec
        # The renderer uses the first installed font, and an arbitrary one for its missing glyphs.
        return spec | {"config": spec["config"] | {"font": f"{_CJK_FONTS}, {FONT}"}}

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> Spec:
        bundle: Spec = {"application/vnd.vegalite.v5+json": self.spec}
        with suppress(TooLargeError):
            # The SVG is for viewers that cannot run Vega-Lite, such as GitHub's.
            bundle["image/svg+xml"] = self.to_svg()
        return bundle

    def __repr__(self) -> str:
        return "<Chart: display it in a notebook, or call save(path)>"


def check_chart_path(path: PathLike, inputs: Iterable[PathLike] = ()) -> str:
    """Raise the error that `Chart.save` would raise for `path`, if any. Return its suffix."""
    suffix = Path(path).suffix.lower()
    if suffix not in CHART_SUFFIXES:
        raise InputError(
            "unsupported chart format.",
            "Use a name that ends in .png, .svg, .pdf or .html.",
            location=str(path),
            value=suffix,
        )
    check_outputs([path], inputs)
    return suffix


@functools.cache
def has_cjk_font() -> bool:
    """Return True if the renderer has CJK glyphs. Without them, all characters render alike."""
    import vl_convert

    template = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="16" height="16">'
        f'<text y="14" font-family="{_CJK_FONTS}, {FONT}">{{}}</text></svg>'
    )
    first, second = (vl_convert.svg_to_png(template.format(character)) for character in "主成")
    return first != second


def _import_renderer() -> ModuleType:
    """Import vl-convert, unless starting its JavaScript engine would abort the process."""
    if sys.platform == "linux":
        import resource

        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if 0 <= limit < MIN_RENDERER_ADDRESS_SPACE:
            raise TooLargeError(
                f"Rendering a chart reserves over 64 GiB of address space, and the limit of this "
                f"process is {limit / 2**30:.3g} GiB.",
                "Raise it with ulimit -v, or save the chart as .html.",
            )
    import vl_convert

    return vl_convert


@functools.cache
def get_vega_bundle() -> str:
    """Return Vega, Vega-Lite and `vegaEmbed` as one script, for a page that works offline."""
    directory = Path(__file__).with_name("vendor")
    license_text = (directory / "LICENSE").read_text("utf-8")
    names = ("vega", "vega-lite", "vega-embed")
    scripts = ((directory / f"{name}.min.js").read_text("utf-8") for name in names)
    return "\n".join([f"/*\n{license_text}*/", *scripts])
