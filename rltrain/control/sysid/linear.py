"""Finds one output's transfer functions, and then the others that the log cannot rule out.

The search is greedy. It adds, removes or swaps one factor of transfer.py at a time, and keeps a
change that lowers the Bayesian information criterion (BIC):

    deviance + log(rows) parameters + 2 initial states

The winner is the simplest model that fits, and so it is surer than the log: a small lag hides in
its dead time, and a slow tail in its noise. Each *draw* therefore first gets such factors back. It
is then fitted to the innovations plus a random copy of them (a wild bootstrap), which moves it as
far as another log of the same plant would. A 40th draw lies within the range of 39 at 19 to 1.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from math import prod

import numpy as np
from scipy.special import chdtri

from rltrain.control.sysid.prediction import SETTLES, SHORTEST_LAG, Estimate, Predictor
from rltrain.control.sysid.simulation import LONGEST_DELAY, PAST
from rltrain.control.sysid.transfer import Channel, Transfer

HIGHEST_ORDER = 4  # A channel has at most this many poles, before a draw adds its own.
QUICK_ITERATIONS = 8  # This many iterations rank the guesses.
ITERATIONS = 30  # A full fit takes at most this many.
ROUNDS = 6  # The search changes each channel at most this often.
LEAST_GAIN = 0.5  # A change must lower the criterion by this much.
INSIGNIFICANT = 4  # One more parameter lowers the deviance by this much once in 20 times.
DRAWS = 39
BLOCK = 8  # This many neighbouring innovations share a random factor, as they may still be alike.
INFLATION = 1.2  # The innovations understate the noise, since they chose and fitted the model.
FALSE_ALARM = 1e-4  # A linear plant is taken for another this often.


def first_fit(predictor: Predictor, scale: float) -> Estimate:
    """Returns a model of first or second order. The plant responds within about `scale` rows."""
    return _best_of(predictor, _first_guesses(predictor, scale))


def search(predictor: Predictor, first: Transfer, scale: float) -> Estimate:
    """Returns the model with the lowest criterion, which has only channels that the log shows."""
    best = _best_of(predictor, [first])
    for _ in range(ROUNDS):
        before = criterion(predictor, best)
        for place in range(predictor.u.shape[2]):
            found = _best_of(predictor, _changes(predictor, best.transfer, place, scale), place)
            if criterion(predictor, found) < criterion(predictor, best) - LEAST_GAIN:
                best = found
        best = _best_of(predictor, [best.transfer, *_with_or_without_pole(best.transfer)])
        if criterion(predictor, best) > before - 2 * LEAST_GAIN:
            break
    # A channel may owe its place to its initial state alone, and then the log shows no gain.
    for place, channel in best.transfer.channels.items():
        idle = predictor.errors(best.transfer.with_channel(place, _scaled(channel, 0)))
        deviance = predictor.deviance(idle.innovations[predictor.is_row])
        if deviance < best.deviance + np.log(predictor.rows):
            best = predictor.fit(best.transfer.without_channel(place), ITERATIONS)
    if best.transfer.pole:
        pole = len(best.transfer.flat()) - len(best.transfer.noise) - 1
        integrator = predictor.fit(best.transfer._replace(pole=(0.0,)), ITERATIONS, held=[pole])
        if integrator.deviance < best.deviance + INSIGNIFICANT:
            return integrator
    return best


def criterion(predictor: Predictor, estimate: Estimate) -> float:
    transfer = estimate.transfer
    states = 0 if predictor.starts_at_rest else transfer.order * len(predictor.y)
    # The pole wins a tie with a lag, since its interval can reach a plant that integrates.
    price = np.log(predictor.rows) * len(transfer.flat()) + 2 * states - len(transfer.pole)
    return float(estimate.deviance + price)


def draws(predictor: Predictor, best: Transfer, rng: np.random.Generator) -> list[Transfer]:
    """Returns DRAWS models that fit the log about as well as the best."""
    innovations = predictor.errors(best).innovations[predictor.is_row]
    drawn = []
    for k in range(DRAWS):
        factors = rng.normal(0, INFLATION, predictor.rows)
        shift = innovations * factors[np.arange(predictor.rows) // BLOCK]
        larger, held = _enlarged(best, k, predictor.windows.length, rng)
        found = predictor.fit(larger, ITERATIONS, shift, held)
        if found.deviance > predictor.deviance(innovations + shift) + 1:  # The fit went astray.
            found = predictor.fit(best, ITERATIONS, shift)
        drawn.append(found.transfer)
    return drawn


def leaves_a_pattern(predictor: Predictor, transfer: Transfer) -> bool:
    """Tells whether bends in the signals, or dry friction, would explain part of the innovations.

    This is a score test. The output enters as its prediction, which is free of the innovation.
    """
    errors = predictor.errors(transfer)
    level = np.pad(predictor.y - errors.innovations, ((0, 0), (PAST, 0)), "edge")
    speed = np.diff(level, axis=1, prepend=level[:, :1])
    bends = [level**2, level**3, np.abs(level), np.sign(speed), speed * np.abs(speed)]
    signals = [bend[:, PAST:] for bend in bends[:3]]
    for place, channel in transfer.channels.items():
        u = predictor.u[..., place]
        signals += [predictor.forced(channel, transfer.pole, bend) for bend in (u**2, u**3)]
    channel = next(iter(transfer.channels.values()))._replace(delay=0.0)
    signals += [predictor.forced(channel, transfer.pole, bend) for bend in bends]
    known = predictor.jacobian(transfer, errors, np.ones(len(transfer.flat()), bool))
    known = known[:, : -len(transfer.noise)]  # Without their bounds, these weights would fit noise.
    added = predictor.projected(predictor.whiten(transfer, np.array(signals)), errors)
    innovations = errors.innovations[predictor.is_row]
    before = predictor.deviance(_unexplained(innovations, known))
    after = predictor.deviance(_unexplained(innovations, np.hstack([known, added])))
    return bool(before - after > chdtri(len(signals), FALSE_ALARM))


def _best_of(
    predictor: Predictor, guesses: Iterable[Transfer], only: int | None = None
) -> Estimate:
    """Fits each guess briefly, and finishes the best. Beside `only`, channels keep their shape."""

    def fit(guess: Transfer, iterations: int) -> Estimate:
        others = [place for place in guess.channels if only not in (None, place)]
        held = [k for place in others for k in guess.entries(place)[1:]]
        found = predictor.fit(guess, iterations, held=held)
        plain = _plainest(found.transfer, predictor.windows.length)
        return found if plain == found.transfer else predictor.fit(plain, 2)

    brief = [fit(guess, QUICK_ITERATIONS) for guess in guesses]
    return fit(min(brief, key=lambda found: criterion(predictor, found)).transfer, ITERATIONS)


def _first_guesses(predictor: Predictor, scale: float) -> Iterator[Transfer]:
    """Yields models of first and second order, with no dead times and with the likeliest."""
    places = range(predictor.u.shape[2])
    idle = predictor.fit(Transfer({}, (), ()), QUICK_ITERATIONS).transfer
    likeliest = [_likeliest_delay(predictor, predictor.y, place) for place in places]
    shapes = [
        (Channel(1, 0), (8 / scale,)),
        (Channel(1, 0, lags=(scale / 30,)), (8 / scale,)),
        (Channel(1, 0, pair=(_ringing(predictor, predictor.y), 0.3)), ()),
    ]
    if len(places) > 1:
        shapes.append((Channel(1, 0, lags=(scale / 8,)), ()))
    # A start from the output's own drift may never find a slow input, so some start from little.
    for (channel, pole), (share, noise) in product(shapes, [(0, ()), (0.7, idle.noise)]):
        channels = {j: channel._replace(delay=share * likeliest[j] + 0.5) for j in places}
        yield _with_gains(predictor, Transfer(channels, pole, noise))


def _changes(
    predictor: Predictor, transfer: Transfer, place: int, scale: float
) -> Iterator[Transfer]:
    """Yields the models that differ from this one in one factor of one channel."""
    remainder = predictor.errors(transfer).free
    if place not in transfer.channels:
        delay = _likeliest_delay(predictor, remainder, place)
        for lag in (scale / 30, scale / 4):
            yield transfer.with_channel(place, Channel(1e-3, 0.7 * delay, (lag,)))
        return
    channel = transfer.channels[place]
    gain, delay, lags, pair, lead = channel
    order = channel.order + len(transfer.pole)
    others = [channel._replace(delay=delay / 2), channel._replace(delay=1.3 * delay + 1.5)]
    if order < HIGHEST_ORDER:
        others += [_with_a_lag(channel, 0.5), channel._replace(lags=(*lags, scale / 10))]
    if order < HIGHEST_ORDER and not lead:
        others.append(_with_a_tail(channel, scale / 2))
    if order > 1 and not lead:
        inverse = channel._replace(delay=delay / 2, lead=(-gain * delay / 2,))
        others += [channel._replace(lead=(0.0,)), inverse]
    if order + 2 <= HIGHEST_ORDER and not pair:
        others.append(channel._replace(pair=(_ringing(predictor, remainder), 0.2)))
    if lead:
        others.append(channel._replace(lead=(), delay=max(delay - lead[0] / gain, 0)))
    if lead and lags:
        rest = sorted(lags, key=lambda lag: abs(lag - lead[0] / gain))[1:]
        others.append(Channel(gain, delay, tuple(rest), pair))
    if lags and order > 1:
        fastest, *rest = sorted(lags)
        others.append(Channel(gain, delay + fastest, tuple(rest), pair, lead if order > 2 else ()))
    yield from (transfer.with_channel(place, other) for other in others)
    own = _without_pole(transfer)
    if own.channels[place].lags and not pair:
        yield own.with_channel(place, _with_a_pair(own.channels[place]))
    yield transfer.without_channel(place)


def _plainest(transfer: Transfer, rows: int) -> Transfer:
    """Returns the same model with lags in place of a fast pole, and of pairs that cannot ring.

    Channels that shared a fast pole would be sure of a time constant that only one has shown.
    """
    if sum(transfer.pole) * rows > SETTLES:
        transfer = _without_pole(transfer)
    for place, channel in transfer.channels.items():
        if channel.pair and channel.pair[1] > 1:
            lags = (*channel.lags, *channel.pair_lags)
            transfer = transfer.with_channel(place, channel._replace(lags=lags, pair=()))
    return transfer


def _with_or_without_pole(transfer: Transfer) -> Iterator[Transfer]:
    """Yields the model with its pole as a lag in each channel, or the other way round."""
    channels = transfer.channels
    if transfer.pole:
        yield _without_pole(transfer)
    elif channels and all(channel.lags for channel in channels.values()):
        pole = 1 / max(max(channel.lags) for channel in channels.values())
        shorter = {
            place: _scaled(channel, pole)._replace(lags=tuple(sorted(channel.lags)[:-1]))
            for place, channel in channels.items()
        }
        yield Transfer(shorter, (pole,), transfer.noise)


def _without_pole(transfer: Transfer) -> Transfer:
    """Returns the same model with lags in place of the pole, if the pole is stable."""
    if not transfer.pole or transfer.pole[0] <= 0:
        return transfer
    lag = 1 / transfer.pole[0]
    longer = {
        place: _scaled(channel, lag)._replace(lags=(*channel.lags, lag))
        for place, channel in transfer.channels.items()
    }
    return Transfer(longer, (), transfer.noise)


def _enlarged(
    transfer: Transfer, kind: int, rows: int, rng: np.random.Generator
) -> tuple[Transfer, list[int]]:
    """Returns a model that responds almost alike, with up to three more lags or a slow tail.

    The second result holds the tails' lags in `flat`. If these were free, they would become slower
    than the log, and could then have any gain.
    """
    held = []
    for place, channel in transfer.channels.items():
        room = HIGHEST_ORDER - channel.order - len(transfer.pole)
        for _ in range(min((kind + place) % 4, room)):
            channel = _with_a_lag(channel, rng.uniform(0.1, 0.6))
        if (kind + place) % 8 == 4 and not channel.lead:
            channel = _with_a_tail(channel, rows * rng.uniform(0.02, 0.1))
            held.append(transfer.entries(place).start + 1 + len(channel.lags))
        transfer = transfer.with_channel(place, channel)
    return transfer, held


def _with_a_pair(channel: Channel) -> Channel:
    """Turns the two slowest lags, or the only one, into a pair."""
    lags = sorted(channel.lags)
    return channel._replace(lags=tuple(lags[:-2]), pair=(prod(lags[-2:]) ** 0.5, 0.7))


def _with_a_lag(channel: Channel, share: float) -> Channel:
    """Turns a share of the dead time into a lag."""
    lag = max(share * channel.delay, 4 * SHORTEST_LAG)
    return channel._replace(delay=max(channel.delay - lag, 0), lags=(*channel.lags, lag))


def _with_a_tail(channel: Channel, lag: float) -> Channel:
    """Adds a lag and a zero that cancel, so that the fit can part them."""
    return channel._replace(lags=(*channel.lags, lag), lead=(channel.gain * lag,))


def _scaled(channel: Channel, factor: float) -> Channel:
    lead = tuple(factor * value for value in channel.lead)
    return channel._replace(gain=factor * channel.gain, lead=lead)


def _with_gains(predictor: Predictor, transfer: Transfer) -> Transfer:
    """Replaces gains of 1 by those of least squares."""
    channels = transfer.channels
    errors = predictor.errors(transfer)
    responses = [
        predictor.response(j, channel, transfer.pole)[0] for j, channel in channels.items()
    ]
    regressors = predictor.projected(predictor.whiten(transfer, np.array(responses)), errors)
    gains = 1 + np.linalg.lstsq(regressors, errors.innovations[predictor.is_row])[0]
    scaled = map(_scaled, channels.values(), gains.tolist())
    return transfer._replace(channels=dict(zip(channels, scaled, strict=True)))


def _likeliest_delay(predictor: Predictor, signal: np.ndarray, place: int) -> float:
    """Returns the delay at which an input best adds to a prediction of a signal from its past."""
    is_row = predictor.is_row
    past = predictor.past_means(signal - signal[:, :1])[:, is_row].T
    basis = np.linalg.qr(np.column_stack([past, np.ones(len(past))])).Q
    change = (signal - signal[:, :1])[is_row]
    change = change - basis @ (basis.T @ change)
    u = predictor.u[..., place] - predictor.u[:, :1, place]
    scores = []
    for delay in range(min(LONGEST_DELAY, predictor.windows.length // 3)):
        late = u[:, PAST - delay - 1 : -delay - 1][is_row]
        novelty = late @ late - np.sum((late @ basis) ** 2)
        scores.append((late @ change) ** 2 / (novelty + 1e-6))
    return float(np.argmax(scores))


def _ringing(predictor: Predictor, signal: np.ndarray) -> float:
    """Returns a pair's T for the peak of a signal's spectrum."""
    centred = (signal - signal.mean(axis=1, keepdims=True)) * predictor.is_row
    power = (np.abs(np.fft.rfft(centred)) ** 2).sum(axis=0)
    # The factor favours a true peak over slow drift.
    cycles = max(int(np.argmax(power * np.arange(len(power)))), 1)
    return predictor.windows.length / (2 * np.pi * cycles)


def _unexplained(values: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    scaled = regressors / (np.linalg.norm(regressors, axis=0) + 1e-12)
    return values - scaled @ np.linalg.lstsq(scaled, values)[0]
