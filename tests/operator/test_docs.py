import ast
import re

from hack.host import ROOT
from quantfleet_api.failures import Cause
from quantfleet_operator.control.metrics_page import MetricsPage
from quantfleet_operator.plan.reasons import Reason

REASON_ARGUMENT = {"Summary": 1, "Trouble": 0}


def first_column(page):
    return set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / page).read_text(), re.MULTILINE))


def words_in(node):
    if isinstance(node, ast.IfExp):
        return words_in(node.body) | words_in(node.orelse)
    is_word = isinstance(node, ast.Constant) and re.fullmatch(r"[A-Z]\w+", str(node.value))
    return {node.value} if is_word else set()


def serving_reasons():
    """Rollouts spell a reason where they use it: in a Summary, a Trouble, or a pair with its message."""
    found = set()
    for path in (ROOT / "operator/quantfleet_operator/plan/rollouts").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if (
                isinstance(node, ast.Call)
                and (at := REASON_ARGUMENT.get(getattr(node.func, "id", ""))) is not None
            ):
                found.update(*map(words_in, node.args[at : at + 1]))
            elif isinstance(node, ast.Tuple) and len(node.elts) == 2 and " " in ast.unparse(node.elts[1]):
                found |= words_in(node.elts[0])
    return found


def test_troubleshooting_has_a_row_for_every_reason_and_for_no_other():
    reasons = {reason.value for reason in (*Cause, *Reason)} | serving_reasons()
    assert first_column("troubleshooting.md") - {"Ready", "Available", "Reconciling", "Stalled"} == reasons


def test_observability_has_a_row_for_every_metric_and_alert():
    names = set(
        re.findall(r"^# TYPE (quantfleet\w+)(?<!_created) ", MetricsPage().render([]).decode(), re.MULTILINE)
    )
    alerts = re.findall(r"alert: (\w+)", (ROOT / "charts/quantfleet/files/alerts.yaml").read_text())
    assert first_column("observability.md") == {*names, *alerts}
