"""Whether a Prometheus of the Prometheus Operator selects the chart's monitors and alerts."""

from lockstep_api.spec import Spec
from lockstep_cli.checks.findings import OURS, Finding, Findings, get, items, name_of
from lockstep_client.cluster import Cluster, Object

_API = "/apis/monitoring.coreos.com/v1"
_KINDS = {
    "podmonitors": "podMonitor",
    "servicemonitors": "serviceMonitor",
    "prometheusrules": "rule",
}
_EXPRESSIONS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}


def check(cluster: Cluster, spec: Spec | None) -> Findings:
    if get(cluster, _API) is None or not (servers := items(cluster, f"{_API}/prometheuses")):
        cure = "have a plain Prometheus scrape the pods by their prometheus.io annotations"
        yield Finding("warning", "no Prometheus of the Prometheus Operator runs here", cure)
        return
    for plural, prefix in _KINDS.items():
        if not (ours := items(cluster, f"{_API}/{plural}", OURS)):
            cure = "upgrade the chart with monitoring.prometheusOperator=true"
            is_optional = plural == "prometheusrules"
            yield Finding(
                "warning" if is_optional else "problem", f"Lockstep has no {plural}", cure
            )
            continue
        what = f"{ours[0].get('kind', plural)} {name_of(ours[0])}"
        cures = [_obstacle(cluster, server, ours[0], plural, prefix) for server in servers]
        if None in cures:
            yield Finding("ok", f"Prometheus {name_of(servers[cures.index(None)])} selects {what}")
        else:
            yield Finding("problem", f"no Prometheus selects {what}", cures[0] or "")


def _obstacle(
    cluster: Cluster, server: Object, item: Object, plural: str, prefix: str
) -> str | None:
    """An absent selector matches no object, and an absent one for namespaces only its own."""
    namespace, who = item["metadata"]["namespace"], f"Prometheus {name_of(server)}"
    labels, spaces = (server["spec"].get(f"{prefix}{s}Selector") for s in ("", "Namespace"))
    if labels is None:
        return f"give {who} a {prefix}Selector"
    if spaces is None:
        is_seen = namespace == server["metadata"]["namespace"]
    else:
        is_seen = namespace in map(name_of, items(cluster, "/api/v1/namespaces", _text(spaces)))
    if not is_seen:
        return f"let the {prefix}NamespaceSelector of {who} match namespace {namespace}"
    selected = items(cluster, f"{_API}/namespaces/{namespace}/{plural}", _text(labels))
    if name_of(item) not in map(name_of, selected):
        return f"set the chart's monitoring.labels to match {_text(labels)}"
    return None


def _text(selector: Object) -> str:
    """So that the API server does the matching."""
    terms = [f"{key}={value}" for key, value in (selector.get("matchLabels") or {}).items()]
    for one in selector.get("matchExpressions") or ():
        values = ",".join(one.get("values") or ())
        terms.append(_EXPRESSIONS[one["operator"]].format(one["key"], values))
    return ",".join(terms)
