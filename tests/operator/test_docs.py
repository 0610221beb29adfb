import ast
import re

from hack.host import ROOT
from quantfleet_api.failures import Cause
from quantfleet_operator.control.metrics_page import MetricsPage
from quantfleet_operator.plan.reasons import Event, Reason

REASON_ARGUMENT = {"Notice": 0, "Standing": 2, "Summary": 1, "Trouble": 0, "stalled": 0}


def first_column(page):
    return set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / page).read_text(), re.MULTILINE))


def test_troubleshooting_has_a_row_for_every_reason_and_for_no_other():
    reasons = {reason.value for reason in (*Cause, *Reason, *Event)}
    assert first_column("troubleshooting.md") == reasons


def test_no_other_page_keeps_a_table_of_the_operators_reasons():
    pages = {path.name for path in (ROOT / "docs").glob("*.md")} - {"troubleshooting.md"}
    assert {page: rows for page in pages if (rows := first_column(page) & {*Reason, *Event})} == {}


def test_the_operator_spells_no_reason_where_it_gives_one():
    spelled = [
        f"{path.name}:{call.lineno}"
        for path in (ROOT / "operator").rglob("*.py")
        for call in ast.walk(ast.parse(path.read_text()))
        if isinstance(call, ast.Call)
        and (at := REASON_ARGUMENT.get(getattr(call.func, "id", ""))) is not None
        if any(isinstance(argument, ast.Constant) for argument in call.args[at : at + 1])
    ]
    assert spelled == []


def test_observability_has_a_row_for_every_metric_and_alert():
    names = set(
        re.findall(r"^# TYPE (quantfleet\w+)(?<!_created) ", MetricsPage().render([]).decode(), re.MULTILINE)
    )
    alerts = re.findall(r"alert: (\w+)", (ROOT / "charts/quantfleet/files/alerts.yaml").read_text())
    rows = {row for row in first_column("observability.md") if row.lower().startswith("quantfleet")}
    assert rows == {*names, *alerts}
