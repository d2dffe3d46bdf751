"""Train the agents over lambda, and measure what each trades for what."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from veilrec.data.attributes import read_risk
from veilrec.data.load import load
from veilrec.evaluation.figures import unbeaten
from veilrec.evaluation.health import cvar, value_at_risk
from veilrec.privacy.guarantee import OUTSIDE
from veilrec.privacy.ledger import Ledger, json_number
from veilrec.privacy.private_sum import Collector, PrivateSum
from veilrec.privacy.users import Users
from veilrec.progress import Progress
from veilrec.simulations.health.agents import Agent, Kind, Schedule, central_gradients, train
from veilrec.simulations.health.environment import STEPS, Environment
from veilrec.simulations.health.options import FederationOptions, FrontierOptions
from veilrec.simulations.health.policy import Policy
from veilrec.simulations.health.private import private_gradients
from veilrec.simulations.options import Settings
from veilrec.simulations.simulation import Simulation
from veilrec.training.job import budget_for

CENTRAL = Schedule(updates=320, rate=0.03, temperature=0.1)
PRIVATE = Schedule(updates=32, rate=0.12, temperature=0.05)
# The agents share one budget, so a private frontier has fewer.
_AVERAGE_LAMBDAS = {CENTRAL: (0.5, 1.0, 1.4, 1.7, 2.0, 2.3, 2.6), PRIVATE: (0.7, 1.4)}
_CVAR_LAMBDAS = {CENTRAL: (0.2, 0.5, 0.8, 1.0, 1.2, 1.4, 1.7), PRIVATE: (0.5, 2.0)}
_TEST_EPISODES = 12_000


def trace(data: Any, options: FrontierOptions, progress: Progress) -> dict[str, Any]:
    started = time.perf_counter()
    dataset = load(data, options)
    risk = read_risk(options.risk, dataset.catalogue, options)
    environment = Environment.of(dataset.catalogue, risk, options.genres, options.per_genre)
    progress.say(f"Read {dataset.description}")
    favourites = environment.favourites(dataset.matrix)
    usual = CENTRAL if options.epsilon is None else PRIVATE
    schedule = replace(usual, updates=options.updates or usual.updates)
    lambdas: dict[Kind, Sequence[float]] = {
        "reward": (0.0,),
        "average": options.average_lambda or _AVERAGE_LAMBDAS[usual],
        "cvar": options.cvar_lambda or _CVAR_LAMBDAS[usual],
    }
    agents = [Agent(kind, weight, options.alpha) for kind in lambdas for weight in sorted(set(lambdas[kind]))]
    rng, testing = np.random.default_rng(options.seed).spawn(2)
    if options.epsilon is None:
        policies = train(environment, agents, central_gradients(favourites, rng), schedule, rng, progress)
        privacy = None
    else:
        settings = Settings(**options.model_dump(include={*FederationOptions.model_fields, "seed"}))
        ledger = Ledger(budget_for(settings, len(dataset.users)))
        simulation = Simulation(Users.from_dataset(dataset), settings, ledger.budget)

        def work(collector: Collector) -> list[Policy]:
            sums = PrivateSum(collector, simulation.protocol, ledger)
            gradients = private_gradients(sums, schedule.updates)
            return train(environment, agents, gradients, schedule, rng, progress)

        policies, privacy = simulation.run(work), simulation.guarantee(ledger)
    tested = np.resize(testing.permutation(favourites), _TEST_EPISODES)
    draws = testing.random((_TEST_EPISODES, STEPS))
    points = [_measure(*trained, tested, draws) for trained in zip(agents, policies, strict=True)]
    return {
        "settings": options.model_dump(exclude={"workers"})
        | {"updates": schedule.updates, "epsilon": options.epsilon and json_number(options.epsilon)},
        "data": dataset.description.to_dict() | {"synthetic": dataset.synthetic},
        "environment": _describe(environment, risk, favourites),
        "agents": points,
        "at_equal_reward": at_equal_reward(points),
        "privacy": privacy,
        "evaluation": OUTSIDE,
        "seconds": round(time.perf_counter() - started, 2),
    }


def _measure(agent: Agent, policy: Policy, favourites: np.ndarray, draws: np.ndarray) -> dict[str, Any]:
    episodes = policy.play(favourites, draws)

    def figures(chosen: np.ndarray | slice) -> dict[str, float]:
        risk = episodes.risk[chosen]
        return {
            "reward": float(episodes.reward[chosen].mean()),
            "mean_risk": float(risk.mean()),
            "var": value_at_risk(risk, agent.alpha),
            "cvar": cvar(risk, agent.alpha),
        }

    types = enumerate(policy.environment.genres)
    by_type = {genre: figures(favourites == place) for place, genre in types if place in favourites}
    return {"agent": agent.kind, "lambda": agent.weight, **figures(slice(None)), "by_type": by_type}


def _describe(environment: Environment, risk: np.ndarray, favourites: np.ndarray) -> dict[str, Any]:
    return {
        "steps": STEPS,
        "items": len(environment.pool),
        "unknown_risk": {
            "rule": "an item with no risk score is never shown",
            "items": int(np.isnan(risk).sum()),
        },
        "types": {
            genre: {
                "users": int((favourites == place).sum()),
                "item_risk": float(environment.risk[environment.ratings[place] > 0].mean()),
            }
            for place, genre in enumerate(environment.genres)
        },
        "users_of_no_type": int((favourites < 0).sum()),
    }


Point = dict[str, Any]
_LEVELS = 21


def efficient(points: Sequence[Point], kind: str) -> np.ndarray:
    """Rows of (reward, CVaR), both rising: those of an agent's points that none of its others beats."""
    merits = ((point["reward"], -point["cvar"]) for point in points if point["agent"] == kind)
    return np.array([(reward, -safety) for reward, safety in unbeaten(merits)])


def at_equal_reward(points: Sequence[Point]) -> dict[str, Any] | None:
    """Each frontier's CVaR, interpolated over the rewards that both reach, or None if there are none."""
    fronts = {kind: efficient(points, kind) for kind in ("average", "cvar")}
    low, high = max(front[0, 0] for front in fronts.values()), min(front[-1, 0] for front in fronts.values())
    if low >= high:
        return None
    rewards = np.linspace(low, high, _LEVELS)
    average, tail = (np.interp(rewards, *front.T) for front in fronts.values())
    if not average.all():
        return None
    return {
        "rewards": rewards.tolist(),
        "cvar": {"average": average.tolist(), "cvar": tail.tolist()},
        "mean_reduction": float(np.mean(1 - tail / average)),
    }
