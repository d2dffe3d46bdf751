"""A result in a few lines of text."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from rich.filesize import decimal

from veilrec.privacy.guarantee import sentence
from veilrec.screen import decimals, metric_name, table

_COLUMNS = {"ndcg@10": "NDCG@10", "recall@10": "recall@10", "coverage@10": "coverage"}
# With fewer, the standard error is itself a guess.
_ENOUGH_USERS = 30


def held_back(result: Mapping[str, Any]) -> str | None:
    """Why the gate held the trained model back, if it did."""
    if "held_back" in result:
        return result["held_back"]
    checks = result.get("choices", {}).get("gate", {}).get("checks", [])
    return "; ".join(check["sentence"] for check in checks if check["status"] != "met") or None


def summary(result: Mapping[str, Any]) -> str:
    privacy, lines = f"Privacy: {sentence(result['privacy'])}", _gate(result)
    if "model" in result:
        return "\n".join([*lines, f"Exported model: {result['model']['kind']}", privacy])
    cost = result["cost"]
    if result["metrics"] or "attack" in result:
        lines += [*_accuracy(result), "These figures are exact, from users' data, and outside the guarantee."]
    if unnamed := result.get("data", {}).get("unnamed_items"):
        lines.append(
            f"Items too rare to name privately, and so never recommended: {unnamed:,} (an exact count). "
            "--items or --public-catalogue keeps them."
        )
    lines.append(privacy)
    if visits := result.get("settings", {}).get("visits"):
        lines.append(visits_line(visits))
    if "asked" in cost:
        lines.append(f"Turnout: {cost['reports']:,} reports counted, of {cost['asked']:,} asked for")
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


def visits_line(visits: int) -> str:
    rounds = "one round" if visits == 1 else f"{visits} rounds"
    return (
        f"Each device reports in at most {rounds}, and pays for no other. Epsilon is the largest of any user."
    )


def _gate(result: Mapping[str, Any]) -> list[str]:
    if reason := held_back(result):
        return [f"HELD BACK: {reason}. The run stores private item counts in place of the model."]
    if not (gate := result.get("choices", {}).get("gate")):
        return []
    return [f"Gate passed: {'; '.join(check['sentence'] for check in gate['checks'])}."]


def _accuracy(result: Mapping[str, Any]) -> list[str]:
    settings, metrics = result["settings"], result["metrics"]
    model = "private popularity" if held_back(result) else f"{settings['model']} ({settings['trainer']})"
    rows, columns = {model: metrics}, _COLUMNS
    if attack := result.get("attack"):
        rows, columns = attack["runs"], _COLUMNS | {"er@10": "ER@10"}
    rows = rows | ({"popularity": metrics["popularity"]} if metrics else {})
    width, spec = max(map(len, rows)), decimals(*(row.get("ndcg@10") for row in rows.values()), least=4)
    lines = [" " * width + "".join(f"{title:>11}" for title in columns.values())]
    for name, row in rows.items():
        cells = ("" if row.get(key) is None else f"{row[key]:{spec}}" for key in columns)
        lines.append(f"{name:<{width}}" + "".join(f"{cell:>11}" for cell in cells))
    if "test_rows" in metrics:
        users, error = metrics["test_users"], 1.96 * metrics["ndcg@10_error"]
        doubt = f"is uncertain by {error:{spec}} (95%)" if users >= _ENOUGH_USERS else "says little"
        lines.append(f"NDCG@10 rests on {metrics['test_rows']:,} test rows of {users:,} users, and {doubt}.")
    if not attack:
        return lines + further_measures(rows)
    target = ", ".join(map(repr, attack["targets"]))
    return [*lines, f"ER@10 is the share of honest users whose top 10 has the target, item {target}."]


def further_measures(rows: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Tables for --cutoff and --negatives, from each method's metrics."""
    first, lines = next(iter(rows.values())), []
    cutoffs = sorted(int(key.partition("@")[2]) for key in first if key.startswith("recall@"))

    def tabled(prefix: str, names: list[str]) -> list[str]:
        cells = [["", "Cut-off", *map(metric_name, names)]]
        spec = decimals(*(own[f"{prefix}ndcg@10"] for own in rows.values()), least=4)
        for cutoff, (method, own) in product(cutoffs, rows.items()):
            cells.append(
                [method, str(cutoff), *(f"{own[f'{prefix}{name}@{cutoff}']:{spec}}" for name in names)]
            )
        return table(cells)

    if len(cutoffs) > 1:
        lines += [
            "Over the whole catalogue:",
            *tabled("", ["ndcg", "recall", "precision", "hit_rate", "mrr"]),
        ]
    if negatives := first.get("sampled_negatives"):
        warning = f"Among {negatives:,} SAMPLED negatives, which flatters every model and can reorder them:"
        lines += [warning, *tabled("sampled_", ["ndcg", "hit_rate", "mrr"])]
    return lines
