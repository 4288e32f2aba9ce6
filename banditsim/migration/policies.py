"""Policy files of versions 1 and 2. Only the body of a linear policy differs, which a boosted one also holds."""

from typing import Any


def upgrade_policy(stored: dict[str, Any]) -> dict[str, Any]:
    """A file's contents in the present version. A damaged one is left as it is, for the reader to refuse."""
    body = stored.get("body")
    if stored.get("version") not in (1, 2) or not isinstance(body, dict):
        return stored
    if stored.get("kind") == "linear":
        return stored | {"body": _upgrade_linear(body)}
    if stored.get("kind") == "boosted" and isinstance(body.get("linear"), dict):
        return stored | {"body": body | {"linear": _upgrade_linear(body["linear"])}}
    return stored


def _upgrade_linear(body: dict[str, Any]) -> dict[str, Any]:
    """Every category had a column, and there were fewer than 2,000 of those."""
    upgraded = {"has_missing" if name == "gappy" else name: value for name, value in body.items()}
    features = len(body["anchor"]) if isinstance(body.get("anchor"), list) else 0
    return upgraded | {"columns": [2_000] * features, "effects": {"keys": [], "values": []}}
