"""A plan as plain numbers, so that a checkpoint which holds it loads without batchfit."""

from collections.abc import Mapping
from typing import Any

from batchfit._core import stored
from batchfit._plan.plan import Plan, WarmUp

_FIELDS = ("batch_size", "effective_batch_size", "accumulation_steps", "base_batch_size", "lr_factor")


def fields_of(plan: Plan) -> dict[str, Any]:
    return {name: getattr(plan, name) for name in _FIELDS} | {"warmup_steps": plan.warm_up.updates}


def plan_in(record: Mapping[str, Any]) -> Plan:
    """Call it inside `stored.reading`."""
    stored.require_counts(record, "batch_size", "effective_batch_size", "accumulation_steps")
    stored.require_counts(record, "warmup_steps", least=0)
    stored.require_counts({"base_batch_size": record["base_batch_size"]}, "base_batch_size", may_be_none=True)
    stored.require_factor(record, "lr_factor")
    if record["effective_batch_size"] % (record["batch_size"] * record["accumulation_steps"]):
        raise ValueError("its sizes do not multiply to its effective batch")
    return Plan(**{name: record[name] for name in _FIELDS}, warm_up=WarmUp(record["warmup_steps"], record["lr_factor"]))
