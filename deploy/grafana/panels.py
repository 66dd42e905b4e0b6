"""The two kinds of panel, and the frame that the dashboards share."""

from collections.abc import Mapping, Sequence
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as parts

Panel = stat.Panel | timeseries.Panel

_SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")
_COLUMNS = 24


def figure(title: str, about: str, unit: str, query: str) -> Panel:
    """One number, with its history behind it."""
    blue = dashboard.FieldColor().mode(parts.FieldColorModeId.FIXED).fixed_color("blue")
    panel = stat.Panel().height(4).color_scheme(blue).graph_mode(kinds.BigValueGraphMode.AREA)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return _fill(panel, title, about, unit, {title: query})


def chart(
    title: str, about: str, unit: str, queries: Mapping[str, str], stacked: bool = False
) -> Panel:
    """`queries` are by their legends."""
    legend = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
    tooltip = common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI)
    panel = timeseries.Panel().height(8).min(0).fill_opacity(40 if stacked else 8)
    panel.legend(legend.display_mode(kinds.LegendDisplayMode.LIST))
    panel.tooltip(tooltip.sort(kinds.SortOrder.DESCENDING))
    if stacked:
        panel.stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL))
    return _fill(panel, title, about, unit, queries)


def board(uid: str, title: str, rows: Sequence[Sequence[Panel]], models: bool = True) -> Any:
    """The panels of a row share its width."""
    siblings = dashboard.DashboardLink("Radixmesh").type(parts.DashboardLinkType.DASHBOARDS)
    siblings.build().placement = None  # The library's default hides the links in a menu.
    made = (
        dashboard.Dashboard(f"Radixmesh: {title}")
        .uid(f"radixmesh-{uid}")
        .tags(["radixmesh"])
        .link(siblings.tags(["radixmesh"]).keep_time(True))
        .time("now-15m", "now")
        .refresh("10s")
        .tooltip(parts.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Source").type("prometheus")
        )
    )
    if models:
        made.with_variable(
            dashboard.QueryVariable("model")
            .label("Model")
            .datasource(_SOURCE)
            .query("label_values(sglang:num_requests_total, model_name)")
            .refresh(parts.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .include_all(True)
            .all_value(".*")
            .current(parts.VariableOption(selected=True, text="All", value="$__all"))
        )
    sized = [panel.span(_COLUMNS // len(row)) for row in rows for panel in row]
    for number, panel in enumerate(sized, 1):
        made.with_panel(panel.id(number))
    return made.build()


def _fill(panel: Panel, title: str, about: str, unit: str, queries: Mapping[str, str]) -> Panel:
    for letter, (legend, query) in zip("ABCDEFGH", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend))
    return panel.title(title).description(about).unit(unit).datasource(_SOURCE)
