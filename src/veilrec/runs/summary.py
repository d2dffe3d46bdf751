"""A result in a few lines of text."""

from typing import Any

from rich.filesize import decimal

from veilrec.privacy.guarantee import sentence

_COLUMNS = {"ndcg@10": "NDCG@10", "recall@10": "recall@10", "coverage@10": "coverage"}


def held_back(result: dict[str, Any]) -> str | None:
    """Why the gate held the trained model back, if it did."""
    checks = result.get("choices", {}).get("gate", {}).get("checks", [])
    return "; ".join(check["sentence"] for check in checks if check["status"] != "met") or None


def summary(result: dict[str, Any]) -> str:
    settings, metrics, cost = result["settings"], result["metrics"], result["cost"]
    lines = []
    name = f"{settings['model']} ({settings['trainer']})"
    if reason := held_back(result):
        name = "private popularity"
        lines.append(f"HELD BACK: {reason}. The run stores private item counts in place of the model.")
    elif gate := result.get("choices", {}).get("gate"):
        lines.append(f"Gate passed: {'; '.join(check['sentence'] for check in gate['checks'])}.")
    if "ndcg@10" in metrics:
        rows = {name: metrics, "popularity": metrics["popularity"]}
        width = max(map(len, rows))
        lines.append(" " * width + "".join(f"{title:>11}" for title in _COLUMNS.values()))
        for name, row in rows.items():
            lines.append(f"{name:<{width}}" + "".join(f"{row[key]:>11.4f}" for key in _COLUMNS))
        lines.append("These figures are exact, from test data, and outside the guarantee.")
    lines.append(f"Privacy: {sentence(result['privacy'])}")
    lines.append(
        f"Cost: {cost['rounds']} rounds, {cost['clients']:,} clients, "
        f"{decimal(cost['bytes_up_per_client'])} up "
        f"and {decimal(cost['bytes_down_per_client'])} down per client, {cost['seconds']:.1f} s"
    )
    defence = result["defence"]
    if defence["rejected_reports"] or defence["suspect_items"] or defence["rolled_back_rounds"]:
        lines.append(
            f"Defence: reports rejected {defence['rejected_reports']:,}, "
            f"rounds rolled back {len(defence['rolled_back_rounds'])}, "
            f"suspect items {', '.join(defence['suspect_items'][:10]) or 'none'}"
        )
    return "\n".join([*lines, *(f"Note: {note}" for note in result["notes"])])
