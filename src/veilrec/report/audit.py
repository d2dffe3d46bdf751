"""An audit in plain words, and its page, which doubles as the model card."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rich.filesize import decimal

from veilrec.evaluation.figures import Figure, with_intervals
from veilrec.privacy.guarantee import sentence
from veilrec.report.page import interval, number, render
from veilrec.screen import decimals, metric_name, visible
from veilrec.training.summary import held_back

Tone = Literal["good", "bad", "neutral"]


@dataclass(frozen=True)
class Verdict:
    headline: str
    tone: Tone
    findings: dict[str, str]

    def __str__(self) -> str:
        lines = (f"  {topic}: {text}" for topic, text in self.findings.items())
        return visible("\n".join([self.headline, *lines]))


def verdict(result: Mapping[str, Any], audit: Mapping[str, Any]) -> Verdict:
    """It passes judgement only against limits that the operator set."""
    shown, checks = with_intervals(audit, audit["intervals"]), audit["limits"]["checks"]
    ndcg = f"ndcg@{audit['top']}"
    own, popular = shown["accuracy"][ndcg], shown["popularity_baseline"][ndcg]
    findings = {
        "Limits": " ".join(f"{check['sentence']}." for check in checks),
        "Accuracy": _accuracy(audit, own, popular, ndcg),
        "Fairness": _fairness(audit, shown["fairness"], ndcg),
        "Health": _health(shown["health"], audit["alpha"]),
        "Variety": _variety(audit),
        "Privacy": _privacy(audit),
    }
    tone: Tone = "bad"
    if reason := held_back(result):
        headline = "The trained model was held back. These figures are for the popularity list in its place."
        findings = {"Gate": f"{reason}."} | findings
    elif not checks:
        relation = _relation(audit)
        measured = f"The model {relation} a popularity list. " if relation else ""
        headline, tone = f"{measured}No limit on risk or fairness was set.", "neutral"
    elif audit["limits"]["passed"]:
        headline, tone = "The model is within the limits that were set.", "good"
    elif any(check["status"] == "broken" for check in checks):
        headline = "The model breaks a limit."
    else:
        headline = "The audit cannot show that the model is within its limits."
    return Verdict(headline, tone, {topic: text for topic, text in findings.items() if text})


def _stated(figure: Figure | float | None) -> str:
    return f"{number(figure)} ({interval(figure)})" if isinstance(figure, Figure) else number(figure)


def _relation(audit: Mapping[str, Any]) -> str | None:
    """Only a difference beyond chance, on rows that the model has not seen, shows that it is better."""
    if not audit.get("personal", True):
        return "gives everyone the same ranking, so it is"
    if not (gain := audit.get("beyond_chance", {}).get("gain")):
        return None
    if gain[1] < 0:
        return "does worse than"
    if gain[0] <= 0:
        return "does not clearly differ from"
    if audit["scored"] == "history":
        return "scores higher, on items that it may have been trained on, than"
    return "does better than"


def _accuracy(
    audit: Mapping[str, Any], own: Figure | float | None, popular: Figure | float | None, ndcg: str
) -> str:
    if own is None or popular is None:
        return "Too few users have held-out items to tell."
    stated = f"{metric_name(ndcg)} is {_stated(own)}, against {_stated(popular)} for the most popular items."
    gain = audit.get("beyond_chance", {}).get("gain")
    if not gain or not audit["personal"]:
        return stated
    spec = "+" + decimals(audit["accuracy"][ndcg], *gain)
    return f"{stated} Allowing for chance, the difference is {gain[0]:{spec}} to {gain[1]:{spec}}."


def _fairness(audit: Mapping[str, Any], shown: Mapping[str, Any], ndcg: str) -> str:
    fairness, gap, matched = audit["fairness"], shown["recgap"][ndcg], shown.get("matched_recgap")
    if not fairness["attribute"]:
        return "Not measured. Name a user attribute with --users and --group."
    small = len(fairness["too_small"])
    caveat = f" {small} {'group is' if small == 1 else 'groups are'} too small to tell." if small else ""
    if gap is None:
        return f"Fewer than two groups can be compared.{caveat}"
    alike = "" if matched is None else f", and {_stated(matched)} among users of like activity"
    stated = f"RecGap is {_stated(gap)}{alike}.{caveat}"
    if not (pair := audit.get("beyond_chance", {}).get("gap")):
        return f"No group is clearly served worse than another. {stated}"
    low, high = (number(fairness["groups"][name][ndcg]) for name in pair)
    return (
        f"Users with {fairness['attribute']} {pair[0]} are served worse than those with {pair[1]}: "
        f"{metric_name(ndcg)} is {low}, against {high}. {stated}"
    )


def _health(health: dict[str, Any], alpha: float) -> str:
    if health["unknown"] is None:
        return "Not measured. Give item risk scores with --risk."
    if (cvar := health["cvar"][str(alpha)]) is None:
        return "There are too few users to tell."
    return (
        f"The {100 * (1 - alpha):g}% of users most exposed get lists with a mean risk, or CVaR, of "
        f"{_stated(cvar)}, against {number(health['mean'])} for the average user. "
        f"{number(health['unknown']['list_share'], '.0%')} of recommendations have no score; "
        f"{health['unknown']['rule']}."
    )


def _variety(audit: Mapping[str, Any]) -> str:
    catalogue, delta = audit["catalogue"], audit["popularity"]["deltas"]["mean"]
    bound = "At least " if audit["intervals"] else ""
    coverage = number(catalogue["coverage"], ".1%")
    text = f"{bound}{coverage} of the {catalogue['items']:,} items are on some list."
    if delta is None:
        return text
    side = "more" if delta >= 0 else "less"
    return f"{text} The typical list is {abs(delta):.0f}% {side} popular than its user's history."


def _privacy(audit: Mapping[str, Any]) -> str:
    total = f"For everything released from this run, {sentence(audit['privacy'])}."
    if not audit["spent"]:
        return f"{total} This audit's own figures are exact, and outside that guarantee."
    own = audit["spent"]["epsilon"]
    return f"{total} That includes this audit, at epsilon {own:g}. Ranges are 95% intervals."


def audit_page(result: Mapping[str, Any], audit: Mapping[str, Any]) -> str:
    """From the contents of `result.json` and `audit.json`.

    Of the result's exact figures it shows only an attack's, so that a private audit's page can be published.
    """
    return render(
        "audit.html.j2",
        result=result,
        audit=with_intervals(audit, audit["intervals"]),
        plain=audit,
        verdict=verdict(result, audit),
        size=decimal,
    )
