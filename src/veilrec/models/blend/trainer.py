"""The default trainer. Counts show whether histories are dense, and so which rounds can learn tastes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from veilrec.errors import SettingsError
from veilrec.models.base import Model, Popularity, Task, Trained
from veilrec.models.blend import content, groups, queries
from veilrec.models.blend.counting import (
    CLOCK_NOISE,
    CLOCK_SHARE,
    LATER_TREND_SHARE,
    TREND_SHARE,
    TREND_USERS_PER_NOISE,
    ZOOMS,
    Clock,
    Habits,
    popularity,
)
from veilrec.models.blend.groups import GroupPlan, Groups, learnable, pair_head
from veilrec.models.blend.model import Blend
from veilrec.models.blend.signals import Part, Signal
from veilrec.models.blend.weights import ROUNDS, WeightPlan, fit_weights
from veilrec.models.factors import FactorModel
from veilrec.models.gradient import plan as gradient
from veilrec.models.mult_vae import MultVae
from veilrec.models.options import ModelOptions
from veilrec.models.spectral import trainer as spectral
from veilrec.models.spectral.counts import Counts
from veilrec.models.spectral.memory import for_later, is_minor, most_rounds, pooled, recalled, vote_share
from veilrec.models.spectral.plan import (
    LARGEST_HEAD,
    Plan,
    check_options,
    count_share,
    is_forced,
    plan_pairs,
    vote_fraction,
)
from veilrec.models.trainer import Limits, Outline, Sizes, Trainer
from veilrec.models.validation import better_earlier, vote_outline
from veilrec.privacy.contribution import BLOCKS, MAX_ENTRIES, Shape

DECAYS = (1.0, 0.8, 0.3)
# Histories are dense with so many items of the pairs' head. A catalogue this small needs no groups.
DENSE_FROM, SMALL_CATALOGUE = 8.0, 500
# With so many learnable items, dense data gets groups too, beside one round of pairs on this head.
WIDE_FROM, NARROW_HEAD = 5000, 560
# Groups need this many learnable items.
LEAST_LEARNABLE = 3
# On sparse data, gradient steps get this part of the budget for tastes.
SPARSE_STEPS_SHARE = 0.2
# A trend leaves at least this share of the budget for the rounds after it.
LEAST_LEFT = 0.005
# Each signal's weight before any vote, over all its decays.
PRIORS = {
    "attributes": 4.0,
    "vectors": 6.0,
    "factors": 4.5,
    "neighbours": 0.5,
    "group lift": 1.0,
    "group favourites": 1.5,
}
# With no noise, neighbours cover a wide head and say more than groups.
EXACT_PRIORS = {"neighbours": 2.0, "group lift": 0.03, "group favourites": 0.5}
# Vectors repeat much of what attributes say, so beside them they have this part of their prior.
BESIDE_ATTRIBUTES = 0.3
# They get this part of it unless, on so many items, they agree with the other signals by so many
# deviations.
DOUBTED, AGREEING_ITEMS, AGREEING_DEVIATIONS = 0.02, 300, 4
# Popularity's, which factors hold most of already.
POPULARITY_PRIOR, BESIDE_FACTORS = 0.5, 0.1
# A trend is carried on past what was seen, and makes popularity count this much more.
TREND_GAIN, TREND_PRIOR = 1.3, 2.4
# Vectors, neighbours and groups are those of all time, so beside a trend they have smaller priors.
TREND_PRIORS = {"vectors": 1.5, "neighbours": 0.15, "group lift": 0.3}
# These bring the scores of the spectral trainer, and the logits of gradient steps, to the prior's scale.
_SPECTRAL_GAIN, _LOGIT_GAIN = 10.0, 0.22

_TOO_THIN = "The data is too thin to learn tastes at this budget, so "
_ONLY = {False: "everyone gets the most popular items.", True: "lists follow item attributes and popularity."}


@dataclass(frozen=True)
class _Start:
    """What the first rounds found, and how the budget for tastes is divided."""

    task: Task
    """Its sums count only the users who have a like."""
    habits: Habits
    clock: Clock | None
    counts: Counts
    weights: WeightPlan
    reserve: float
    """For the last vote."""
    pairs: Plan | None
    for_trend: float
    for_factors: float
    for_groups: float
    spare: float

    @property
    def for_steps(self) -> Task:
        return replace(self.task, sums=self.task.sums.portion(self.for_factors), evidence=None)


def _begin(task: Task, *, by_steps: bool) -> _Start:
    sums, options, items = task.sums, task.options, len(task.catalogue)
    if by_steps:
        gradient.Plan.of(task)
        options = options.model_copy(update={"rounds": None, "head": None})
    check_options(options.model_copy(update={"head": None}), items)
    habits = Habits.ask(sums)
    task = replace(task, sums=sums.among(habits.active))
    sums, weights = task.sums, WeightPlan.of(task.sums)
    share = count_share(sums, items)
    counts, clock = Counts.ask(task, share, habits.ceiling), None
    answered = counts.users
    task, counts = pooled(task, counts)
    if is_minor(task):
        weights = WeightPlan(0.0, 0, 0.0, 0.0)
    reserve = vote_share(task) if weights.rounds else 0.0
    budget = 1 - habits.share - share - weights.share - reserve
    had_trend = recalled(task, "lift") is not None
    if had_trend and sums.noise_std(sums.small(CLOCK_SHARE)) > CLOCK_NOISE * answered:
        # Too few to read a clock from. All their likes count as recent, as those of new installs are.
        clock = Clock(0, 0, -1) if answered > TREND_USERS_PER_NOISE * sums.noise_std(1.0) else None
    elif habits.last_times is not None:
        clock = Clock.ask(sums, habits.last_times, had_trend=had_trend)
        budget -= (ZOOMS + (not had_trend)) * sums.small(CLOCK_SHARE)
    wanted = TREND_SHARE + LATER_TREND_SHARE * (1 - recalled(task, "part"))
    for_trend = min(wanted, budget - LEAST_LEFT) if clock else 0.0
    budget -= for_trend

    def pairs(part: float, own: ModelOptions) -> Plan | None:
        if (own.head or 0) > LARGEST_HEAD:
            return None
        part -= vote_share(task)
        return plan_pairs(counts, task.sums.noise_std(part), part, own, most_rounds(task))

    plan, reach = pairs(budget, options), learnable(task, budget, counts.expected)
    for_factors, for_groups = 0.0, 0.0
    if plan and (plan.history_length >= DENSE_FROM or items <= SMALL_CATALOGUE):
        for_factors = budget
        if reach > WIDE_FROM and not options.head:
            for_factors = for_groups = budget / 2
            narrow = {"rounds": options.rounds or 1, "head": NARROW_HEAD} if sums.is_private else {}
            plan = pairs(for_factors, options.model_copy(update=narrow))
    elif (reach >= LEAST_LEARNABLE or is_forced(options)) and items > SMALL_CATALOGUE:
        plan, for_factors = None, SPARSE_STEPS_SHARE * budget * by_steps
        for_groups = budget - for_factors
    elif by_steps:
        for_factors = budget
    spare = 0.0 if for_factors or for_groups else budget
    return _Start(
        task, habits, clock, counts, weights, reserve, plan, for_trend, for_factors, for_groups, spare
    )


def train(task: Task, *, by_steps: bool = False) -> Trained:
    """Spends all of `task.sums`. With `by_steps`, the factors or the network come from gradient steps."""
    if alone := _alone(task.options, by_steps=by_steps):
        return alone.train(task)
    labels = content.shared_labels(task.catalogue) if task.options.item_prior else None
    vectors = content.vector_signal(task.catalogue) if task.options.item_prior else None
    if task.options.amr and not vectors:
        raise SettingsError("--amr needs --item-vectors")
    start = _begin(task, by_steps=by_steps)
    task, counts, spare, learned = (
        start.task,
        start.counts,
        start.spare,
        Trained(Popularity.of(start.counts.expected)),
    )
    signals = [] if labels is None else [content.content_signal(task.catalogue, labels)]
    signals += [vectors] if vectors else []
    if start.for_factors and by_steps:
        learned = gradient.TRAINER.train(start.for_steps)
        signals.append(_factors(learned.model, _LOGIT_GAIN))
    elif start.for_factors and start.pairs:
        learned = spectral.from_counts(task, counts, start.pairs)
        signals.append(_factors(learned.model, _SPECTRAL_GAIN))
    evidence = learned.evidence or for_later(task, counts)
    if start.for_factors and not signals[-1]:
        # That budget went to counting again.
        noise = task.sums.noise_std(start.for_factors)
        counts = Counts(learned.model.popularity, noise, counts.users, counts.ceiling)
    own = task.options.model_copy(update={"rounds": None}) if by_steps else task.options
    found = Groups(
        replace(task, options=own), counts, popularity(counts, labels), labels, start.weights.hiding
    )
    if start.for_groups:
        spare += found.learn(start.for_groups)
    has_trend = bool(start.clock) or (is_minor(task) and recalled(task, "lift") is not None)
    # A group's favourites are those of all time, and would undo a trend.
    signals += [signal for signal in found.signals if not (has_trend and signal.name == "group favourites")]
    kept = [signal for signal in signals if signal]
    if not kept:
        spare, start = spare + start.weights.share + start.reserve, replace(start, reserve=0.0)
    expected = found.expected
    if spare:
        recounted = Counts(**evidence["counts"]).recounted(task, spare)
        evidence, expected = (
            for_later(replace(task, evidence=evidence), recounted),
            popularity(recounted, labels),
        )
    lift = _lift(task, start, expected)
    model = _unweighted(task, start, kept, expected, lift)
    model = model if is_minor(task) else _doubting_vectors(model)
    if kept and start.weights.rounds:
        since = start.clock.recent if start.clock else None
        model = fit_weights(task, start.weights, model, counts.history_length, since)
    notes = [note for note in learned.notes if "most popular items" not in note]
    rollbacks = [*learned.rollbacks, *found.rollbacks]
    if not len(model.head):
        notes.append(_TOO_THIN + _ONLY[bool(kept)])
    popular = replace(model, signals=[], weights=model.weights[:1], content="")
    fraction = vote_fraction(task.sums, 1)
    if start.reserve and better_earlier(task.sums, [popular], model, start.reserve, fraction) is not None:
        model, notes = popular, [spectral.NO_BETTER]
    model, stuffed = model.guarded(counts.history_length) if task.defend else (model, [])
    choices = {"rank": 0, "rounds": 0} | found.choices | learned.choices
    choices |= {"head": len(model.head), "weights": model.named_weights(), "trend": has_trend}
    evidence |= found.evidence | {"lift": lift, "weights": model.named_weights(), "decays": model.decays}
    suspects = tuple(sorted({*learned.suspects, *found.suspects, *stuffed}))
    # Gradient steps leave no sums that a later job could add to.
    return Trained(model, choices, tuple(notes), suspects, tuple(rollbacks), None if by_steps else evidence)


def _lift(task: Task, start: _Start, expected: np.ndarray) -> np.ndarray | None:
    """The trend, if there is one. A job that too few answered to find it keeps the last one."""
    if start.clock:
        return start.clock.trend(task, expected, min(1.0, 2 * start.habits.ceiling), start.for_trend)
    earlier = recalled(task, "lift") if is_minor(task) else None
    return None if earlier is None else np.pad(earlier, (0, len(expected) - len(earlier)))


def _alone(options: ModelOptions, *, by_steps: bool) -> Trainer | None:
    """No rounds means popularity, and a random start a baseline. A blend would undo a mitigation's loss."""
    if by_steps:
        mitigates = options.apr or options.popularity_penalty or options.adversary_column
        return gradient.TRAINER if mitigates or options.start == "random" else None
    return spectral.TRAINER if options.rounds == 0 else None


def _unweighted(
    task: Task, start: _Start, signals: list[Signal], expected: np.ndarray, lift: np.ndarray | None
) -> Blend:
    """The blend with the weights of its prior, or after a minor job with those that it had."""
    names, bias = [signal.name for signal in signals], np.log(expected)
    has_factors = "factors" in names and start.pairs
    weight = BESIDE_FACTORS if has_factors else POPULARITY_PRIOR
    if lift is not None:
        bias += TREND_GAIN * lift
        weight *= TREND_PRIOR
    decays = DECAYS if start.habits.is_ordered else DECAYS[:1]
    priors = PRIORS if task.sums.is_private else PRIORS | EXACT_PRIORS
    priors = priors if lift is None else priors | TREND_PRIORS
    if "attributes" in names:
        priors = priors | {"vectors": BESIDE_ATTRIBUTES * priors["vectors"]}
    decays, earlier = (
        (recalled(task, "decays"), recalled(task, "weights")) if is_minor(task) else (decays, {})
    )
    weights = {"popularity": [weight]} | {name: [priors[name] / len(decays)] * len(decays) for name in names}
    return Blend(
        popularity=expected,
        bias=bias,
        signals=[signal.state() for signal in signals],
        decays=list(decays),
        weights=np.concatenate([earlier.get(name, own) for name, own in weights.items()], dtype=np.float32),
        content=content.content_digest(task.catalogue) if content.SIGNALS.keys() & names else "",
    )


def _doubting_vectors(model: Blend) -> Blend:
    """Vectors that say nothing would only add noise, which a few votes are slow to weigh down."""
    names, others = [own["name"] for own in model.signals], model.without({"vectors"})
    if "vectors" not in names or not others.signals:
        return model
    items = np.argsort(-model.popularity, kind="stable")
    items = items[others.personal_positions[items] >= 0][:AGREEING_ITEMS]
    alike = []
    for own in (others, model.without(set(names) - {"vectors"})):
        moves = own.influence(items, items)
        np.fill_diagonal(moves, 0)
        moves = moves + moves.T
        alike.append(
            (moves - moves.mean(0) - moves.mean(1)[:, None] + moves.mean())[np.triu_indices_from(moves, 1)]
        )
    products = alike[0] * alike[1]
    if products.sum() > AGREEING_DEVIATIONS * np.linalg.norm(products):
        return model
    scales = np.repeat([DOUBTED if name == "vectors" else 1 for name in names], len(model.decays))
    return replace(model, weights=model.weights * np.r_[1, scales].astype(np.float32))


def _factors(model: Model, gain: float) -> Signal | None:
    """What a history adds to a model's scores. The blend has a bias of its own."""
    if isinstance(model, FactorModel) and model.factors.any():
        return Signal.of("factors", model.head, 0.5, Part.of(model.factors, model.encoder, gain))
    if not isinstance(model, MultVae):
        return None
    (encoder, bias), *inner = model.encoder
    layers = []
    for matrix, following in inner:
        layers.append([bias, matrix])
        bias = following
    if layers:
        # No tanh stands between the halves, so their matrices there become one.
        (matrix, following), *later = model.decoder
        layers[-1][1], bias = layers[-1][1] @ matrix, bias @ matrix + following
        for matrix, following in later[:-1]:
            layers.append([bias, matrix])
            bias = following
        layers.append([bias, np.eye(len(bias), dtype=np.float32)])
    return Signal.of("factors", model.head, 0.5, Part.of(model.decoder[-1][0].T, encoder, gain, layers))


def schedule(task: Task, *, by_steps: bool = False) -> Sizes | None:
    """For histories with no times and items with no attributes, whose pairs show a few tastes."""
    if (alone := _alone(task.options, by_steps=by_steps)) and alone.schedule:
        return alone.schedule(task)
    start = _begin(task, by_steps=by_steps)
    task, sums, sizes, items = start.task, start.task.sums, None, len(task.catalogue)
    if start.for_factors and by_steps and gradient.TRAINER.schedule:
        sizes = gradient.TRAINER.schedule(start.for_steps)
    elif start.for_factors and start.pairs:
        sizes = spectral.schedule_pairs(task, start.counts, start.pairs)
    numbers, spare = 2 * math.prod(sizes or (0,)), start.spare
    if start.for_groups:
        expected, head = np.sort(start.counts.expected)[::-1], pair_head(task, start.counts)
        cap = 1.0 if task.defend else None
        sums(
            Outline(queries.NearPairs.name, Shape.square_of(head, cap), 8 * head),
            groups.PAIR_SHARE * start.for_groups,
        )
        plan = GroupPlan.of(task, start.for_groups, expected, tastes=2)
        for known, width, share in zip([head, *plan.widths], plan.widths, plan.shares, strict=False):
            shape = Shape(terms=((width, plan.groups),), cap=cap)
            sums(Outline(queries.GroupItems.name, shape, 4 * known * (plan.groups + 2) + 8 * width), share)
        # The rounds cover more items than stand out of their noise.
        reach = min(plan.widths[-1], learnable(task, start.for_groups, expected))
        sizes, numbers = (
            max(sizes or (0, 0), (reach, plan.groups)),
            numbers + 4 * plan.widths[-1] * plan.groups,
        )
    if not sizes:
        start.counts.recounted(
            task, spare + start.weights.share + start.reserve
        ) if spare or start.reserve else None
        return None
    model = 4 * (numbers + 2 * items)
    for _ in range(start.weights.rounds):
        vote = Outline(queries.WeightVote.name, Shape.vector(5), model)
        sums(vote, start.weights.share / start.weights.rounds, fraction=start.weights.fraction)
    if start.reserve:
        sums(vote_outline(1, model + 4 * items), start.reserve, fraction=vote_fraction(sums, 1))
    return sizes


def _limits(inner: Callable[[ModelOptions, int], Limits], options: ModelOptions, items: int) -> Limits:
    narrow = options.model_copy(update={"head": options.head and min(options.head, LARGEST_HEAD)})
    most = inner(options if inner is gradient.TRAINER.limits else narrow, items)
    rank, table, pairs = max(2, most.rank), 0, 0
    if items > SMALL_CATALOGUE:
        is_exact = math.isinf(getattr(options, "epsilon", 0))
        width = options.head or (groups.EXACT_WIDTHS[1] if is_exact else groups.WIDEST)
        table = max(groups.ENTRIES, (min(width, items) + BLOCKS) * (rank if is_exact or options.rank else 2))
        pairs = MAX_ENTRIES if is_exact and items >= LARGEST_HEAD else math.comb(items, 2) * is_exact
    links = 2 * groups.MOST_NEIGHBOURS * min(items, LARGEST_HEAD)
    attributes = items * (3 * content.LABELS_PER_ITEM // 2 + content.LABELS_PER_ITEM + 8)
    damped = min(content.DAMPED * items, content.MOST_DAMPED_NUMBERS + items)
    vectors = min(content.VECTOR_RANK * items, content.MOST_VECTOR_BYTES + items) // 4 + items
    weights = most.weights + 4 * table + links + (attributes + damped + vectors if options.item_prior else 0)
    return replace(most, rank=rank, entries=max(most.entries, table, pairs, 2048), weights=weights)


def _declared(inner: Trainer, *, by_steps: bool) -> Trainer:
    own = queries.Profile, queries.LastTimes, queries.Returns, queries.RecentCounts
    names = [query.wire_name for query in (*own, queries.NearPairs, queries.GroupItems, queries.WeightVote)]
    # Beside the inner trainer's: the profile, the clock, the trend, the pairs and groups, and the weights.
    more = 1 + ZOOMS + 1 + 1 + 1 + groups.MOST_ROUNDS + ROUNDS
    return replace(
        inner,
        train=partial(train, by_steps=by_steps),
        queries=lambda options, in_silos: [*inner.queries(options, in_silos), *names],
        limits=partial(_limits, inner.limits),
        rounds=lambda options, is_private: inner.rounds(options, is_private) + more + (options.rounds or 0),
        schedule=partial(schedule, by_steps=by_steps),
        models=(Blend.kind,),
    )


TRAINER, STEPS_TRAINER = (
    _declared(spectral.TRAINER, by_steps=False),
    _declared(gradient.TRAINER, by_steps=True),
)
