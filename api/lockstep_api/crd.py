"""Generates the CustomResourceDefinition from the models."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from lockstep_api import GROUP, KIND, PLURAL, VERSION
from lockstep_api.base import Record
from lockstep_api.job import MAX_NAME_LENGTH
from lockstep_api.spec import Spec
from lockstep_api.status import Status

Schema = dict[str, Any]
_FREE_FORM = "x-kubernetes-preserve-unknown-fields"
_RULES = "x-kubernetes-validations"

_COLUMNS = [
    ("State", "string", ".status.state"),
    ("Workers", "integer", ".status.workers"),
    ("Step", "integer", ".status.progress.step"),
    ("Loss", "number", ".status.progress.loss"),
    ("Accuracy", "number", ".status.progress.accuracy"),
    ("ETA", "integer", ".status.progress.etaSeconds"),
    ("Reason", "string", ".status.reason"),
    ("Age", "date", ".metadata.creationTimestamp"),
]


class _WithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        if rules := getattr(schema["cls"], "rules", ()):
            result[_RULES] = [{"rule": rule.cel, "message": rule.message} for rule in rules]
        return result

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value


def _structural(schema: Schema, definitions: Schema) -> Schema:
    """Kubernetes takes only a subset of JSON Schema: no references, unions or nulls."""
    schema = dict(schema)
    if options := [o for o in schema.pop("anyOf", []) if o != {"type": "null"}]:
        schema = {**(options[0] if len(options) == 1 else {_FREE_FORM: True}), **schema}
    if reference := schema.pop("$ref", None):
        if schema.get(_FREE_FORM):
            return {"type": "object", **schema}
        schema = {**definitions[reference.rpartition("/")[2]], **schema}
    schema.pop("title", None)
    if schema.get("default") in (None, [], {}):
        schema.pop("default", None)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    for bound in ("Minimum", "Maximum"):
        if (limit := schema.get(f"exclusive{bound}")) is not None:
            schema |= {bound.lower(): limit, f"exclusive{bound}": True}
    values = schema.pop("additionalProperties", False)
    if values is True:
        schema[_FREE_FORM] = True
    elif values:
        schema["additionalProperties"] = _structural(values, definitions)
    if "items" in schema:
        schema["items"] = _structural(schema["items"], definitions)
    if "properties" in schema:
        schema["properties"] = {
            name: _structural(field, definitions) for name, field in schema["properties"].items()
        }
    return schema


def schema_of(model: type[Record], description: str) -> Schema:
    schema = model.model_json_schema(schema_generator=_WithRules)
    definitions = schema.pop("$defs")
    return _structural(schema, definitions) | {"description": description}


def definition() -> Schema:
    root = {
        "description": "A PyTorch data-parallel training job.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "spec": schema_of(Spec, "What to run."),
            "status": schema_of(Status, "How it is going, or why it is not."),
        },
        _RULES: [
            {
                "rule": f"size(self.metadata.name) <= {MAX_NAME_LENGTH}",
                "message": f"metadata.name may have at most {MAX_NAME_LENGTH} characters",
            }
        ],
    }
    columns = [{"name": name, "type": kind, "jsonPath": path} for name, kind, path in _COLUMNS]
    why = {"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1}
    scale = {"specReplicasPath": ".spec.workers", "statusReplicasPath": ".status.workers"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Uninstalling the chart must not delete every job.
        "metadata": {
            "name": f"{PLURAL}.{GROUP}",
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": KIND,
                "plural": PLURAL,
                "singular": KIND.lower(),
                "shortNames": ["tj"],
            },
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}, "scale": scale},
                    "additionalPrinterColumns": [*columns, why],
                    "schema": {"openAPIV3Schema": root},
                }
            ],
        },
    }
