"""The chart's Grafana dashboards."""

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.common import (
    BigValueTextMode,
    DataSourceRef,
    StackingMode,
    VisibilityMode,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
GPU = "worker {{worker}}, GPU {{gpu}}"
JOB = 'namespace="$namespace", training_job="$job"'
FLEET = 'namespace=~"$namespace", training_job=~"$job"'


def of_job(name, by=""):
    """All workers give the same values."""
    return f"max{f' by ({by}) ' if by else ''}(lockstep_{name}{{{JOB}}})"


def lasting(name):
    """The workers' metric, or once they are gone the operator's copy."""
    return f"{of_job(name)} or {of_job(f'job_{name}')}"


def _panel(kind, title, description, unit, queries, *, span, height, instant=False):
    panel = kind.Panel().title(title).description(description).unit(unit).datasource(SOURCE)
    for letter, (legend, expression) in zip("ABCDEF", queries.items(), strict=False):
        query = prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(letter)
        query = query.instant() if instant else query.range()
        panel.with_target(query.format(PromQueryFormat.TABLE) if kind is table else query)
    return panel.span(span).height(height)


def graph(title, description, unit, queries, *, stacked=False):
    panel = _panel(timeseries, title, description, unit, queries, span=8, height=8)
    panel.show_points(VisibilityMode.NEVER).legend(common.VizLegendOptions().show_legend(True))
    if stacked:
        panel.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(40)
    return panel


def stat_panel(title, description, unit, expression, legend=""):
    panel = _panel(
        stat, title, description, unit, {legend: expression}, span=4, height=4, instant=True
    )
    panel.color_scheme(
        dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("text")
    )
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return panel.text_mode(BigValueTextMode.NAME) if legend else panel


def job_table(title, description, expression):
    panel = _panel(
        table, title, description, "none", {"": expression}, span=12, height=8, instant=True
    )
    hidden = {"excludeByName": {"Time": True, "Value": True}}
    link = (
        "/d/lockstep-job?var-datasource=${datasource}"
        "&var-namespace=${__data.fields.namespace}&var-job=${__data.fields.training_job}"
    )
    links = models.DynamicConfigValue(id_val="links", value=[{"title": "Open", "url": link}])
    panel.with_transformation(models.DataTransformerConfig(id_val="organize", options=hidden))
    return panel.override_by_name("training_job", [links]).no_value("None")


def _variable(name, label, selector, *, many):
    query = f"label_values(lockstep_job_state{selector}, {label})"
    variable = dashboard.QueryVariable(name).label(name.title()).datasource(SOURCE).query(query)
    variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    variable.sort(models.VariableSort.ALPHABETICAL_ASC)
    if many:
        everything = models.VariableOption(selected=True, text="All", value="$__all")
        variable.multi(True).include_all(True).all_value(".+").current(everything)
    return variable


def _board(name, panels, *, many):
    board = dashboard.Dashboard(f"Lockstep / {name.title()}").uid(f"lockstep-{name}")
    board.tags(["lockstep"]).time("now-1h", "now").refresh("30s")
    board.tooltip(models.DashboardCursorSync.CROSSHAIR)
    source = dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    board.with_variable(source)
    board.with_variable(_variable("namespace", "namespace", "", many=many))
    board.with_variable(_variable("job", "training_job", '{namespace=~"$namespace"}', many=many))
    for number, panel in enumerate(panels, 1):
        board.with_panel(panel.id(number))
    return board


def _json(board):
    return JSONEncoder(sort_keys=True, indent=1).encode(board.build()) + "\n"


def gpu_memory(which):
    return of_job(f"gpu_memory_{which}_bytes", "worker, gpu")


def job_file():
    recovered = f"{of_job('recovery_seconds_total')} / clamp_min({of_job('recoveries_total')}, 1)"
    panels = [
        stat_panel(
            "State",
            "The job's state and its reason.",
            "none",
            of_job("job_state", "state, reason"),
            "{{state}}: {{reason}}",
        ),
        stat_panel("Step", "Steps finished.", "locale", lasting("step")),
        stat_panel(
            "Progress",
            "The share of the planned steps.",
            "percentunit",
            f"({lasting('step')}) / ({lasting('planned_steps')})",
        ),
        stat_panel(
            "Failures",
            "A fault counts once, however many ranks it hit.",
            "none",
            of_job("job_failures_total"),
        ),
        stat_panel(
            "Recovery time", "The mean time between the steps around a fault.", "s", recovered
        ),
        stat_panel(
            "Steps lost",
            "Finished steps that had to be repeated.",
            "none",
            of_job("job_steps_lost_total"),
        ),
        stat_panel(
            "Survives a node loss",
            "Whether every part of the training state is on two nodes or more.",
            "bool_yes_no",
            of_job("survives_node_loss"),
        ).span(8),
        stat_panel(
            "Warm spares", "Pods that are ready to take a worker's place.", "none", of_job("spares")
        )
        .no_value("None requested")
        .span(8),
        stat_panel(
            "Replica mismatches",
            "How often the ranks' weights differed, and training went back to a checked state.",
            "none",
            of_job("replica_mismatches_total"),
        ).span(8),
        graph(
            "Loss",
            "Of the last step, and of the last evaluation.",
            "none",
            {"training": lasting("train_loss"), "validation": lasting("validation_loss")},
        ),
        graph(
            "Accuracy",
            "Top-1, of the last step and of the last evaluation.",
            "percentunit",
            {
                "training": lasting("train_accuracy_ratio"),
                "validation": lasting("validation_accuracy_ratio"),
            },
        ),
        graph("Learning rate", "Of the last step.", "sci", {"rate": lasting("learning_rate")}),
        graph(
            "Throughput",
            "Samples a second over all ranks, without evaluations.",
            "suffix: samples/s",
            {"samples": lasting("samples_per_second")},
        ),
        graph(
            "Time by phase",
            "The time of one step by phase, on the rank that writes the results.",
            "s",
            {"{{phase}}": of_job("phase_seconds", "phase")},
            stacked=True,
        ),
        graph(
            "Step time by rank",
            "Without the wait for peers, so a straggler stands out.",
            "s",
            {"rank {{rank}}": of_job("rank_step_seconds", "rank")},
        ),
        graph(
            "Goodput",
            "The share of wall time spent on steps that were kept.",
            "percentunit",
            {"goodput": of_job("goodput_ratio")},
        )
        .min(0)
        .max(1),
        graph(
            "Gradient norm",
            "Over all ranks, before clipping.",
            "none",
            {"norm": of_job("gradient_norm")},
        ),
        graph(
            "Checkpoint age",
            "The training time that would be lost if all workers died now.",
            "s",
            {"age": of_job("checkpoint_age_seconds")},
        ),
        graph(
            "Recoveries by way",
            "How many recoveries were in place, by hand-over and from a checkpoint.",
            "none",
            {"{{way}}": of_job("recoveries_by_way_total", "way")},
            stacked=True,
        ),
        graph(
            "Last recovery by phase",
            "Where the time of the most recent recovery went.",
            "s",
            {"{{phase}}": of_job("last_recovery_phase_seconds", "phase")},
            stacked=True,
        ),
        graph(
            "Tokens a second",
            "Tokens that have a loss, over all ranks. For language models.",
            "suffix: tokens/s",
            {"tokens": f'max(lockstep_recipe_metric{{{JOB}, name="tokensPerSecond"}})'},
        ),
        graph(
            "GPU utilisation",
            "The share of the time in which a kernel ran.",
            "percentunit",
            {GPU: of_job("gpu_utilization_ratio", "worker, gpu")},
        )
        .min(0)
        .max(1)
        .span(12),
        graph(
            "GPU memory",
            "The share that is in use, by any process.",
            "percentunit",
            {GPU: f"{gpu_memory('used')} / {gpu_memory('total')}"},
        )
        .min(0)
        .max(1)
        .span(12),
        graph(
            "The job's own metrics",
            "Whatever else its loss or its script reports.",
            "none",
            {"{{name}}": of_job("recipe_metric", "name")},
        ).span(24),
    ]
    # Agents count their own recoveries; a Recreate job's restarts are the operator's.
    restarts = f"{of_job('job_failures_total')} + {of_job('job_disruptions_total')}"
    counts = f"{of_job('recoveries_total')} or ({restarts})"
    recoveries = dashboard.AnnotationQuery().name("Recoveries").datasource(SOURCE).enable(True)
    recoveries.expr(f"delta(({counts})[1m:5s]) > 0").step("30s").icon_color("orange")
    return _json(_board("job", panels, many=False).annotation(recoveries.title_format("Recovery")))


def fleet_file():
    def jobs(selector=""):
        labels = "namespace, training_job, state, reason"
        return f"max by ({labels}) (lockstep_job_state{{{FLEET}{selector}}})"

    def count(state):
        selector = f', state=~"{state}"'
        return f"count({jobs(selector)}) or vector(0)"

    def per_job(series):
        return f"max by (namespace, training_job) ({series})"

    waiting = jobs(', state=~"Pending|Recovering"')
    troubled = jobs(', reason=~"Straggler|StorageError"')
    unmoved = per_job(f"changes(lockstep_job_step{{{FLEET}}}[10m])") + " == 0"
    stalled = jobs(', state="Running"') + f" and on (namespace, training_job) ({unmoved})"
    gpus = per_job(f"lockstep_job_gpus{{{FLEET}}}")
    failures = per_job(f"increase(lockstep_job_failures_total{{{FLEET}}}[1h])")
    calls = "sum by (code) (rate(lockstep_operator_api_calls_total[$__rate_interval]))"
    reconciles = "sum by (le) (rate(lockstep_operator_reconcile_seconds_bucket[$__rate_interval]))"
    panels = [
        stat_panel("Running", "Jobs at work.", "none", count("Running")),
        stat_panel(
            "Waiting", "Jobs that are pending or recovering.", "none", count("Pending|Recovering")
        ),
        stat_panel("Failed", "Failed jobs that have not been deleted.", "none", count("Failed")),
        stat_panel("GPUs held", "By running workers.", "none", f"sum({gpus}) or vector(0)"),
        stat_panel(
            "Failures",
            "Incidents in the last hour.",
            "none",
            f"round(sum({failures})) or vector(0)",
        ),
        stat_panel(
            "Operators leading",
            "Should be 1 for each release.",
            "none",
            "sum(max by (instance) (lockstep_operator_leader)) or vector(0)",
        ),
        graph(
            "Jobs by state",
            "Jobs that exist.",
            "none",
            {"{{state}}": f"count by (state) ({jobs()})"},
            stacked=True,
        ).span(12),
        graph(
            "GPUs by namespace",
            "Held by running workers.",
            "none",
            {"{{namespace}}": f"sum by (namespace) ({gpus})"},
            stacked=True,
        ).span(12),
        job_table(
            "Stuck jobs",
            "Waiting, in trouble, or with no step in ten minutes.",
            f"{waiting} or {troubled} or ({stalled})",
        ),
        job_table("All jobs", "Each links to its own dashboard.", jobs()),
        graph(
            "Nodes by faults",
            "Jobs that have left each node in the last hour, and the cluster's own reports.",
            "none",
            {"{{faulty_node}}: {{reason}}": "max by (faulty_node, reason) (lockstep_node_faults)"},
            stacked=True,
        ).span(24),
        graph(
            "Reconcile time",
            "The operator's 99th percentile for one job.",
            "s",
            {"p99": f"histogram_quantile(0.99, {reconciles})"},
        ),
        graph(
            "Operator backlog",
            "Jobs that wait their turn, and reconciles that failed in 5 minutes.",
            "none",
            {
                "queue": "max(lockstep_operator_queue_depth)",
                "errors": "sum(increase(lockstep_operator_reconcile_errors_total[5m]))",
            },
        ),
        graph(
            "API calls",
            "By status code; 0 is no answer.",
            "reqps",
            {"{{code}}": calls},
        ),
    ]
    return _json(_board("fleet", panels, many=True))
