"""The settings and features that earlier versions stored, and the defaults that have moved since."""

from typing import Any

from banditsim import limits

Settings = dict[str, Any]

# By what they are options of.
_DEFAULTS_OF_VERSION_2: Settings = {"agent": {"half_life": None}}
_DEFAULTS_OF_VERSION_1: Settings = {
    "agent": {"half_life": None, "epsilon": {"start": 5.0, "power": 0.5}},
    "clipping": {"floor": 1.0, "budget": 0.04},
    "baseline": {"share": 0.1},
}
_EPSILON_IN_WORDS = "5 / step^0.5"
_ADDED_OPTIONS: Settings = {"winner": {"horizon": None, "best": True}, "baseline": {"horizon": None}}


def earlier_defaults(header: Settings, design: Settings) -> Settings:
    """Those that the experiment ran with, so that the call which began it can also go on with it."""
    is_first = header["version"] == 1 or header.get("settings", {}).get("began_in_version_1")
    options = design["agent_options"]
    if options.get("epsilon") == _EPSILON_IN_WORDS:
        options = options | {"epsilon": _DEFAULTS_OF_VERSION_1["agent"]["epsilon"]}
    used = {"agent": options, "clipping": options["clipping"], "baseline": design["rules"].get("baseline", {})}
    return {
        owner: {name: value for name, value in defaults.items() if (name, value) in used[owner].items()}
        for owner, defaults in (_DEFAULTS_OF_VERSION_1 if is_first else _DEFAULTS_OF_VERSION_2).items()
    }


def with_added_options(settings: Settings) -> Settings:
    """Each monitor gets the options that came later, at the values with which it does as it did."""
    return settings | {rule: added | settings[rule] for rule, added in _ADDED_OPTIONS.items() if rule in settings}


def upgraded_settings(header: Settings, wanted: Settings) -> Settings:
    """A simulation's settings, to compare with the `wanted` ones. What cannot be compared is taken on trust.

    Version 1 did not record a `Drift` monitor, and version 2 knew a warm start by the arrays of its own model.
    """
    stored = with_added_options(header["settings"])
    stored.pop("began_in_version_1", None)
    if header["version"] == 1 and "drift" in wanted:
        stored["drift"] = wanted["drift"]
    if "warm_start" in stored and "warm_start" in wanted:
        stored["warm_start"] = wanted["warm_start"]
    return stored


def upgraded_schema(old: Settings, subject: str) -> tuple[Settings, dict[str, list[str]]]:
    """A schema listed every category. Now it lists those with a model column, and code books have all."""
    categories = {name: kinds for name, kinds in old["features"] if kinds is not None}
    levels = {
        name: old["levels"].get(name, max(len(kinds), limits.MODELLED_CATEGORIES)) for name, kinds in categories.items()
    }
    modelled = [[name, kinds and kinds[: levels[name]]] for name, kinds in old["features"]]
    schema = {"modelled": modelled, "has_missing": old["gappy"], "levels": levels, "closed": old["closed"]}
    return schema, {f"{subject}:{name}": kinds for name, kinds in categories.items()}
